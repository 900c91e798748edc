"""Turn what happens in the loop into rows of metrics, and hand them to whoever listens."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.config import LogConfig
from pipeline.data.batches import BatchSource, MicroBatch
from pipeline.engines import Engine
from pipeline.monitor.history import Row
from pipeline.monitor.view import StepView, call_metric, load_metrics


class Listener(Protocol):
    def log(self, row: Row) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Outcome:
    """One step, over all processes."""

    step: int
    loss: float
    accuracy: float
    gradient_norm: float
    lr: float
    tokens: int
    targets: int
    applied: bool
    micro_batches: list[MicroBatch]  # this process's


class Monitor:
    def __init__(self, config: LogConfig, engine: Engine, source: BatchSource) -> None:
        self.config, self.engine, self.source = config, engine, source
        self.metrics = load_metrics(config.metrics)
        self.listeners: list[Listener] = []
        self.tokens = self.skipped = 0
        self.results: Row = {}  # the latest evaluation
        self._seconds: Counter[str] = Counter()
        self._window_start, self._window_tokens = time.perf_counter(), 0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - start  # type: ignore[assignment]

    def after_step(self, outcome: Outcome, evaluation: Row, is_last: bool) -> None:
        self.tokens += outcome.tokens
        self.skipped += not outcome.applied
        self._window_tokens += outcome.tokens
        # The first step is logged so that an error in the user's metrics comes at once.
        if evaluation or is_last or outcome.step == 1 or outcome.step % self.config.every == 0 or not outcome.applied:
            self.log(outcome.step, self._training_row(outcome), evaluation)

    def log(self, step: int, training: Row, evaluation: Row) -> None:
        self.results = evaluation or self.results
        for listener in self.listeners:
            listener.log({"step": step} | training | evaluation)
        self._window_start, self._window_tokens = time.perf_counter(), 0
        self._seconds.clear()

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "skipped": self.skipped, "results": self.results}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens, self.skipped, self.results = state["tokens"], state["skipped"], state["results"]

    def _training_row(self, outcome: Outcome) -> Row:
        seconds = time.perf_counter() - self._window_start - self._seconds["eval"] - self._seconds["save"]
        row = {
            "train/loss": outcome.loss,
            "train/accuracy": outcome.accuracy,
            "train/lr": outcome.lr,
            "train/grad_norm": outcome.gradient_norm,
            "train/tokens": self.tokens,
            "train/epochs": self.source.epochs_by(outcome.step),
            "train/skipped_steps": self.skipped,
            "perf/tokens_per_s": self._window_tokens / seconds,
        }
        view = StepView(outcome.step, self.engine, outcome.micro_batches[0])
        for metric in self.metrics:
            row |= call_metric(metric, view)
        return row
