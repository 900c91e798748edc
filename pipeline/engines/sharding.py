"""What FSDP and DeepSpeed both need."""

import atexit
import socket
from typing import Any

import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor

from data_prep.errors import UserError
from pipeline.engines.processes import Processes


def ensure_process_group(processes: Processes) -> None:
    """A lone process shards among itself, so that one config serves a laptop and a cluster."""
    if dist.is_initialized():
        return
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    with patch_environment(gloo_socket_ifname=loopback):  # it has nobody to listen to
        backend = "nccl" if processes.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def joint_norm(own_norm: Tensor, group: Any = None) -> Tensor:
    squares = own_norm.square()
    dist.all_reduce(squares, group=group)
    return squares.sqrt()


def refuse_skipped_layers(model: Any, strategy: str, allows_idle_experts: bool) -> None:
    """Processes that run different layers would wait for each other's shards for ever."""
    for key, value in model.config.to_dict().items():
        if "layerdrop" in key and value:
            raise UserError(
                f"train.strategy={strategy} cannot skip layers at random. "
                f"Set model.config.{key}=0, or use train.strategy=ddp."
            )
    separate = any(name.endswith(".experts") and hasattr(module, "__len__") for name, module in model.named_modules())
    if separate and not allows_idle_experts:
        raise UserError(
            f"train.strategy={strategy} cannot train {model.config.model_type} here, since each process may leave "
            "other experts idle. Use train.strategy=ddp."
        )
