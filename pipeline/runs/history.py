"""Rows of metrics, who listens to them, and metrics.jsonl: one flat object per logged step, each step once."""

import json
import math
from pathlib import Path
from typing import Any

from data_prep.common.durable import write_text, writing
from pipeline.runs.saved_run import RunStatus
from pipeline.system.notices import figure

Row = dict[str, Any]
ACTIVITIES = {"data": "waiting for data", "eval": "evaluating", "save": "saving", "startup": "starting and compiling"}
COMPLETIONS_FILE = "completions.jsonl"


class Listener:
    """Lives in the first process only."""

    def advance(self, step: int) -> None:
        """After every step. It must not wait for the device."""

    def log(self, row: Row) -> None:
        """After a logged step."""

    def log_completions(self, step: int, completions: dict[str, str]) -> None:
        """By prompt. They come before their step's row."""

    def close(self) -> None:
        """Also after an error."""


class History(Listener):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.completions_path = path.with_name(COMPLETIONS_FILE)

    def resume_at(self, step: int) -> tuple[list[Row], list[Row]]:
        """The rows and the completions so far. Later steps are about to be taken again, so their lines go."""
        completions = _cut_after(step, self.completions_path) if self.completions_path.exists() else []
        return _cut_after(step, self.path), completions

    def log(self, row: Row) -> None:
        _append(self.path, [finite(row)])

    def log_completions(self, step: int, completions: dict[str, str]) -> None:
        _append(self.completions_path, completion_rows(step, completions))


def completion_rows(step: int, completions: dict[str, str]) -> list[Row]:
    return [{"step": step, "prompt": prompt, "completion": text} for prompt, text in completions.items()]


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


def before_and_after(status: RunStatus, rows: list[Row]) -> dict[str, tuple[float | None, float]]:
    """The main metrics at step 0 and of the exported model or, until there is one, at the latest evaluation.

    The metric that says most comes first.
    """
    after = finite(status.results or latest(rows))
    before = rows[0] if rows and rows[0]["step"] == 0 else {}
    if before.get("eval/tokens") not in (None, after.get("eval/tokens")):  # a resume has changed what is evaluated
        before = {}
    headline = status.run.facts.get("headline")
    measures = [headline.rpartition("/")[2]] if headline else []
    keys = [f"eval/{measure}" for measure in (*measures, "loss", "perplexity", "accuracy")]
    for name in dict.fromkeys(filter(None, map(set_of, after))):
        keys += [key for measure in (*measures, "loss", "accuracy") if (key := f"eval/{name}/{measure}") in after][:1]
    return {key: (before.get(key), after[key]) for key in keys if after.get(key) is not None}


def set_of(key: str) -> str:
    """The SET of eval/SET/measure, else nothing."""
    return key.removeprefix("eval/").rpartition("/")[0] if key.startswith("eval/") else ""


def as_figure(key: str, value: float) -> str:
    """A metric as it is printed."""
    return f"{value:.0f}" if key.endswith("/tokens") else figure(value)


def _cut_after(step: int, path: Path) -> list[Row]:
    rows = [row for row in read_history(path) if row["step"] <= step] if step else []
    write_text(path, "".join(map(_line, rows)))
    return rows


def _append(path: Path, rows: list[Row]) -> None:
    with writing(path), path.open("a") as file:
        file.writelines(map(_line, rows))


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"
