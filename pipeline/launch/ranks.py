"""Where this process stands among the run's. Every launcher is brought to torchrun's environment variables."""

import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

STARTED_BY = "BLOCKTRAIN_STARTED_BY"  # srun or pretrain; unset under other launchers
CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "TORCH_EXTENSIONS_DIR": "extensions"}


@dataclass(frozen=True)
class Place:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

    def variables(self) -> dict[str, str]:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return {name: str(number) for name, number in zip(names, vars(self).values(), strict=True)}

    def __str__(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()}"


def was_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def own_place() -> Place:
    if not was_launched():
        return Place()
    return Place(*(int(os.environ.get(name, default)) for name, default in Place().variables().items()))


def share_machine() -> None:
    """Set threads and caches for one process of several, unless the user has. Call it before torch is imported."""
    place = own_place()
    if place.count > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // place.local_count)))
    if place.count > place.local_count:
        # Compilers rely on file locks, which a network home folder breaks. The host's name covers a shared TMPDIR.
        local = Path(os.environ.get("SLURM_TMPDIR") or tempfile.gettempdir())
        for variable, name in CACHES.items():
            os.environ.setdefault(variable, str(local / f"blocktrain-{os.getuid()}-{socket.gethostname()}" / name))


def _cores() -> int:
    """Count the physical cores that this machine's processes have between them."""
    logical = psutil.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    granted = int(os.environ.get("SLURM_CPUS_ON_NODE", allowed))  # srun may have bound this task to its share already
    return granted * (psutil.cpu_count(logical=False) or logical) // logical
