"""What every command does first: check the config against the data, the model and the run folder. It writes nothing."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import load_user_code
from pipeline.config import GivenModel, Plugin, PretrainConfig, RunConfig
from pipeline.config.settled import Strategy
from pipeline.engines import engine_class
from pipeline.finetuning.settings import FinetuneConfig, with_task_defaults
from pipeline.finetuning.task import finetuning_task
from pipeline.launch.processes import Processes, check_same_data
from pipeline.model.adapting.partial_training import check_restrictions
from pipeline.model.build import model_fingerprint
from pipeline.monitor.trackers import check_installed
from pipeline.pretraining.task import pretraining_task
from pipeline.runs.checkpoint import Checkpoint, checkpoints_in, find_checkpoint
from pipeline.runs.export import base_architecture
from pipeline.runs.folder import RunFolder
from pipeline.system.notices import quieten_libraries
from pipeline.training.longer_branch import check_parent_can_lengthen
from pipeline.training.resuming import Record, Request
from pipeline.training.settle import settle_strategy
from pipeline.training.task import Task


@dataclass(frozen=True)
class Startup:
    config: RunConfig
    task: Task
    request: Request
    strategy: Strategy
    processes: Processes

    def starting_point(self, folder: RunFolder) -> tuple[Record, Checkpoint | None]:
        if own := folder.resume_point():
            record = self.request.resumed(Record.from_json(own.state["record"]), own.step)
            log.info(f"Resuming {folder.path} from step {own.step}.")
            return record, own
        if place := self.config.train.branch_from:
            if folder.path.resolve().is_relative_to(Path(place).resolve()):
                raise UserError(f"out is inside {place}, which a branch never touches. Choose an out elsewhere.")
            parent = find_checkpoint(Path(place))
            saved = Record.from_json(parent.state["record"])
            record = self.request.branched(saved, parent.step, str(parent.path))
            check_parent_can_lengthen(self.task.model, base_architecture(parent.path, self.config.model))
            return record, parent
        record = self.request.new()
        record.run_id = folder.read().get("record", {}).get("run_id", record.run_id)  # killed before its first save
        return record, None


def start_up(config: RunConfig, processes: Processes, run: Path | None = None) -> Startup:
    """`run` is a folder whose checkpoints, if it has any, say what the model is."""
    quieten_libraries()
    check_installed(config.log)
    check_restrictions(config.model)
    strategy = settle_strategy(config.train)
    engine_class(strategy.name).check(strategy, config.optim)
    processes.together(lambda: _load_own_code(config))

    architecture = None
    checkpoint = processes.on_main(lambda: _newest_readable(run)) if run else None
    if checkpoint and not isinstance(config.model, GivenModel):
        architecture = processes.together(lambda: base_architecture(checkpoint.path, config.model))
    if isinstance(config, FinetuneConfig):
        task = processes.together(partial(finetuning_task, config, architecture))
        config = with_task_defaults(config, task.facts["task"], task.facts["headline"])
    else:
        assert isinstance(config, PretrainConfig)
        own = processes.on_main(lambda: _own_settings(run, checkpoint))
        parent = None if own else processes.on_main(lambda: _parent(config))
        earlier = parent.state["record"]["settings"] if parent else own
        task = processes.together(partial(pretraining_task, config, architecture, earlier, is_resumed=bool(own)))
    check_same_data(processes, task.identity)
    return Startup(config, task, Request(config, task, model_fingerprint(config.model)), strategy, processes)


def _newest_readable(run: Path) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints_in(run)) if not each.damage(tensors=False)), None)


def _own_settings(run: Path | None, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """Those that the run has recorded, if this start resumes it."""
    if checkpoint:
        return checkpoint.state["record"]["settings"]
    status = RunFolder(run).read() if run else {}
    return status["record"]["settings"] if status.get("saved_step") else None  # finished, and its checkpoints removed


def _parent(config: RunConfig) -> Checkpoint | None:
    if not (place := config.train.branch_from):
        return None
    checkpoint = _newest_readable(Path(place)) or Checkpoint(Path(place))
    return None if checkpoint.damage(tensors=False) else checkpoint


def _load_own_code(config: RunConfig) -> None:
    """A misspelt name fails now, not after the model is built or the job has left the queue."""
    entries = [*config.hooks, *config.eval.metrics, *config.log.metrics, config.model.transform, config.train.loop]
    entries += [name for name in (config.optim.name, config.optim.schedule) if isinstance(name, str) and ":" in name]
    for entry in entries:
        load_user_code(Plugin.of(entry).name)
    if config.optim.args and isinstance(config.optim.name, str) and ":" not in config.optim.name:
        raise UserError(f"optim.args are for an optimizer of your own, and optim.name is {config.optim.name}.")
