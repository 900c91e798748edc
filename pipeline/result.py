"""How a start of a run ended."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    finished: bool
    """False if a signal or the time limit stopped the run. The same call resumes it."""
    step: int
    metrics: dict[str, float]
    """The latest evaluation."""
    model: Path | None
    """The exported model's folder, once finished."""
