"""How a start of a run ended."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.common.errors import UserError
from pipeline.config import ModelConfig
from pipeline.runs.folder import HISTORY_FILE
from pipeline.runs.history import read_history

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Result:
    finished: bool
    """False if a signal or the time limit stopped the run. The same call resumes it."""
    step: int
    metrics: dict[str, float]
    """The evaluation of the exported model or, before that, the latest."""
    model: Path | None
    """The exported model's folder, once finished."""
    _out: Path = field(default=Path(), repr=False, compare=False)
    _family: str = field(default="", repr=False, compare=False)
    _model_config: ModelConfig = field(default_factory=ModelConfig, repr=False, compare=False)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return read_history(self._out / HISTORY_FILE)

    def load_model(self) -> "PreTrainedModel":
        """The exported model, in evaluation mode: stock, unless the run had a model object or model.transform."""
        if not self.model:
            raise UserError(f"{self._out} is not finished. Run it again, or use `pretrain export {self._out}`.")
        from pipeline.runs.exporting.export import load_export

        return load_export(self.model, self._family, self._model_config)
