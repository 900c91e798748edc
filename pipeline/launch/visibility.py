"""On a cluster the same path can be another disk on each node. Find out before training."""

import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep import durable
from data_prep.errors import UserError

if TYPE_CHECKING:
    from pipeline.engines.processes import Processes

NFS_CACHE_S = 65.0  # how long a client may go on believing that a new folder does not exist


def check_same_data(processes: "Processes", identity: dict[str, Any]) -> None:
    first = processes.gather(identity)[0]

    def compare() -> None:
        if differing := [key for key in first if identity.get(key) != first[key]]:
            raise UserError(f"the data here are not those of rank 0 ({differing[0]}). Give all nodes the same copy.")

    processes.together(compare)


def check_shared_folder(processes: "Processes", out: Path) -> None:
    """Every process must be able to write into a folder that rank 0 has just made."""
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
