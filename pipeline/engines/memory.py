"""Rough sizes of what each engine keeps on a device, activations apart."""

from pipeline.config import OptimConfig, TrainConfig
from pipeline.engines.deepspeed_settings import zero_settings
from pipeline.engines.processes import Processes
from pipeline.hardware import free_memory

MOMENT_BYTES = {"adamw_8bit": 3, "muon": 5, "adafactor": 0}  # embeddings included; AdamW has 8


def state_bytes(parameters: int, train: TrainConfig, optim: OptimConfig, count: int, local_count: int) -> int:
    """Weights, gradients and optimizer state in one of `count` processes, `local_count` of them on each node."""
    moments, half = MOMENT_BYTES.get(optim.name, 8), 0 if train.precision == "fp32" else 2
    if train.strategy == "fsdp":
        whole, split = 0, 8 + moments
        count = local_count if train.fsdp.sharding == "hybrid" else count
    elif train.strategy == "deepspeed":
        zero = zero_settings(train.deepspeed)
        whole, split = {1: (8 + half, 0), 2: (half or 4, 4), 3: (0, 4 + half)}[zero["stage"]]
        split += 0 if zero["offload_optimizer"]["device"] == "cpu" else 4 + moments
    else:
        whole, split = 8 + moments + half + (4 if count > 1 else 0), 0  # DDP's buckets
    return int(parameters * (whole + split / count))


def crowding_warning(parameters: int, train: TrainConfig, optim: OptimConfig, processes: Processes) -> str | None:
    needed = state_bytes(parameters, train, optim, processes.count, processes.local_count)
    free = free_memory(processes.device) / (processes.local_count if processes.device.type == "cpu" else 1)
    if needed < 0.9 * free:
        return None
    mend = (
        "Set train.strategy=fsdp to split them among the processes."
        if processes.count > 1
        else "Use several GPUs with train.strategy=fsdp, or optim.name=adamw_8bit, or train.strategy=deepspeed with "
        "train.deepspeed.offload=true."
    )
    return (
        f"Warning: the model is unlikely to fit. Weights, gradients and optimizer state need {needed / 1e9:,.1f} GB "
        f"in each process, of {free / 1e9:,.1f} GB free. {mend}"
    )
