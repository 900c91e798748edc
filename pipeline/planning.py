"""Take a few real steps of a run, write nothing, and work out what the whole will cost."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

from pipeline import loop
from pipeline.assembly import assemble
from pipeline.checkpoints.folder import RunFolder
from pipeline.config import RunConfig
from pipeline.data.batches import prefetched
from pipeline.engines.processes import Processes
from pipeline.hardware import total_memory
from pipeline.lifecycle import explaining_memory, request_for
from pipeline.model.cost import parameter_count
from pipeline.monitor.peaks import peak_memory
from pipeline.monitor.trackers import check_installed
from pipeline.notices import quieten_libraries
from pipeline.stopping import Stop
from pipeline.task import Task

WARM_STEPS, FEWEST_TIMED, MOST_TIMED, ENOUGH_S = 2, 3, 200, 8.0
FORWARD_SHARE = 1 / 3  # of a training step's work


def plan(config: RunConfig, make_task: Callable[[Any, Any], Task]) -> dict[str, Any]:
    """Of the run from its first step, whatever `out` may already hold."""
    quieten_libraries()
    check_installed(config.log)
    processes = Processes(config.train)
    task = processes.together(lambda: make_task(config, None))
    record, out = request_for(config, task).new(), Path(config.out or ".")
    run = assemble(config, task, record, processes, RunFolder(out), Stop(None))
    with explaining_memory(run.config):
        first_step_s, step_s, tokens, flops = _timed_steps(run)

    train, steps = run.config.train, record.steps
    every = config.eval.every if config.eval.every != "epoch" else run.source.steps_for(tokens=None, epochs=1)
    evaluated_rows = (1 + ceil(steps / int(every))) * sum(map(len, task.validation.values()))
    evaluating_s = evaluated_rows / train.batch_size * step_s * FORWARD_SHARE
    parameters = parameter_count(run.engine.model)
    (checkpoint_bytes,) = processes.sum([sum(piece.data.nbytes for piece in run.engine.pieces().values())])
    checkpoints = config.checkpoint.keep + len(config.checkpoint.pin) + 2  # the best, and one being written
    passes_by = getattr(run.source, "passes_by", None)
    return {
        "parameters": parameters,
        "steps": steps,
        "batch_size": train.batch_size,
        "micro_batch_size": train.micro_batch_size,
        "processes": processes.count,
        "tokens": round(tokens * steps),
        "passes": passes_by(steps) if passes_by else {"train": run.source.epochs_by(steps)},
        "peak_memory_bytes": max(processes.gather(peak_memory(processes.device))),
        "device_memory_bytes": total_memory(processes.device),
        "checkpoint_bytes": int(checkpoint_bytes),
        "disk_bytes": int(checkpoints * checkpoint_bytes) + 4 * parameters,
        "free_disk_bytes": shutil.disk_usage(next(filter(Path.exists, (out, *out.resolve().parents)))).free,
        "tokens_per_s": tokens / step_s,
        "mfu": flops / step_s / run.monitor.pace.peak_rate,
        "hours": (first_step_s + (steps - 1) * step_s + evaluating_s) / 3600,
    }


def _timed_steps(run: loop.Run) -> tuple[float, float, float, float]:
    """The first step's seconds, then a usual step's seconds, tokens and FLOPs."""
    steps = range(1, min(run.schedule.steps, WARM_STEPS + MOST_TIMED) + 1)
    measured: list[tuple[float, float, float]] = []
    with closing(prefetched(run.source, run.layout, run.config.seed, steps)) as batches:
        for run.step in steps:
            start = time.perf_counter()
            with run.monitor.timing("data"):
                micro_batches = next(batches)
            outcome = loop.take_step(run, micro_batches)
            run.monitor.after_step(outcome, {}, is_last=False)
            flops = run.monitor.flops(run.config.train.batch_size, outcome.tokens, outcome.targets)
            measured.append((time.perf_counter() - start, outcome.tokens, flops))
            timed = measured[WARM_STEPS:] or measured[-1:]
            if loop.anyone(run, len(timed) >= FEWEST_TIMED and sum(each[0] for each in timed) > ENOUGH_S)[0]:
                break
    seconds, tokens, flops = map(fmean, zip(*timed, strict=True))
    return measured[0][0], seconds, tokens, flops
