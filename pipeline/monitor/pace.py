"""Where the time goes, and how much of the device is used: the `perf/` metrics, which differ between equal runs."""

import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch

from pipeline.runs.history import ACTIVITIES, Row
from pipeline.system.hardware import DTYPES, device_name, reset_peak_memory

RECENT_STEPS = 10
PAUSE = 20  # times the usual step: the process was suspended, or compiled anew


class Pace:
    """Times the steps. The first of each start compiles and warms up: it counts as `startup`, and not as speed."""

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
        now = time.perf_counter()
        spent = self._within_step
        whole = now - self._last_step_end
        stepping = whole - spent["eval"] - spent["save"]
        self.steps += 1
        if self.steps == 1:
            spent |= {"data": 0.0, "startup": stepping}
        else:
            spent["train"] = stepping - spent["data"]
            self._recent.append((spent["data"], spent["train"]))
            _, usual = self.usual_wait()
            is_pause = usual and spent["train"] > PAUSE * usual  # which says nothing about the steps to come
            self._steady_seconds += whole - (spent["train"] - usual if is_pause else 0.0)
        earlier = self._window if self.steps > 2 else [0.0, 0.0, 0.0]
        self._window = [total + part for total, part in zip(earlier, (stepping, tokens, flops), strict=True)]
        self.seconds = {name: total + spent.get(name, 0.0) for name, total in self.seconds.items()}
        self._last_step_end = now
        self._within_step = dict.fromkeys(ACTIVITIES, 0.0)

    def usual_wait(self) -> tuple[float, float]:
        """Return the median seconds of waiting for data, and of work, in the recent steps."""
        if len(self._recent) < RECENT_STEPS // 2:
            return 0.0, 0.0
        return median(wait for wait, _ in self._recent), median(work for _, work in self._recent)

    def row(self, steps_left: int) -> Row:
        """Return the speed since the last row, and shares of the whole run's time."""
        (seconds, tokens, flops) = self._window
        self._window = [0.0, 0.0, 0.0]
        elapsed = sum(self.seconds.values())
        row = {"perf/tokens_per_s": tokens / seconds, "perf/mfu": flops / seconds / self.peak_rate}
        row |= {f"perf/{name}_share": self.seconds[name] / elapsed for name in ACTIVITIES}
        if self.steps > 1:
            row["perf/eta_s"] = steps_left * self._steady_seconds / (self.steps - 1)
        return row | {"perf/elapsed_s": elapsed}


@dataclass(frozen=True)
class Gpu:
    name: str
    gigabytes: int
    """Of its smallest version."""
    teraflops: dict[str, int]
    """Dense 16-bit, with fp32 accumulation, as the maker states it. By the first pattern that its name matches."""
    has_bf16: bool = True


# By the word that clusters use for each.
GPUS = {
    "b200": Gpu("B200", 180, {r"\bB200\b": 2250}),
    "gh200": Gpu("GH200", 96, {r"\bGH200\b": 989}),
    "h200": Gpu("H200", 141, {r"\bH200\b.*NVL": 835, r"\bH200\b": 989}),
    "h100": Gpu("H100", 80, {r"\bH100\b.*NVL": 835, r"\bH100\b.*PCIe": 756, r"\bH100\b": 989}),
    "a100": Gpu("A100", 40, {r"\bA100\b": 312}),
    "l40s": Gpu("L40S", 48, {r"\bL40S\b": 362}),
    "l40": Gpu("L40", 48, {r"\bL40\b": 181}),
    "l4": Gpu("L4", 24, {r"\bL4\b": 121}),
    "a40": Gpu("A40", 48, {r"\bA40$": 150}),
    "a10g": Gpu("A10G", 24, {r"\bA10G$": 70}),
    "a10": Gpu("A10", 24, {r"\bA10$": 125}),
    "v100s": Gpu("V100S", 32, {}, has_bf16=False),
    "v100": Gpu("V100-SXM", 16, {r"\bV100\b.*PCIe": 112, r"\bV100.SXM": 125}, has_bf16=False),
    "p100": Gpu("P100", 12, {}, has_bf16=False),
    "t4": Gpu("T4", 16, {r"\bT4\b": 65}, has_bf16=False),
    "rtx4090": Gpu("RTX 4090", 24, {r"RTX 4090$": 165}),
    "rtx3090": Gpu("RTX 3090", 24, {r"RTX 3090$": 71}),
    "mi300x": Gpu("MI300X", 192, {r"\bMI300X\b": 1307}),
}
SHARE_OF_A_CARD = r"MIG|-\d+[ABCQ]$"  # a partition, or a virtual GPU such as "NVIDIA A10-4Q"
LONG_ENOUGH_S = 0.004
MATRIX_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)


def peak_rate(device: torch.device, precision: str) -> float:
    """Return the device's FLOP/s: as listed, or else as measured."""
    rate = listed_rate(device_name(device), precision) or matmul_rate(device, precision)
    reset_peak_memory(device)  # the measurement's matrices are not the run's
    return rate


def listed_rate(name: str, precision: str) -> float | None:
    if precision == "fp32" or re.search(SHARE_OF_A_CARD, name):
        return None
    for gpu in GPUS.values():
        for pattern, teraflops in gpu.teraflops.items():
            if re.search(pattern, name, re.IGNORECASE):
                return teraflops * 1e12
    return None


@cache
def matmul_rate(device: torch.device, precision: str) -> float:
    """Measure the best FLOP/s of square matrix products, of growing size until one takes a few milliseconds."""
    best = 0.0
    for size in MATRIX_SIZES:
        matrix = torch.linspace(-1, 1, size, device=device, dtype=DTYPES[precision]).repeat(size, 1)
        product = torch.empty_like(matrix)
        seconds = float("inf")
        for _ in range(4):
            start = time.perf_counter()
            torch.mm(matrix, matrix, out=product)[0, 0].item()  # reading a value waits for the device
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONG_ENOUGH_S:
            break
    return best
