"""The best evaluation so far, and early stopping."""

import math
from typing import Any

from data_prep.errors import UserError
from pipeline.config import EvalConfig
from pipeline.config_loader import did_you_mean
from pipeline.notices import notify


class Best:
    def __init__(self, config: EvalConfig) -> None:
        self.config = config
        self.step: int | None = None
        self.value: float | None = None
        self.misses = 0

    @property
    def is_out_of_patience(self) -> bool:
        return self.config.patience is not None and self.misses >= self.config.patience

    def value_in(self, evaluation: dict[str, float]) -> float:
        metric = self.config.best_metric
        if metric not in evaluation:
            if metric == "eval/loss" and not self.config.patience:
                return math.nan
            hint = did_you_mean(metric, evaluation) or f" It gives: {', '.join(evaluation) or 'nothing'}."
            raise UserError(f"eval.best_metric is '{metric}', which the evaluation does not give.{hint}")
        return evaluation[metric]

    def update(self, step: int, evaluation: dict[str, float]) -> bool:
        """Whether this is a new best."""
        value, sign = self.value_in(evaluation), 1 if self.config.best_mode == "min" else -1
        improved = math.isfinite(value) and (self.value is None or sign * value < sign * self.value)
        self.misses = 0 if improved else self.misses + 1
        if improved:
            self.step, self.value = step, value
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "value": self.value, "misses": self.misses, "measure": self._measure()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["measure"] == self._measure():
            self.step, self.value, self.misses = state["step"], state["value"], state["misses"]
        else:
            notify("The evaluation has changed, so the search for the best checkpoint starts again.")

    def _measure(self) -> list[Any]:
        return [self.config.best_metric, self.config.best_mode, self.config.max_blocks, self.config.mask_rate]
