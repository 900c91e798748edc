"""Progress on standard error: a live bar on a terminal, plain lines in a log file."""

import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pipeline.monitor.history import Row
from pipeline.notices import notify

SHOWN = {"train/loss": "loss {:.4f}", "train/lr": "lr {:.2e}", "perf/tokens_per_s": "{:,.0f} tokens/s"}


class ConsoleProgress:
    def __init__(self, first_step: int, steps: int) -> None:
        self.steps, self.bar = steps, None
        if sys.stderr.isatty():
            columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
            self.bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
            self.task = self.bar.add_task("starting", total=steps, completed=first_step)
            self.bar.start()

    def log(self, row: Row) -> None:
        training = "  ".join(form.format(row[key]) for key, form in SHOWN.items() if key in row)
        evaluation = "  ".join(f"{key} {value:.4f}" for key, value in row.items() if key.startswith("eval/"))
        if self.bar and training:
            self.bar.update(self.task, completed=row["step"], description=training)
        for text in filter(None, [None if self.bar else training, evaluation]):
            notify(f"step {row['step']}/{self.steps}  {text}")

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
