"""Progress on standard error: a live bar on a terminal, plain lines in a log file."""

import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from data_prep.common.notices import log
from pipeline.runs.history import Listener, Row, as_figure
from pipeline.system.notices import duration, figure

SHOWN = {"train/lr": "lr {:.2e}", "perf/tokens_per_s": "{:,.0f} tokens/s"}


class ConsoleProgress(Listener):
    def __init__(self, first_step: int, steps: int) -> None:
        self.steps = steps
        self.bar = None
        if sys.stderr.isatty():
            columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
            self.bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False)
            self.task = self.bar.add_task("starting", total=steps, completed=first_step)
            self.bar.start()

    def advance(self, step: int) -> None:
        if self.bar:
            self.bar.update(self.task, completed=step)

    def log(self, row: Row) -> None:
        training = [f"loss {figure(row['train/loss'])}"] if "train/loss" in row else []
        training += [form.format(row[key]) for key, form in SHOWN.items() if key in row]
        if row.get("perf/eta_s"):
            training.append(f"{duration(row['perf/eta_s'])} left")
        evaluation = [f"{key} {as_figure(key, value)}" for key, value in row.items() if key.startswith("eval/")]
        if self.bar and training:
            self.bar.update(self.task, description="  ".join(training))
        shown = evaluation if self.bar else training + evaluation
        if shown:
            log.info("  ".join([f"step {row['step']}/{self.steps}", *shown]))

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
