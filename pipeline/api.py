"""The Python entry point. Imports nothing heavy until it is called."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.result import Result

if TYPE_CHECKING:
    from pipeline.config import RunConfig
    from pipeline.stopping import Stop


def pretrain(config: str | os.PathLike[str] | Mapping[str, Any]) -> Result:
    """Start or resume a run. `config` is a YAML file, a preset's name, or a dict of the same shape.

    It starts the workers that train.processes asks for. Inside a worker of torchrun or srun it joins the others.
    """
    from pipeline.config import PretrainConfig
    from pipeline.config_loader import load_config

    return train(load_config(PretrainConfig, config), load_task)


def train(config: "RunConfig", load_task: Callable[[], Any]) -> Result:
    """`load_task` imports and returns the function that makes the task. Workers must be able to import it."""
    from pipeline.launch.local import on_every_process
    from pipeline.stopping import Stop

    with Stop(config.train.time_limit_minutes) as stop:
        return on_every_process(config.train, partial(_train_here, config, load_task, stop), stop)


def load_task() -> Any:
    from pipeline.pretraining import pretraining_task

    return pretraining_task


def _train_here(config: "RunConfig", load_task: Callable[[], Any], stop: "Stop") -> Result:
    from pipeline.stopping import sheltering_compilers

    with sheltering_compilers():  # imports run programs, too
        from pipeline.lifecycle import start

        make_task = load_task()
    return start(config, make_task, stop)
