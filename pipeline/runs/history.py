"""Rows of metrics, who listens to them, and metrics.jsonl: one flat object per logged step, each step once."""

import json
import math
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from data_prep.common.durable import commit, unfinished, writing
from pipeline.runs.saved_run import RunStatus
from pipeline.system.notices import figure

Row = dict[str, Any]
ACTIVITIES = {"data": "waiting for data", "eval": "evaluating", "save": "saving", "startup": "starting and compiling"}
COMPLETIONS_FILE = "completions.jsonl"
DRIFT = "eval/drift"
DETAILS = ("perplexity", "bits_per_byte", "tokens", "entity_precision", "entity_recall")  # of another metric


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

    def resume_at(self, step: int) -> None:
        """Drop the lines of later steps, which are about to be taken again."""
        _cut_after(step, self.path)
        if self.completions_path.exists():
            _cut_after(step, self.completions_path)

    def log(self, row: Row) -> None:
        _append(self.path, [finite(row)])

    def log_completions(self, step: int, completions: dict[str, str]) -> None:
        _append(self.completions_path, completion_rows(step, completions))


def completion_rows(step: int, completions: dict[str, str]) -> list[Row]:
    return [{"step": step, "prompt": prompt, "completion": text} for prompt, text in completions.items()]


def iter_history(path: Path) -> Iterator[Row]:
    """Yield the rows one by one, since a long run has millions."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:  # torn by a kill
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def read_history(path: Path) -> list[Row]:
    return list(iter_history(path))


def latest(rows: Iterable[Row]) -> Row:
    """Return each key's most recent value."""
    return reduce(updated, rows, {})


def updated(values: Row, row: Row) -> Row:
    """Take a row's values. An evaluation replaces the last, which may have measured other things."""
    if any(key.startswith("eval/") and key.endswith("/loss") for key in row):
        values = {key: value for key, value in values.items() if not key.startswith("eval/")}
    return values | row


def finite(row: Row) -> Row:
    """JSON has no NaN or infinity, so they become null."""
    return {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}


def before_and_after(status: RunStatus, first: Row, last: Row) -> dict[str, tuple[float | None, float]]:
    """Pair the main metrics at step 0 with the exported model's or, until there is one, with the latest.

    `first` is the first row, and `last` has the latest values. The metric that says most comes first.
    """
    after = finite(status.results or last)
    before = first if first.get("step") == 0 and not status.run.has_new_head else {}
    if before.get("eval/tokens") not in (None, after.get("eval/tokens")):  # a resume has changed what is evaluated
        before = {}
    if status.run.has_switched(last.get("step", status.saved_step)):
        before = {}
    goal = status.run.facts.get("headline") or status.run.settings.get("eval.best_metric", "eval/loss")
    shown = main_metrics(after, goal)
    return {key: (None if key == DRIFT else before.get(key), value) for key, value in shown.items()}


def main_metrics(row: Row, goal: str) -> Row:
    """Pick the figures of an evaluation that a person decides by: the goal first, and one for each named set."""
    values = {key: value for key, value in row.items() if key.startswith("eval/") and value is not None}
    keys = [goal, *(key for key in values if not set_of(key) and key.removeprefix("eval/") not in DETAILS)]
    for name in dict.fromkeys(filter(None, map(set_of, values))):
        is_the_whole = values.get(f"eval/{name}/loss", math.nan) == values.get("eval/loss")
        if not is_the_whole:
            own = [f"eval/{name}/{measure}" for measure in (goal.rpartition("/")[2], "loss", "accuracy")]
            own += [key for key in values if set_of(key) == name]
            keys.append(next(key for key in own if key in values))
    return {key: values[key] for key in keys if key in values}


def set_of(key: str) -> str:
    """The SET of eval/SET/measure, else nothing."""
    return key.removeprefix("eval/").rpartition("/")[0] if key.startswith("eval/") else ""


def as_figure(key: str, value: float) -> str:
    """A metric as it is printed."""
    return f"{value:.0f}" if key.endswith("/tokens") else figure(value)


def _cut_after(step: int, path: Path) -> None:
    with writing(path):
        with unfinished(path).open("w") as file:
            if step:
                file.writelines(_line(row) for row in iter_history(path) if row["step"] <= step)
        commit(path)


def _append(path: Path, rows: list[Row]) -> None:
    with writing(path), path.open("a") as file:
        file.writelines(map(_line, rows))


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"
