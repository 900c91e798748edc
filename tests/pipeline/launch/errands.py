"""Work for launched processes that needs no model, and so starts in a second. Run it as `errands.py NAME PROCESSES`."""

import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil

from blocktrain import UserError
from pipeline.cli.shared import as_command
from pipeline.launch import rendezvous
from pipeline.launch.local import on_every_process
from pipeline.launch.ranks import own_place
from pipeline.system.imports import importing
from pipeline.system.notices import report


def roll_call():
    with importing():
        import torch
        import torch.distributed as dist

    rendezvous.join("gloo", timedelta(minutes=5))
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "SLURMD_NODENAME", "TRITON_CACHE_DIR")
    listens = {link.laddr.ip for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN}
    own = {name: os.environ.get(name) for name in names} | {"threads": torch.get_num_threads(), "listens": [*listens]}
    answers = [None] * dist.get_world_size()
    dist.all_gather_object(answers, own | {"rank": dist.get_rank()})
    return answers


def place():
    return str(own_place().count)


def same_mistake():
    raise UserError("the same mistake")


def unusable_path():
    Path(__file__, "run").mkdir()


def meet():
    Path(f"worker-{os.getpid()}").touch()
    store = rendezvous.shared_store(timedelta(minutes=5))
    store.set(str(own_place().rank), "")
    store.wait(["0", "1"])


def crash():
    meet()
    if own_place().rank == 1:
        raise ValueError("a bug")
    time.sleep(3600)


def get_killed():
    meet()
    if own_place().rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


def wait():
    Path(f"waiting-{own_place().rank}").touch()
    time.sleep(3600)


if __name__ == "__main__":
    from tests.pipeline.launch import errands

    with as_command(None) as (name, count):
        report(json.dumps(on_every_process(int(count), getattr(errands, name))))
