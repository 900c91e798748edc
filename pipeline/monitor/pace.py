"""Where the time goes. These are the `perf/` metrics, the only ones that differ between two equal runs."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from pipeline.monitor.history import ACTIVITIES, Row

RECENT_STEPS = 10


class Pace:
    """The first step of each start compiles and warms up: it counts as `startup`, and not towards the speed."""

    def __init__(self, peak_rate: float) -> None:
        self.peak_rate = peak_rate
        self.seconds = dict.fromkeys(("train", *ACTIVITIES), 0.0)  # over the whole run
        self.steps = 0  # in this start
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_STEPS)  # seconds waiting and working
        self._within_step = dict.fromkeys(ACTIVITIES, 0.0)
        self._window = [0.0, 0.0, 0.0]  # seconds, tokens and FLOPs since the last row
        self._steady_seconds = 0.0
        self._last_step_end = time.perf_counter()

    def carry_on(self, last_row: Row) -> None:
        """Go on from an earlier start's totals."""
        elapsed = last_row.get("perf/elapsed_s") or 0.0
        spent = {name: elapsed * (last_row.get(f"perf/{name}_share") or 0.0) for name in ACTIVITIES}
        self.seconds = {"train": elapsed - sum(spent.values())} | spent

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._within_step[activity] += time.perf_counter() - start

    def end_step(self, tokens: int, flops: float) -> None:
        now, spent = time.perf_counter(), self._within_step
        whole = now - self._last_step_end
        stepping = whole - spent["eval"] - spent["save"]
        self.steps += 1
        if self.steps == 1:
            spent |= {"data": 0.0, "startup": stepping}
        else:
            spent["train"] = stepping - spent["data"]
            self._recent.append((spent["data"], spent["train"]))
            self._steady_seconds += whole
        earlier = self._window if self.steps > 2 else [0.0, 0.0, 0.0]
        self._window = [total + part for total, part in zip(earlier, (stepping, tokens, flops), strict=True)]
        self.seconds = {name: total + spent.get(name, 0.0) for name, total in self.seconds.items()}
        self._last_step_end, self._within_step = now, dict.fromkeys(ACTIVITIES, 0.0)

    def usual_wait(self) -> tuple[float, float]:
        """Seconds of waiting for data and of work in a recent step. Medians, so that one hiccup is no habit."""
        if len(self._recent) < RECENT_STEPS // 2:
            return 0.0, 0.0
        return median(wait for wait, _ in self._recent), median(work for _, work in self._recent)

    def row(self, steps_left: int) -> Row:
        """Speed since the last row, and shares of the whole run's time."""
        (seconds, tokens, flops), self._window = self._window, [0.0, 0.0, 0.0]
        elapsed = sum(self.seconds.values())
        row = {"perf/tokens_per_s": tokens / seconds, "perf/mfu": flops / seconds / self.peak_rate}
        row |= {f"perf/{name}_share": self.seconds[name] / elapsed for name in ACTIVITIES}
        if self.steps > 1:
            row["perf/eta_s"] = steps_left * self._steady_seconds / (self.steps - 1)
        return row | {"perf/elapsed_s": elapsed}
