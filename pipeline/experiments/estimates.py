"""What a run would cost on a described machine, worked out without its weights and without a step."""

import re
import shutil
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any, TypedDict

import torch
from transformers import PreTrainedModel

from pipeline.batch import NO_TARGET
from pipeline.config import PretrainConfig
from pipeline.config.settled import Execution, Speedups
from pipeline.launch.job_script import gpus_in, processes_per_node
from pipeline.model.cost import FlopCount
from pipeline.monitor.pace import GPUS, Gpu, listed_rate
from pipeline.runs.saved_run import Choices, Json, SavedRun
from pipeline.system.hardware import has_native_bf16
from pipeline.system.parameters import parameter_count
from pipeline.training.announcement import phase_summaries
from pipeline.training.phases import schedule_phases, source_of
from pipeline.training.settling.memory import Machine, Memory, trained_count, weightless_model
from pipeline.training.settling.settle import settle_micro_batch, settle_precision
from pipeline.training.startup import Startup
from pipeline.training.task import Phase, Task

FORWARD_SHARE = 1 / 3  # of a training step's work
COUNTED_ROWS = 8
GH200_HOST_GIGABYTES = (120, 240, 480)  # its name gives these, and not the GPU's
CPU_PROCESS_BYTES = 0.5e9  # Python, the libraries and a tokenizer; fitted to the cases of benchmarks/memory.py
GPU_PROCESS_BYTES = 4e9  # on the host, with CUDA's libraries, NCCL and the compiler; never measured


class Plan(TypedDict, total=False):
    """What a run costs, as `plan --json` prints it."""

    parameters: int
    trained_parameters: int
    steps: int
    batch_size: int
    micro_batch_size: int
    phases: list[Json]
    tokens: int
    passes: dict[str, float]
    checkpoint_bytes: int
    disk_bytes: int
    free_disk_bytes: int
    estimated: bool
    processes: int
    peak_memory_bytes: int
    device_memory_bytes: int | None
    mfu: float
    hours: float | None
    tokens_per_s: float  # only if measured; the rest only if estimated
    nodes: int
    device: str
    strategy: str
    precision: str
    host_memory_bytes: int
    steps_left: int
    flops: float
    peak_flops_per_s: float | None


def named_machine(config: PretrainConfig, nodes: int, gpus: str | None) -> Machine:
    """Describe nodes whose GPUs are named as for SLURM: 8, a100:8, nvidia_a100-sxm4-80gb:8."""
    kind, count = gpus_in(gpus)
    per_node = processes_per_node(config, count)
    if not count:
        cpu = torch.device("cpu")
        return Machine(cpu, nodes * per_node, per_node, "CPU", has_native_bf16(cpu))

    words = re.split(r"[-_.]", re.sub(r"rtx[-_]", "rtx", (kind or "").lower()))
    sizes = [int(word.rstrip("gb")) for word in words if re.fullmatch(r"\d+gb?", word)]
    if "gh200" in words:
        sizes = [size for size in sizes if size not in GH200_HOST_GIGABYTES]
    gpu = next((GPUS[word] for word in words if word in GPUS), Gpu(kind or "GPU", 0, {}))
    name = gpu.name
    rate = None
    if gpu.teraflops:
        name += "".join(f" {word.upper()}" for word in words if word in ("pcie", "nvl"))
        if len(sizes) < 2:  # a100_3g.20gb is a part of one
            rate = listed_rate(name, "bf16")
    room = 10**9 * (sizes[-1] if sizes else gpu.gigabytes)
    return Machine(torch.device("cuda"), nodes * per_node, per_node, name, gpu.has_bf16, room or None, rate)


def estimate(startup: Startup, run: SavedRun, machine: Machine, utilisation: float, done: int = 0) -> Plan:
    """Settle the run for the machine. The hours are of the steps after `done`, and memory of the largest phase."""
    task = startup.task
    config = startup.config
    model = weightless_model(task.model)
    precision = settle_precision(task, run.choices, machine)
    # Only real weights can fail the self-checks, so the fast paths are taken to pass them.
    fast_head = config.train.fast_head is not False and not task.widest.scoring.own_loss
    speedups = Speedups(fast_head, config.train.gradient_checkpointing is True)

    phases = []
    peak_bytes = 0
    host_bytes = 0
    for phase in schedule_phases(task, run):
        if phase.steps:
            execution = Execution(phase.batch_size, 1, precision, speedups, startup.strategy, phase=phase.index)
            memory = Memory(model, task, execution, config.optim, machine)
            rows = settle_micro_batch(memory, Choices())
            phases.append(replace(phase, micro_batch_size=rows))
            peak_bytes = max(peak_bytes, memory.peak_bytes(rows))
            host_bytes = max(host_bytes, _host_bytes(memory, rows))

    count_flops = FlopCount.of(model, task.model.family)
    step_flops = [count_flops(phase.batch_size, *step_counts(phase)) for phase in phases]
    left = [len(range(max(done + 1, phase.steps.start), phase.steps.stop)) for phase in phases]
    flops = sum(each * steps for each, steps in zip(step_flops, left, strict=True))
    flops += step_flops[0] * evaluation_in_steps(task, phases, sum(left))
    rate = machine.peak_rate if precision != "fp32" else None
    return {
        **run_size(task, model, phases, 4 * parameter_count(model) + memory.moment_bytes()),
        "estimated": True,
        "nodes": machine.count // machine.local_count,
        "processes": machine.count,
        "device": machine.name,
        "strategy": startup.strategy.name,
        "precision": precision,
        "peak_memory_bytes": peak_bytes,
        "device_memory_bytes": machine.room,
        "host_memory_bytes": host_bytes,
        "steps_left": sum(left),
        "flops": flops,
        "peak_flops_per_s": rate,
        "mfu": utilisation,
        "hours": flops / (machine.count * rate * utilisation) / 3600 if rate else None,
    }


def run_size(task: Task, model: PreTrainedModel, phases: list[Phase], checkpoint_bytes: int) -> Plan:
    """Work out what a measured and an estimated plan have in common."""
    config = task.config
    out = Path(config.out or ".")
    nearest_folder = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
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
        "free_disk_bytes": shutil.disk_usage(nearest_folder).free,
    }


def step_counts(phase: Phase) -> tuple[int, int]:
    """Estimate the tokens and targets of one step from its first rows."""
    rows = phase.source.rows(phase.steps.start)
    arrays = rows.arrays(range(min(COUNTED_ROWS, len(rows))))
    scale = phase.batch_size / len(arrays["labels"])
    tokens = arrays["attention_mask"].sum() if "attention_mask" in arrays else arrays["input_ids"].size
    return round(scale * tokens), round(scale * (arrays["labels"] != NO_TARGET).sum())


def evaluation_in_steps(task: Task, phases: list[Phase], steps: int) -> float:
    """Return how many steps of the first phase cost as much as the evaluations among so many steps."""
    first = phases[0]
    every = first.config.eval.every
    interval = first.source.steps_for(tokens=None, epochs=1) if every == "epoch" else every
    rows = (1 + ceil(steps / max(1, interval))) * sum(len(each.rows) for each in task.validation)
    return rows / first.batch_size * FORWARD_SHARE


def _host_bytes(memory: Memory, rows: int) -> int:
    """Estimate the peak over the whole run on the first node, which loads and exports the model."""
    strategy = memory.execution.strategy
    per_node = memory.processes.local_count
    weights = 4 * parameter_count(memory.model)
    own_share = 1.0 if strategy.name == "ddp" else per_node / memory.sharers
    saving = own_share * (weights + memory.moment_bytes())
    if memory.processes.device.type == "cpu":
        # A save or an export reuses the pages that the step has freed, but for the file that the export maps.
        state = saving * (per_node if strategy.name == "ddp" else 1)
        between_steps = state + max(saving * memory.task.config.checkpoint.background, weights)
        return int(per_node * CPU_PROCESS_BYTES + max(per_node * memory.peak_bytes(rows), between_steps) + weights)
    exporting = 2 * weights  # the checkpoint's, and the model made of them
    loading = weights * (1 + (1 if strategy.shards_weights else per_node))  # the file, and each model
    offloaded = strategy.zero.offloads_optimizer * (8 * trained_count(memory.model) + memory.moment_bytes())
    offloaded += strategy.zero.offloads_parameters * weights
    return int(per_node * GPU_PROCESS_BYTES + own_share * offloaded + max(loading, saving, exporting))
