"""The run folder, and run.json, which says how far the run is."""

import json
import shutil
import threading
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from data_prep.common import durable
from data_prep.common.errors import UserError
from pipeline.runs.checkpoint import Checkpoint, checkpoints_in, newest_usable
from pipeline.runs.export_folder import missing_from_export
from pipeline.runs.lease import LEASE_PREFIX, Lease

RUN_FILE = "run.json"
HISTORY_FILE = "metrics.jsonl"
# What may be there before a run begins: a scheduler's script and logs, and the traces of a kill.
HARMLESS = ("slurm", f"{LEASE_PREFIX}*", f"*{durable.UNFINISHED}", "lost+found")


class RunFolder:
    """run.json holds `state` (running, stopped, failed or finished), `saved_step`, `starts`, `pinned` and `record`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.lease = Lease(self.path)
        self.status: dict[str, Any] = {}  # run.json since `begin`, so that losing the file does not end the run
        self.fallback: int | None = None  # a checkpoint to keep until a later one has proved sound
        self._updating = threading.Lock()

    def read(self) -> dict[str, Any]:
        """Empty if there is none. The checkpoints, not this file, are what a run resumes from."""
        with suppress(OSError, ValueError):
            status = json.loads((self.path / RUN_FILE).read_bytes())
            if isinstance(status, dict) and "blocktrain" in status:
                return status
        return {}

    def update(self, **changes: Any) -> None:
        with self._updating:
            self.status = self.status | deepcopy(changes)  # the saver's thread reads it
            durable.write_json(self.path / RUN_FILE, self.status)

    def check_is_free_or_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out is {self.path}, which is a file. Name a folder.")
        foreign = sorted(path.name for path in self.path.glob("*") if not any(map(path.match, HARMLESS)))
        if foreign and not self.read() and not checkpoints_in(self.path):
            raise UserError(f"{self.path} is not a run folder: it holds {foreign[0]}. Choose a new or empty out.")

    def resume_point(self) -> Checkpoint | None:
        """None only if the run never saved. It never starts over on top of one that did."""
        return newest_usable(self.path) if checkpoints_in(self.path) or self.read().get("saved_step") else None

    def missing_from_model(self) -> str | None:
        checkpoints = checkpoints_in(self.path)
        return missing_from_export(self.model, checkpoints[-1].path if checkpoints else None)

    def newest_up_to(self, step: int) -> Checkpoint | None:
        return next((each for each in reversed(checkpoints_in(self.path)) if each.step <= step), None)

    def begin(self, step: int, pins: list[int], **status: Any) -> None:
        """Clear away what came after `step`, and mark the run as running."""
        earlier = self.status = self.read()
        pinned = {*pins, *(pin for pin in earlier.get("pinned", []) if pin <= step)}
        starts = [*earlier.get("starts", []), step]
        self.update(**status, state="running", saved_step=step, starts=starts, pinned=sorted(pinned))
        for place in (self.path, self.path / "checkpoints", self.path / "exports"):
            for leftover in place.glob(f".*{durable.UNFINISHED}"):
                shutil.rmtree(leftover, ignore_errors=True)
        self._set_aside_after(step)

    def pin(self, step: int) -> None:
        if self.lease.is_held():
            with suppress(UserError):  # it is pinned in `status` even if the disk is full
                self.update(pinned=sorted({*self.status["pinned"], step}))

    def fall_back_to(self, step: int) -> None:
        """So that a resume, a branch or an export takes no checkpoint from after `step`."""
        good = self.newest_up_to(step)
        self.update(saved_step=good.step if good else 0)
        self._set_aside_after(step)

    def _set_aside_after(self, step: int) -> None:
        for checkpoint in checkpoints_in(self.path):
            if checkpoint.step > step:
                aside = checkpoint.path.with_name(f"damaged-{checkpoint.path.name}")
                shutil.rmtree(aside, ignore_errors=True)
                checkpoint.path.rename(aside)

    def before_commit(self) -> None:
        if not self.lease.is_held():
            raise UserError(f"Another process has taken over {self.path}, so this one stops without saving.")
        if (self.path / HISTORY_FILE).exists():
            durable.flush(self.path / HISTORY_FILE)
