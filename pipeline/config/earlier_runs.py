"""What a command takes from the run that it resumes or branches from, before anything heavy is imported."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError

CONFIG_FILE = "config.yaml"
# In that file, these hold what `auto` chose, perhaps on another machine.
CHOSEN = ("train.compile", "train.fast_head", "train.precision", "train.micro_batch_size")


def earlier_run(out: str | None, branch_from: str | None) -> Path | None:
    """The run itself once it has saved, so that a branch does not need its parent any more. Else the parent."""
    if out and _status(Path(out)).get("saved_step"):
        return Path(out)
    if not branch_from:
        return None
    place = Path(branch_from)
    return place.parent.parent if place.parent.name == "checkpoints" else place


def recorded_settings(run: Path | None) -> dict[str, Any]:
    return _status(run).get("record", {}).get("settings", {}) if run else {}


def config_file_of(run: Path) -> Path:
    if not (file := run / CONFIG_FILE).is_file():
        raise UserError(f"No model is given, and there is no {file} to take the parent's settings from. Give a config.")
    return file


def _status(run: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(status := json.loads((run / "run.json").read_bytes()), dict):
            return status
    return {}
