"""What a run would cost on given machines, worked out without its weights and without a step."""

import shutil
from bisect import bisect_right
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from pipeline.batch import NO_TARGET, Arrays
from pipeline.config import RunConfig
from pipeline.config.settled import Execution, Precision, Speedups
from pipeline.data.batches import evened
from pipeline.experiments.footprint import Footprint, weightless_model
from pipeline.experiments.machines import Machines
from pipeline.model.cost import FlopCount
from pipeline.runs.saved_run import SavedRun
from pipeline.system.hardware import choose_attention_kernel
from pipeline.system.parameters import parameter_count
from pipeline.training.announcement import phase_summaries
from pipeline.training.memory import TRIAL_HEADROOM, Memory, trained_count
from pipeline.training.phases import schedule_phases, source_of
from pipeline.training.startup import Startup
from pipeline.training.task import Phase, Task

FORWARD_SHARE = 1 / 3  # of a training step's work
COUNTED_ROWS = 8
AMPLE_ROOM = 2**50


def estimate(startup: Startup, run: SavedRun, machines: Machines, utilisation: float, done: int = 0) -> dict[str, Any]:
    """The hours are those of the steps after `done`. Memory is that of the phase that needs most."""
    config = startup.config
    model = weightless_model(startup.task.model)
    precision = _precision(startup, run, machines)
    phases = [phase for phase in schedule_phases(startup.task, run) if phase.steps]
    sized = [_sized(phase, startup, model, machines, precision) for phase in phases]
    phases = [replace(phase, micro_batch_size=rows) for phase, (_, rows) in zip(phases, sized, strict=True)]
    count = FlopCount.of(model, startup.task.model.family)
    step_flops = [count(phase.batch_size, *step_counts(phase)) for phase in phases]
    left = [len(range(max(done + 1, phase.steps.start), phase.steps.stop)) for phase in phases]
    flops = sum(each * steps for each, steps in zip(step_flops, left, strict=True))
    flops += step_flops[0] * evaluation_in_steps(startup.task, phases, sum(left))
    processes = machines.nodes * machines.per_node
    rate = machines.rate if precision != "fp32" else None
    return run_size(config, model, phases, sized[0][0].checkpoint_bytes()) | {
        "estimated": True,
        "nodes": machines.nodes,
        "processes": processes,
        "device": machines.name,
        "strategy": startup.strategy.name,
        "precision": precision,
        "peak_memory_bytes": max(footprint.device_bytes(rows) for footprint, rows in sized),
        "device_memory_bytes": machines.room,
        "host_memory_bytes": max(footprint.host_bytes(rows) for footprint, rows in sized),
        "steps_left": sum(left),
        "flops": flops,
        "peak_flops_per_s": rate,
        "mfu": utilisation,
        "hours": flops / (processes * rate * utilisation) / 3600 if rate else None,
    }


def run_size(config: RunConfig, model: PreTrainedModel, phases: list[Phase], checkpoint_bytes: int) -> dict[str, Any]:
    """What a measured and an estimated plan have in common."""
    out = Path(config.out or ".")
    parameters = parameter_count(model)
    steps = phases[-1].steps[-1]
    source: Any = source_of(phases)
    checkpoints = config.checkpoint.keep + len(config.checkpoint.pin) + 2  # the best, and one being written
    return {
        "parameters": parameters,
        "trained_parameters": trained_count(model),
        "steps": steps,
        "batch_size": phases[0].batch_size,
        "micro_batch_size": phases[0].micro_batch_size,
        "phases": phase_summaries(phases),
        "tokens": sum(len(phase.steps) * step_counts(phase)[0] for phase in phases),
        "passes": source.passes_by(steps),
        "checkpoint_bytes": checkpoint_bytes,
        "disk_bytes": checkpoints * checkpoint_bytes + 4 * parameters,
        "free_disk_bytes": shutil.disk_usage(next(filter(Path.exists, (out, *out.resolve().parents)))).free,
    }


def step_counts(phase: Phase) -> tuple[int, int]:
    """The tokens and targets of one step, from its first rows."""
    rows = _first_rows(phase, COUNTED_ROWS)
    scale = phase.batch_size / len(rows["labels"])
    tokens = rows["attention_mask"].sum() if "attention_mask" in rows else rows["input_ids"].size
    return round(scale * tokens), round(scale * (rows["labels"] != NO_TARGET).sum())


def evaluation_in_steps(task: Task, phases: list[Phase], steps: int) -> float:
    """The evaluations among so many steps cost as much as this many steps of the first phase."""
    first = phases[0]
    every = first.config.eval.every
    interval = first.source.steps_for(tokens=None, epochs=1) if every == "epoch" else every
    rows = (1 + ceil(steps / max(1, interval))) * sum(len(each.rows) for each in task.validation)
    return rows / first.batch_size * FORWARD_SHARE


def _first_rows(phase: Phase, most: int) -> Arrays:
    rows = phase.source.rows(phase.steps.start)
    return rows.arrays(range(min(most, len(rows))))


def _precision(startup: Startup, run: SavedRun, machines: Machines) -> Precision:
    asked = startup.config.train.precision
    wish = run.choices.precision if asked == "auto" else asked
    on_cpu = machines.device.type == "cpu"
    if wish == "bf16" and not (on_cpu or machines.has_bf16):
        raise UserError(f"{machines.name} has no bf16. Choose other GPUs, or set train.precision to fp16 or fp32.")
    if wish or machines.has_bf16:
        return wish or "bf16"
    return "fp32" if on_cpu or startup.task.model.family.overflows_fp16 else "fp16"


def _sized(
    phase: Phase, startup: Startup, model: PreTrainedModel, machines: Machines, precision: Precision
) -> tuple[Footprint, int]:
    """With the micro-batch size that the run would have: as `Memory.rows_that_fit` finds it, or else 1."""
    config = phase.config
    train = config.train
    task = startup.task
    processes = machines.processes()
    choose_attention_kernel(machines.device, precision, phase.shape.longest)
    speedups = Speedups(
        train.fast_head is not False and not phase.scoring.own_loss, train.gradient_checkpointing is True
    )
    execution = Execution(train.batch_size, 1, precision, speedups, startup.strategy, phase=phase.index)
    has_metrics = bool(config.eval.metrics or config.log.metrics)
    memory = Memory(model, task, execution, config.optim, processes, has_metrics=has_metrics, room=machines.room)
    footprint = Footprint(memory, _first_rows(phase, 1), config.checkpoint.background)
    if train.micro_batch_size != "auto":
        rows = train.micro_batch_size
    elif machines.device.type == "cpu":
        rows = replace(memory, room=AMPLE_ROOM if machines.room is None else machines.room).rows_by_estimate()
    elif machines.room is None:
        rows = 1
    elif startup.strategy.name == "ddp":
        sizes = range(1, ceil(train.batch_size / processes.count) + 1)
        rows = bisect_right(sizes, (1 - TRIAL_HEADROOM) * machines.room, key=footprint.device_bytes)
    else:
        rows = memory.rows_by_estimate()
    return footprint, evened(max(1, rows), train.batch_size, processes.count)
