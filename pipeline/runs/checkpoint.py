"""The checkpoint format: a folder of files that a manifest lists with their sizes and hashes."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.runs.saved_run import CheckpointState

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STATE = "state.json"
UNTRANSFORMED_CONFIG = "untransformed_config.json"
GENERATION_CONFIG = "generation_config.json"
COMPANIONS = "companions.zip"  # one archive, since a reader takes every listed .safetensors for the run's tensors


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def describe_file(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(chunk)
    return {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}


def manifest_for(files: dict[str, dict[str, Any]]) -> dict[str, Any]:
    content = {"format_version": FORMAT_VERSION, "files": files}
    return content | {"xxh3_128": _own_hash(content)}


def _own_hash(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "xxh3_128"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def state(self) -> CheckpointState:
        return CheckpointState.from_json(json.loads((self.path / STATE).read_bytes()), self.path.parent.parent)

    @property
    def step(self) -> int:
        match = re.fullmatch(r"step-(\d+)", self.path.name)
        return int(match[1]) if match else self.state.step

    @property
    def tensor_files(self) -> list[Path]:
        listed = json.loads((self.path / MANIFEST).read_bytes())["files"]
        return [self.path / name for name in listed if name.endswith(".safetensors")]

    def constant_files(self) -> dict[str, bytes]:
        """Read the files that all the run's checkpoints share: the tokenizer's, the model's code, the companions."""
        listed = json.loads((self.path / MANIFEST).read_bytes())["files"].keys()
        present = {file.relative_to(self.path).as_posix() for file in self.path.rglob("*")}
        names = (listed & present) - {STATE, "config.json", GENERATION_CONFIG}
        return {name: (self.path / name).read_bytes() for name in sorted(names) if not name.endswith(".safetensors")}

    def damage(self, tensors: bool = True) -> str | None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["xxh3_128"] != _own_hash(manifest):
                return f"{MANIFEST} is altered"
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer blocktrain. Upgrade to open it.")
        for name, expected in manifest["files"].items():
            if not (file := self.path / name).is_file():
                return f"{name} is missing"
            if file.stat().st_size != expected["bytes"]:
                return f"{name} has {file.stat().st_size} bytes instead of {expected['bytes']}"
            if (tensors or file.suffix != ".safetensors") and describe_file(file) != expected:
                return f"{name} has changed bytes"
        return None

    def verified(self) -> "Checkpoint":
        if damage := self.damage():
            raise UserError(f"{self.path} is damaged: {damage}. Choose another checkpoint.")
        return self


def checkpoints_in(run: Path) -> list[Checkpoint]:
    """Oldest first."""
    paths = [path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)


def newest_usable(run: Path) -> Checkpoint:
    for checkpoint in reversed(checkpoints_in(run)):
        if not (damage := checkpoint.damage()):
            return checkpoint
        log.warning(f"{checkpoint.path} is damaged ({damage}) and is passed over.")
    raise UserError(f"{run} has no usable checkpoint. Restore one from a backup, or start a run with another out.")


def checkpoints_to_average(last: Checkpoint, count: int) -> list[Checkpoint]:
    """The `count` kept ones that end with `last`, oldest first. One that is not among the run's latest is named."""
    run = last.path.parent.parent
    kept = checkpoints_in(run) if last.path.parent.name == "checkpoints" else []
    chosen = [*(each for each in kept if each.step < last.step), last][-count:]
    if len(chosen) < count:
        steps = ", ".join(str(each.step) for each in chosen)
        raise UserError(
            f"--average {count} needs {count} checkpoints up to step {last.step}, and only those of these steps are "
            f"kept: {steps}. Average fewer, or train with checkpoint.keep={count}."
        )
    saved = last.state.run
    latest = kept[-saved.settings["checkpoint.keep"] :]
    for checkpoint in chosen[:-1]:
        step = checkpoint.verified().step
        if checkpoint.state.run.run_id != saved.run_id:
            raise UserError(
                f"{checkpoint.path} is of another run than step {last.step}. Move it away, or average fewer."
            )
        if saved.parent and step == saved.parent.step:
            log.warning(f"step {step} is where this branch began, so the average includes its parent's weights.")
        elif checkpoint not in latest:
            is_best = any(each.state.best_step == step for each in latest if not each.damage(tensors=False))
            why = "as the best" if is_best else "by a pin or as a fallback"
            log.warning(
                f"the average includes step {step}, which is not among the last {len(latest)} "
                f"(checkpoint.keep) and was kept {why}."
            )
    return chosen
