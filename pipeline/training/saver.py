"""When checkpoints are written, how, and which are kept."""

import json
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from data_prep.common import durable
from pipeline.batch import Tensors
from pipeline.config import CheckpointConfig
from pipeline.engines import Engine
from pipeline.runs.checkpoint import (
    GENERATION_CONFIG,
    MANIFEST,
    STATE,
    checkpoint_name,
    checkpoints_in,
    describe_file,
    manifest_for,
)
from pipeline.runs.folder import RunFolder
from pipeline.runs.tensors import CARRIED, Piece, on_host, write_pieces
from pipeline.system.hardware import free_memory
from pipeline.system.parameters import parameter_count

SLOW_DISK_BYTES_PER_S = 1e8


@dataclass
class Carried:
    """What each checkpoint hands on unchanged, so that neither a resume nor an export needs model.name."""

    files: dict[str, bytes]
    tensors: Tensors
    origin: dict[str, Any]
    """For the model card: the base model's `metadata`, and the `evaluation` before step 1."""


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class Saver:
    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        engine: Engine,
        carried: Carried,
        state: Callable[[], Any],
    ) -> None:
        self.config = config
        self.folder = folder
        self.engine = engine
        self.carried = carried
        self.state = state
        self.processes = engine.processes
        self.group = engine.processes.new_host_group()
        self.seconds = 12 * parameter_count(engine.model) / SLOW_DISK_BYTES_PER_S  # until a save is measured
        self._last_save = time.monotonic()
        self._writing: Future[None] | None = None

    def is_due(self, step: int) -> bool:
        """By the clock or by a pin. Also brings up the error of a failed background write."""
        if self._writing and self._writing.done():
            self.wait()
        waited = (time.monotonic() - self._last_save) / 60
        return step in self.config.pin or waited >= (self.config.minutes or float("inf"))

    def save(self, step: int) -> None:
        self.wait()
        self._last_save = time.monotonic()
        pieces = self.engine.pieces()
        if self.processes.is_main:
            pieces |= {CARRIED + name: Piece.whole(tensor) for name, tensor in self.carried.tensors.items()}
        state = json.dumps({"step": step, "origin": self.carried.origin} | self.state(), indent=1)
        copy_bytes = self.processes.local_count * sum(piece.data.nbytes for piece in pieces.values())
        (cramped,) = self.processes.sum([2 * copy_bytes > free_memory(torch.device("cpu"))])
        background = self.config.background and not cramped
        # A new thread each time: one that lingered would keep its OpenMP team, and OpenMP slows every
        # operation in the process while it has more threads than cores.
        writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing = writer.submit(self._write, step, on_host(pieces, copy=background), state)
        writer.shutdown(wait=False)
        if not background:
            self.wait()

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write(self, step: int, pieces: dict[str, Piece], state: str) -> None:
        path = self.folder.path / "checkpoints" / checkpoint_name(step)
        draft = durable.unfinished(path)

        @durable.writing(path)
        def write_own() -> dict[str, Any]:
            draft.mkdir(parents=True, exist_ok=True)
            if not pieces:
                return {}
            file = draft / f"tensors-{self.processes.rank:05d}.safetensors"
            write_pieces(file, pieces)
            durable.flush(file)
            return {file.name: describe_file(file)}

        try:
            written = self.processes.each(write_own, self.group)
            pieces.clear()
            files = {name: entry for own in written for name, entry in own.items()}
            self.processes.on_main(lambda: self._commit(path, step, files, state), self.group)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self.seconds = time.monotonic() - self._last_save

    def _commit(self, path: Path, step: int, files: dict[str, Any], state: str) -> None:
        draft = durable.unfinished(path)
        model = self.engine.model
        with durable.writing(path):
            (draft / STATE).write_text(state)
            model.config.save_pretrained(draft)
            if model.can_generate():
                model.generation_config.to_json_file(draft / GENERATION_CONFIG)
            write_files(self.carried.files, draft)
            small = [file for file in draft.rglob("*") if file.is_file() and file.name not in files]
            files |= {str(file.relative_to(draft)): describe_file(file) for file in small}
            (draft / MANIFEST).write_text(json.dumps(manifest_for(files), indent=1))
            self.folder.before_commit()
            durable.commit(path)
            self.folder.update(saved_step=step)
            self.prune()

    def prune(self) -> None:
        checkpoints = checkpoints_in(self.folder.path)
        kept = {*self.folder.status["pinned"], self.folder.fallback}
        for checkpoint in checkpoints[-self.config.keep :]:
            kept.add(checkpoint.step)
            with suppress(OSError, ValueError, KeyError):  # a damaged one names no best
                kept.add(checkpoint.state["best"]["step"])  # still needed if the run falls back to this one
        for checkpoint in checkpoints:
            if checkpoint.step not in kept:
                durable.remove(checkpoint.path)
