"""The Python entry point. Imports nothing heavy until it is called."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    finished: bool
    """False if a signal or the time limit stopped the run. The same call resumes it."""
    step: int
    metrics: dict[str, float]
    """The latest evaluation."""
    model: Path | None
    """The exported model's folder, once finished."""


def pretrain(config: str | os.PathLike[str] | Mapping[str, Any]) -> Result:
    """Start or resume a run. `config` is a YAML file, a preset's name, or a dict of the same shape."""
    from pipeline.config import PretrainConfig
    from pipeline.config_loader import load_config
    from pipeline.stopping import Stop

    settings = load_config(PretrainConfig, config)
    with Stop(settings.train.time_limit_minutes) as stop:
        from pipeline.lifecycle import start
        from pipeline.pretraining import pretraining_task

        return start(settings, pretraining_task, stop)
