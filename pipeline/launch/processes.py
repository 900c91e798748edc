"""The processes of a run, and how they agree. Plain numbers travel on the host, so agreeing never waits for a GPU."""

import atexit
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env, patch_environment

from data_prep.common import durable
from data_prep.common.errors import OutOfMemoryError, UserError, lacks_memory
from pipeline.launch import rendezvous
from pipeline.launch.ranks import STARTED_BY, Place, own_place, was_launched

Result = TypeVar("Result")
ALONE = Place()


class Processes:
    """The processes of a run. By default that is this one alone, on the CPU, whatever launcher it runs under."""

    def __init__(
        self, place: Place = ALONE, device: str | torch.device = "cpu", timeout: timedelta = timedelta.max
    ) -> None:
        self.rank = place.rank
        self.count = place.count
        self.local_count = place.local_count
        self.is_main = self.rank == 0
        self.device = torch.device(device)
        self.timeout = timeout
        self._group = self.new_host_group()

    @classmethod
    def join(cls, timeout_minutes: float) -> "Processes":
        """Meet the other processes that the launcher has started, and take a device."""
        timeout = timedelta(minutes=timeout_minutes)
        place = own_place()
        on_cpu = not torch.cuda.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU")
        gpus = 0 if on_cpu else torch.cuda.device_count()
        if 0 < gpus < place.local_count and os.environ.get(STARTED_BY) != "srun":  # srun may show a task only its own
            raise UserError(
                f"{place.local_count} processes need a GPU each, but this machine shows {gpus}. Start fewer processes."
            )
        if was_launched():
            os.environ.update(place.variables())
            threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
            if threads:
                torch.set_num_threads(int(threads))  # torch may have been imported before the variable was set
            rendezvous.join("gloo" if on_cpu else "nccl", timeout)
        state = PartialState(cpu=on_cpu)  # selects this process's GPU
        if (state.process_index, state.num_processes) != (place.rank, place.count):
            raise UserError(
                f"{place.count} processes were started, but Accelerate counts {state.num_processes}. "
                "Make no Accelerator or process group of your own before the run."
            )
        if on_cpu:
            return cls(place, "cpu", timeout)
        # A lone process gets "cuda" with no number, and other threads than this one would take that for the first GPU.
        return cls(place, torch.device("cuda", torch.cuda.current_device()), timeout)

    def ensure_group(self) -> None:
        """Give a lone process a process group to shard in, so that one config serves a laptop and a cluster."""
        if dist.is_initialized():
            return
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        with patch_environment(gloo_socket_ifname=loopback):  # it has nobody to listen to
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(rendezvous.destroy_groups)

    def new_host_group(self) -> dist.ProcessGroup | None:
        """Make a gloo group. Each thread that talks to other processes needs its own."""
        if self.count == 1:
            return None
        rendezvous.host_groups.append(dist.new_group(backend="gloo", timeout=self.timeout))
        return rendezvous.host_groups[-1]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(numbers)
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def gather(self, value: Result, group: dist.ProcessGroup | None = None) -> list[Result]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=group or self._group)
        return values

    def each(self, action: Callable[[], Result], group: dist.ProcessGroup | None = None) -> list[Result]:
        """Call `action` in every process, and return all results. A UserError in one is raised in all."""
        outcome: Any
        try:
            outcome = action()
        except UserError as error:
            if self.count == 1:
                raise
            kind = OutOfMemoryError if lacks_memory(error) else UserError  # the cause is not sent along
            outcome = kind(str(error) if self.is_main else f"{own_place()}: {error}")
        outcomes = self.gather(outcome, group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def together(self, action: Callable[[], Result]) -> Result:
        """Call `action` as `each` does, but return only this process's result, which is not sent."""
        own: list[Result] = []
        self.each(lambda: own.append(action()))
        return own[0]

    def on_main(self, action: Callable[[], Result], group: dist.ProcessGroup | None = None) -> Result:
        return self.each(action if self.is_main else lambda: None, group)[0]  # type: ignore[return-value]


NFS_CACHE_S = 65.0  # how long a client may go on believing that a new folder does not exist


def check_same_data(processes: Processes, identity: dict[str, Any]) -> None:
    """Refuse data that differ between the processes. The same path can be another disk on each node."""
    first = processes.gather(identity)[0]

    def compare() -> None:
        for key in first:
            if identity.get(key) != first[key]:
                raise UserError(f"the data here are not those of rank 0 ({key}). Give all nodes the same copy.")

    processes.together(compare)


def check_shared_folder(processes: Processes, out: Path) -> None:
    """Check that every process can write into a folder that rank 0 has just made."""
    if processes.count == 1:
        return

    def make_probe() -> str:
        probe = durable.unfinished(out / uuid.uuid4().hex)
        with durable.writing(out):
            probe.mkdir(parents=True)
        return probe.name

    probe = out / processes.on_main(make_probe)

    def write() -> None:
        deadline = time.monotonic() + min(NFS_CACHE_S, processes.timeout.total_seconds() / 2)
        while not probe.is_dir():
            if time.monotonic() > deadline:
                raise UserError(f"{out} is not the folder that rank 0 sees. Put out on a disk that all nodes share.")
            time.sleep(0.2)
            for folder in (out.parent, out):  # reading a folder makes NFS look again
                with suppress(OSError):
                    next(folder.iterdir(), None)
        with durable.writing(out):
            (probe / str(processes.rank)).touch()

    try:
        processes.together(write)
    finally:
        if processes.is_main:
            shutil.rmtree(probe, ignore_errors=True)
