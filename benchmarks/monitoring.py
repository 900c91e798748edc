"""What the default metrics plus W&B offline cost, and how near `pretrain plan` comes to the real run's speed.

Bare runs, watched runs and plans take turns, and medians are compared. A hook of this script does the timing.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from benchmarks.cases import CASES, toy
from benchmarks.results import report
from benchmarks.speed import make_corpus
from blocktrain import pretrain
from pipeline.config import LogConfig, PretrainConfig
from pipeline.config.loader import load_config
from pipeline.experiments.dry_runs import plan
from pipeline.monitor.monitor import Monitor

WARM_UP_STEPS = 3


class Stopwatch:
    """Times whole periods of log.every, which hold no evaluation or save."""

    def __init__(self, steps: int) -> None:
        self.steps, self.monitor_s, self.readings = steps, 0.0, []

    def on_step(self, view) -> None:
        if view.step in (WARM_UP_STEPS, WARM_UP_STEPS + self.steps):
            helpers = [child for child in psutil.Process().children(recursive=True) if "wandb" in child.name()]
            watching_s = self.monitor_s + sum(sum(child.cpu_times()[:2]) for child in helpers)
            self.readings.append((time.perf_counter(), watching_s))


def timed_run(settings: dict, steps: int, watched: bool) -> tuple[float, float]:
    """Steps a second, and the share of the time that the monitor and W&B's process took."""
    stopwatch, after_step = Stopwatch(steps), Monitor.after_step

    def timed_after_step(*arguments, **options) -> None:
        start = time.perf_counter()
        if watched:
            after_step(*arguments, **options)
        stopwatch.monitor_s += time.perf_counter() - start

    with tempfile.TemporaryDirectory() as out, patch.object(Monitor, "after_step", timed_after_step):
        pretrain(settings | {"out": out, "hooks": [stopwatch], "log.trackers": ["wandb"] * watched})
    if watched:
        import wandb

        wandb.teardown()  # or its process would live on beside the next bare run
    seconds, watching_s = (end - start for start, end in zip(*stopwatch.readings, strict=True))
    return steps / seconds, watching_s / seconds


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="bert-small", choices=CASES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--periods", type=int, default=2, help="timed steps of a run, in units of log.every")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--toy", action="store_true", help="tiny: only shows that the script runs")
    options = parser.parse_args(arguments)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    case, steps = toy(CASES[options.case]) if options.toy else CASES[options.case], options.periods * LogConfig.every
    tokens = options.batch_size * case.block_size
    speeds: dict[str, list[float]] = {"bare": [], "watched": [], "plan": []}
    shares = []
    logging.getLogger("blocktrain").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model": {"type": case.model_type, "config": case.config},
            "data": {"path": make_corpus(Path(scratch), case.family, offline=True).path, "block_size": case.block_size},
            "train": {"steps": WARM_UP_STEPS + steps, "batch_size": options.batch_size, "compile": options.compile},
            "train.processes": 1,
            "log.offline": True,
        }
        for repeat in range(options.repeats):
            for side in ("watched", "bare") if repeat % 2 else ("bare", "watched"):
                steps_per_s, share = timed_run(settings, steps, watched=side == "watched")
                speeds[side].append(tokens * steps_per_s)
                shares += [share] * (side == "watched")
            speeds["plan"].append(plan(load_config(PretrainConfig, settings))["tokens_per_s"])

    row = {"Work": f"`{options.case}`", "Time in metrics and W&B": f"{median(shares):.2%}"}
    row |= {f"Tokens/s, {side}": f"{median(speeds[side]):,.0f}" for side in ("watched", "bare")}
    error = median(speeds["plan"]) / median(speeds["watched"]) - 1
    report("monitoring", [row | {"Error of `pretrain plan`'s speed": f"{error:+.1%}"}])


if __name__ == "__main__":
    main()
