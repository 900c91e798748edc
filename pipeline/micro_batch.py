"""`micro_batch_size: auto`: how many rows fit in one process's memory."""

from bisect import bisect_left
from math import ceil
from typing import Any

import numpy as np
import torch

from data_prep.errors import UserError
from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.batches import Tensors, evened
from pipeline.data.mixture import Phase
from pipeline.engines.memory import MOMENT_BYTES, state_bytes
from pipeline.engines.processes import Processes
from pipeline.hardware import autocast, free_memory
from pipeline.model.cost import activation_bytes, parameter_count
from pipeline.model.speedups import Speedups, build_scorer
from pipeline.task import Task

# Only here is running out of memory an exception to recover from: it kills a CPU process and hangs sharded ones.
TRIAL_DEVICES = {"cuda"}
TRIAL_HEADROOM, ESTIMATE_HEADROOM = 0.1, 0.2
STATELESS = OptimConfig(name="adafactor")  # or nearly so, as a model that is only evaluated
CPU_TOKENS = 4096  # a larger micro-batch is no faster on a CPU


def rows_that_fit(
    model: Any, task: Task, train: TrainConfig, optim: OptimConfig, processes: Processes, trains: bool
) -> int:
    """The same in every process. No other setting of `train` is auto any more."""
    by_trial = trains and processes.device.type in TRIAL_DEVICES and train.strategy in ("auto", "ddp")
    find = _by_trial if by_trial else _by_estimate
    rows = min(processes.gather(find(model, task, train, optim if trains else STATELESS, processes)))
    if rows < 1 and trains:
        raise UserError(
            f"Not even one block of {task.length} tokens fits in memory beside the model's "
            f"{parameter_count(model) / 1e6:,.1f}M parameters and their training state. {remedies(train, optim)}"
            + ("" if by_trial else "\nThis is an estimate: to try all the same, set train.micro_batch_size=1.")
        )
    return max(1, rows)


def remedies(train: TrainConfig, optim: OptimConfig) -> str:
    is_sharded = train.strategy == "fsdp" or (train.strategy == "deepspeed" and train.deepspeed.stage == 3)
    open_to_try = {
        "a smaller train.micro_batch_size, which leaves the results alone": train.micro_batch_size not in ("auto", 1),
        "gradient checkpointing: --train.gradient_checkpointing=true": not train.gradient_checkpointing,
        "8-bit Adam: --optim.name=adamw_8bit": optim.name == "adamw",
        "sharding over several devices: --train.strategy=fsdp": not is_sharded,
        "more devices, shorter blocks or a smaller model": True,
    }
    listed = enumerate(filter(open_to_try.get, open_to_try), 1)
    return "Try, in this order:" + "".join(f"\n  {number}. {remedy}" for number, remedy in listed)


def _by_estimate(model: Any, task: Task, train: TrainConfig, optim: OptimConfig, processes: Processes) -> int:
    on_cpu, free = processes.device.type == "cpu", free_memory(processes.device)
    if on_cpu:  # the weights are already there
        free = free // processes.local_count + 4 * parameter_count(model)
    state = state_bytes(parameter_count(model), train, optim, processes.count, processes.local_count)
    row = activation_bytes(model, task.length, train.precision, _speedups(train))
    row += 8 * task.length**2 * task.scoring.isolate_documents  # the masks
    rows = int(((1 - ESTIMATE_HEADROOM) * free - state) // row)
    return min(rows, max(1, CPU_TOKENS // (task.mean_length or task.length))) if on_cpu else rows


def _by_trial(model: Any, task: Task, train: TrainConfig, optim: OptimConfig, processes: Processes) -> int:
    device, share = processes.device, ceil(train.batch_size / processes.count)
    sizes = sorted({evened(size, train.batch_size, processes.count) for size in range(1, share + 1)})
    scorer, row = build_scorer(model, task.scoring, _speedups(train)).train(), _widest_row(task, train)
    buckets = 4 if processes.count > 1 else 0  # DDP's copy of the gradients
    reserved = (MOMENT_BYTES.get(optim.name, 8) + buckets) * parameter_count(model)
    reserved += int(TRIAL_HEADROOM * free_memory(device))

    def passes(size: int) -> None:
        scorer.to(device)
        ballast = torch.empty(reserved, dtype=torch.uint8, device=device)
        batch = {name: tensor.to(device).repeat_interleave(size, dim=0) for name, tensor in row.items()}
        for _ in range(2):  # the second pass runs beside the first one's gradients
            with autocast(device, train.precision):
                loss = scorer(batch).loss
            loss.backward()
        del ballast

    def overflows(size: int) -> bool:
        try:
            passes(size)
        except torch.OutOfMemoryError:
            return True
        else:
            return False
        finally:
            scorer.zero_grad()
            torch.cuda.empty_cache()

    if not overflows(sizes[-1]):
        return sizes[-1]
    fitting = bisect_left(sizes, True, hi=len(sizes) - 1, key=overflows)
    return sizes[fitting - 1] if fitting else 0


def _widest_row(task: Task, train: TrainConfig) -> Tensors:
    arrays = task.source(Phase(train.batch_size, task.weights)).rows(1).arrays([0])
    for name, array in arrays.items():
        if task.varying_shapes and array.ndim == 2:
            is_target = task.target_length and name.startswith(("labels", "decoder_"))
            width = task.target_length if is_target else task.length - task.target_length
            arrays[name] = np.pad(array, ((0, 0), (0, max(0, width - array.shape[1]))), mode="edge")
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _speedups(train: TrainConfig) -> Speedups:
    """Without compile, which takes minutes a shape and needs no more memory."""
    return Speedups(bool(train.fast_head), train.gradient_checkpointing)
