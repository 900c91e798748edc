"""The hardware that an estimate is for: this machine, or nodes that are known only by name."""

import re
from dataclasses import dataclass

import torch

from pipeline.config import PretrainConfig
from pipeline.launch.job_script import gpus_in, processes_per_node
from pipeline.launch.processes import Processes
from pipeline.monitor.pace import listed_rate
from pipeline.system.hardware import free_memory, has_native_bf16

# By the names that clusters use: the name under which `listed_rate` knows it, and the GB of its smallest version.
GPU_TYPES = {
    "b200": ("B200", 180),
    "gh200": ("GH200", 96),
    "h200": ("H200", 141),
    "h100": ("H100", 80),
    "a100": ("A100", 40),
    "l40s": ("L40S", 48),
    "l40": ("L40", 48),
    "l4": ("L4", 24),
    "a40": ("A40", 48),
    "a10g": ("A10G", 24),
    "a10": ("A10", 24),
    "v100": ("V100-SXM", 16),
    "t4": ("T4", 16),
    "rtx4090": ("RTX 4090", 24),
    "rtx3090": ("RTX 3090", 24),
    "mi300x": ("MI300X", 192),
}
WITHOUT_BF16 = ("v100", "t4")
CPU = torch.device("cpu")
GPU = torch.device("cuda")


@dataclass(frozen=True)
class Machines:
    nodes: int
    per_node: int
    """Processes, each with one device."""
    device: torch.device
    name: str
    room: int | None
    """Bytes for each process on its device, if known."""
    has_bf16: bool
    rate: float | None = None
    """Of one device, in 16-bit FLOP/s, if known."""

    @classmethod
    def named(cls, config: PretrainConfig, nodes: int, gpus: str | None) -> "Machines":
        """`gpus` is as for SLURM: 8, a100:8, nvidia_a100-sxm4-80gb:8."""
        kind, count = gpus_in(gpus)
        per_node = processes_per_node(config, count)
        if not count:
            return cls(nodes, per_node, CPU, "CPU", None, has_native_bf16(CPU))
        words = re.split(r"[-_.]", re.sub(r"rtx[-_]", "rtx", (kind or "").lower()))
        known = next((word for word in words if word in GPU_TYPES), None)
        name, gigabytes = GPU_TYPES[known] if known else (kind or "GPU", 0)
        sizes = [int(size[1]) for word in words if (size := re.fullmatch(r"(\d+)gb?", word))]
        name += "".join(f" {word.upper()}" for word in words if known and word in ("pcie", "nvl"))
        rate = listed_rate(name, "bf16") if known and len(sizes) < 2 else None  # a100_3g.20gb is a part of one
        room = 10**9 * (sizes[-1] if sizes else gigabytes)
        return cls(nodes, per_node, GPU, name, room or None, known not in WITHOUT_BF16, rate)

    @classmethod
    def here(cls, processes: Processes) -> "Machines":
        device = processes.device
        room = free_memory(device) // (processes.local_count if device.type == "cpu" else 1)
        nodes = processes.count // processes.local_count
        return cls(nodes, processes.local_count, device, device.type, room, has_native_bf16(device))

    def processes(self) -> Processes:
        """They can be counted, but not talked to."""
        processes = Processes(device=self.device)
        processes.count = self.nodes * self.per_node
        processes.local_count = self.per_node
        return processes
