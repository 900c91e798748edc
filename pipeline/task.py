"""What differs between one kind of training and another. Everything else is shared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.data.batches import BatchSource, Rows
from pipeline.data.mixture import Phase
from pipeline.model.scorer import Scoring

if TYPE_CHECKING:
    from pipeline.engines import Engine


@dataclass
class Task:
    make_model: Callable[[], Any]
    tokenizer: Any
    scoring: Scoring
    source: Callable[[Phase], BatchSource]
    weights: dict[str, float]
    """Shares of the training data, keyed by its fingerprints."""
    validation: dict[str, Rows]
    validation_shares: dict[str, float]
    """How much each validation set counts in eval/loss."""
    identity: dict[str, Any]
    """What a resumed run is compared by, in place of the settings with the same keys."""
    length: int
    """Most tokens in a row."""
    facts: dict[str, Any] = field(default_factory=dict)
    """About the data, as JSON, for reports and the model card."""
    describe_data: Callable[[Any, int], list[str]] = lambda source, steps: []
    """Lines to show before the start."""
    extra_evaluation: "Callable[[Engine, Any, int], dict[str, float]] | None" = None
    """(engine, layout, step) -> more evaluation metrics, under their full keys."""
    scores_own_metrics: bool = False
    """Whether extra_evaluation, and not the evaluator, calls eval.metrics."""
    varying_shapes: bool = False
    """Whether batches come in a few padded shapes rather than in one."""
    mean_length: int | None = None
    """Usual tokens in a row, where rows differ in length."""
    target_length: int = 0
    """How much of `length` is the decoder's, where shapes vary."""
    exports_best: bool = False
    """Whether model/ is the best checkpoint rather than the last."""
