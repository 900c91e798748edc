"""BERT-base's pause for a background save against a blocking one, and a late resume against an early one."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import CASES, toy
from benchmarks.kills import CORPUS
from benchmarks.results import report
from blocktrain import pretrain
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.launch.processes import Processes
from pipeline.runs.folder import RunFolder
from pipeline.system.signals import Stop
from pipeline.tasks import make_task
from pipeline.training.assemble import Parts, assemble
from pipeline.training.resuming import new_run
from pipeline.training.startup import start_up
from pipeline.training.stepper import Stepper

EARLY, LATE = 1, 10**7


class FirstStepDone(BaseException):
    def on_step(self, _: object) -> None:
        raise self


def run_at(step: int, settings: dict[str, Any]) -> Parts:
    """A run with real optimizer state that is saved as being at `step`."""
    folder = RunFolder(settings["out"])
    startup = start_up(load_config(PretrainConfig, settings), make_task, Processes.join(timeout_minutes=1))
    run = assemble(startup, new_run(startup), folder)
    folder.lease.acquire()
    folder.begin(run.run, 0, [], [])
    stepper = Stepper(run, Stop(None))
    stepper.run_loop(stepper.bare_steps(range(step, step + 1)))
    run.saver.save(run.state())
    run.saver.wait()
    return run


def pause(run: Parts, background: bool) -> float:
    run.saver.config = replace(run.saver.config, background=background)
    start = time.perf_counter()
    run.saver.save(run.state())
    seconds = time.perf_counter() - start
    run.saver.wait()
    return seconds


def resume(settings: dict[str, Any]) -> float:
    start = time.perf_counter()
    try:
        pretrain(settings | {"hooks": [FirstStepDone()]})
    except FirstStepDone:
        return time.perf_counter() - start
    raise AssertionError("no step was taken")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args(arguments)
    case = toy(CASES["bert-base"]) if options.toy else CASES["bert-base"]
    with tempfile.TemporaryDirectory() as scratch:
        shared = {"model.type": "bert", "model.config": case.config, "data.path": CORPUS, "data.block_size": 32}
        shared |= {"train": {"steps": 2 * LATE, "batch_size": 2, "compile": False, "processes": 1}}
        settings = {step: shared | {"out": Path(scratch) / str(step)} for step in (EARLY, LATE)}
        for step in settings:
            run = run_at(step, settings[step])
            if step == LATE:
                pauses = [(pause(run, True), pause(run, False)) for _ in range(options.repeats)]
            run.saver.folder.lease.release()
        starts = [(resume(settings[LATE]), resume(settings[EARLY])) for _ in range(options.repeats)]
    measures = {
        "Pause for a save: background, blocking": pauses,
        f"From the call to the end of the first step, resuming at step {LATE:,} and at step {EARLY}": starts,
    }
    for title, pairs in measures.items():
        first, second = map(median, zip(*pairs, strict=True))
        row = {"Measure": title, "Seconds": f"{first:.2f}, {second:.2f}", "Ratio": f"{first / second:.2f}"}
        report("checkpoints", [row])


if __name__ == "__main__":
    main()
