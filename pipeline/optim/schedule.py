"""The learning rate as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from data_prep.common.errors import UserError
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.config import OptimConfig

STABLE_THEN_DECAYING = ("wsd", "1-sqrt")
# From the share of the decay that is done to the share of the rate that is left.
DECAYS: dict[str, Callable[[float], float]] = {
    "wsd": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    """Lengths are absolute steps. The built-in shapes give the same rates as transformers' schedulers."""

    config: OptimConfig
    steps: int
    warmup: int

    @property
    def decay_start(self) -> int | None:
        """The last step whose rate does not depend on the run's length. None if no step's does."""
        if self.config.schedule in ("constant", "inverse_sqrt"):
            return None
        if self.config.schedule in STABLE_THEN_DECAYING:
            return max(self.warmup, self.steps - absolute(self.config.decay, self.steps))
        return self.warmup

    def factor(self, step: int) -> float:
        """The share of the peak rate used by `step`, counted from 1."""
        shape = self.config.schedule
        done = step - 1
        if done < self.warmup:
            return done / self.warmup
        if shape == "inverse_sqrt":
            return math.sqrt(max(1, self.warmup) / max(1, done))
        if self.decay_start is None or done < self.decay_start:
            return 1.0
        progress = (done - self.decay_start) / max(1, self.steps - self.decay_start)
        if isinstance(shape, str) and shape in DECAYS:
            return self.config.min_lr_ratio + (1 - self.config.min_lr_ratio) * DECAYS[shape](progress)
        with blame(shape):
            factor = float(self._own_shape(step, self.steps))
        if not 0 <= factor < math.inf:
            raise UserError(f"{name_of(shape)} returned {factor} for step {step}; it must be finite and not negative.")
        return factor

    @cached_property
    def _own_shape(self) -> Any:
        return load_user_code(self.config.schedule)


def absolute(length: float, steps: int) -> int:
    return math.ceil(round(length * steps, 9)) if length < 1 else int(length)
