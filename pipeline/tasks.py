"""From a config to a finished run. This file imports nothing heavy, since a launcher only starts the workers."""

from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from pipeline.config import RunConfig
from pipeline.launch.accelerate_config import obeying_accelerate
from pipeline.launch.local import on_every_process
from pipeline.system.imports import importing
from pipeline.system.signals import Stop, signals_blocked
from pipeline.training.result import Result


def train(config: RunConfig, stop: Stop | None = None) -> Result:
    """Start or resume a run, of pretraining or fine-tuning. Several runs may share one `stop`."""
    if stop is None:
        with Stop(config.train.time_limit_minutes) as stop:
            return train(config, stop)
    result = in_every_process("pipeline.training.lifecycle:start", config, stop)
    return replace(result, _model_config=config.model)  # added here, since a model object need not travel back


def in_every_process(function: str, config: RunConfig, stop: Stop | None = None) -> Any:
    """Call `module:function`, which only the workers import, and return the first process's result."""
    with obeying_accelerate(config) as config:
        asked = None if config.train.processes == "auto" else config.train.processes
        arguments = (config, stop) if stop else (config,)
        return on_every_process(asked, partial(_call, function, *arguments), stop)


def _call(function: str, *arguments: object) -> Any:
    with importing(), signals_blocked():  # imports run programs, too
        work = resolve_name(function)
    return work(*arguments)
