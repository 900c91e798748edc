"""What differs between one kind of training and another. Everything else is shared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.batch import BatchSource, RowShape
from pipeline.data.order import Stretch
from pipeline.model.build import ModelSpec
from pipeline.model.scorer import Scoring
from pipeline.monitor.evaluation import ValidationSet


@dataclass
class Task:
    model: ModelSpec
    scoring: Scoring
    shape: RowShape
    source: Callable[[Stretch], BatchSource]
    weights: dict[str, float]
    """Shares of the training data, keyed by its fingerprints."""
    validation: list[ValidationSet]
    identity: dict[str, Any]
    """What a resumed run is compared by, in place of the settings with the same keys."""
    facts: dict[str, Any]
    """About the data, as JSON, for reports and the model card."""
    describe_data: Callable[[Any, int], list[str]]
    """From the source and the number of steps, lines to show before the start."""
    check_first_loss: Callable[[float | None], None] = lambda loss: None
    """Given the loss before any update."""
    exports_best: bool = False
    """Whether model/ is the best checkpoint rather than the last."""
    block_size: int = 0
    """0 for labelled examples."""
    later: list["Task"] = field(default_factory=list)
    """For each entry of `phases`, the task with that phase's scoring, shape, source and weights."""

    @property
    def phases(self) -> list["Task"]:
        return [self, *self.later]

    @property
    def widest(self) -> "Task":
        return max(self.phases, key=lambda task: task.shape.longest)
