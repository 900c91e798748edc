"""Check the runs of a sweep, and train them one after the other."""

import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from logging import LogRecord

import torch

from data_prep.common.errors import UserError, as_mistake
from data_prep.common.notices import log, only_notices
from pipeline.config import PretrainConfig
from pipeline.experiments.dry_runs import Prospect, preflight
from pipeline.experiments.grid import Sweep, naming
from pipeline.launch.failures import WorkerError
from pipeline.runs.folder import RunFolder
from pipeline.system.hardware import release_memory
from pipeline.system.signals import Stop
from pipeline.tasks import train


def open_runs(sweep: Sweep) -> Iterator[tuple[PretrainConfig, Prospect]]:
    """Checks every run, and yields those that have steps left to take."""
    if RunFolder(sweep.folder).holds_run() or sweep.folder.is_file():
        raise UserError(f"{sweep.folder} is a run or a file. A sweep needs a folder for its runs: choose another out.")
    said: set[str] = set()
    for config in sweep.runs:
        with naming(config.folder.name), without_repeats(said):
            prospect = preflight(config)
        if prospect.has_diverged:  # the same settings would diverge in the same way
            log.info(f"{config.folder.name} has diverged, and is not tried again unless you delete its folder.")
        elif not prospect.is_finished:
            yield config, prospect


def without_repeats(said: set[str]) -> AbstractContextManager[None]:
    """Drop the notices in `said`, and add the others to it. Most are the same for every run of a sweep."""

    def is_new(notice: LogRecord) -> bool:
        was_said = notice.getMessage() in said
        said.add(notice.getMessage())
        return not was_said

    return only_notices(is_new)


def train_each(runs: list[PretrainConfig], stop: Stop, deadline: float) -> list[str] | None:
    """The names of those that failed other than by diverging, or None if the sweep was stopped before its end."""
    failed = []
    for number, config in enumerate(runs, 1):
        if stop.reason or (number > 1 and time.monotonic() > deadline):
            return None
        log.info(f"\nRun {number} of {len(runs)}: {config.folder.name}")
        try:
            # One `stop` for all, or a signal during a run's last step would be forgotten.
            if not train(config, stop).finished:
                return None
        except Exception as error:  # the other runs may be fine
            is_explained = as_mistake(error) or (isinstance(error, WorkerError) and error)
            log.info(f"error: {is_explained}" if is_explained else traceback.format_exc())
            status = RunFolder(config.folder).read_status()
            if not (status and status.diverged):
                failed.append(config.folder.name)
        torch.compiler.reset()  # or the shapes of earlier runs would use up the limit of recompilations
        release_memory()
    return failed
