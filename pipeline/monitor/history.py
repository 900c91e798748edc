"""Rows of metrics, who listens to them, and metrics.jsonl: one flat object per logged step, each step once."""

import json
import math
from pathlib import Path
from typing import Any

from data_prep.durable import write_text, writing

Row = dict[str, Any]
ACTIVITIES = {"data": "waiting for data", "eval": "evaluating", "save": "saving", "startup": "starting and compiling"}


class Listener:
    """Lives in the first process only."""

    def advance(self, step: int) -> None:
        """After every step. It must not wait for the device."""

    def log(self, row: Row) -> None:
        """After a logged step."""

    def close(self) -> None:
        """Also after an error."""


class History(Listener):
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Steps after the checkpoint are about to be taken again, so their lines go."""
        self.path = path
        self.rows = [row for row in read_history(path) if row["step"] <= resumed_step] if resumed_step else []
        write_text(path, "".join(map(_line, self.rows)))

    def log(self, row: Row) -> None:
        self.rows.append(row := finite(row))
        with writing(self.path), self.path.open("a") as file:
            file.write(_line(row))


def read_history(path: Path) -> list[Row]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:  # torn by a kill
            continue
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]


def latest(rows: list[Row]) -> Row:
    """Each key's most recent value."""
    return {key: value for row in rows for key, value in row.items()}


def finite(row: Row) -> Row:
    """JSON has no NaN or infinity, so they become null."""
    return {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"
