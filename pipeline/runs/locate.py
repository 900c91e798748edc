"""Tell what a path is: a run, one of its checkpoints, one of its exports, or any other model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from pipeline.runs.checkpoint import MANIFEST, STATE, Checkpoint, checkpoints_in, newest_usable
from pipeline.runs.folder import RunFolder
from pipeline.runs.saved_run import SavedRun

MODEL_CONFIGS = ("config.json", "adapter_config.json")
DEEPEST_EXPORT = 3  # RUN/exports/NAME/adapter


@dataclass(frozen=True)
class Location:
    kind: Literal["run", "checkpoint", "export", "model", "unknown"]
    """A `model` is a folder outside any run. `unknown` may be a Hub id, or a run that has not started."""
    path: Path
    run: RunFolder | None = None
    """The run that it is or lies in."""

    def saved_run(self) -> SavedRun | None:
        """Read what its run has stored, without checking any tensors."""
        if self.run and self.kind != "checkpoint":
            status = self.run.read_status()
            if status:
                return status.run
        checkpoint = self.newest_readable()
        return checkpoint.state.run if checkpoint else None

    def newest_readable(self) -> Checkpoint | None:
        """Find the newest checkpoint whose small files are whole. That is quick, unlike hashing its tensors."""
        if self.kind == "checkpoint":
            checkpoints = [Checkpoint(self.path)]
        else:
            checkpoints = checkpoints_in(self.run.path) if self.run else []
        return next((each for each in reversed(checkpoints) if not each.damage(tensors=False)), None)

    def checkpoint(self, step: int | None = None, best: bool = False) -> Checkpoint:
        """Return a verified checkpoint: this one, or the run's newest, its best or that of `step`."""
        if self.kind == "checkpoint" and step is None and not best:
            return Checkpoint(self.path).verified()
        kept = {checkpoint.step: checkpoint for checkpoint in checkpoints_in(self.path)}
        if not kept:
            raise UserError(f"{self.path} is neither a checkpoint nor a run folder with checkpoints.")
        if best:
            step = newest_usable(self.path).state.best_step
            if step is None:
                raise UserError(
                    f"{self.path} has no best checkpoint, because it has not been evaluated since it began training."
                )
        if step is None:
            return newest_usable(self.path)
        if step not in kept:
            raise UserError(f"{self.path} has no checkpoint of step {step}. It has {', '.join(map(str, kept))}.")
        return kept[step].verified()


def locate(place: str | os.PathLike[str]) -> Location:
    path = user_path(place)
    if (path / MANIFEST).exists() and (path / STATE).exists():
        is_in_run = path.parent.name == "checkpoints"
        return Location("checkpoint", path, RunFolder(path.parent.parent) if is_in_run else None)
    if RunFolder(path).holds_run():
        return Location("run", path, RunFolder(path))
    if not any((path / name).is_file() for name in MODEL_CONFIGS):
        return Location("unknown", path)
    for parent in path.resolve().parents[:DEEPEST_EXPORT]:
        if RunFolder(parent).holds_run():
            return Location("export", path, RunFolder(parent))
    return Location("model", path)
