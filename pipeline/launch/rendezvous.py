"""This process's rendezvous store and process groups. One rendezvous serves every run that it takes part in."""

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import psutil

from data_prep.common.errors import UserError
from pipeline.launch.ranks import own_place

LISTENER = "BLOCKTRAIN_LISTENER"  # a socket that the launcher has opened for rank 0
LOOPBACK = ("127.0.0.1", "localhost")
IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_store: Any = None
_groups: list[Any] = []


def is_connected() -> bool:
    return _store is not None


def hosts_store() -> bool:
    return own_place().rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def shared_store(timeout: timedelta) -> Any:
    global _store
    if _store is None:
        _store = connect(timeout, as_host=hosts_store())
    return _store


def connect(timeout: timedelta, as_host: bool = False) -> Any:
    """A connection of its own, which another thread's wait does not block."""
    import torch.distributed as dist

    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not. Set all four, or none.")
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    listener = _listener(address, port) if as_host else None
    store = dist.TCPStore(address, port, None, as_host, timeout, wait_for_workers=False, master_listen_fd=listener)
    return dist.PrefixStore(f"blocktrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def join(backend: str, timeout: timedelta) -> None:
    """Make torch's default group, or give the one that exists this timeout."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.distributed_c10d._set_pg_timeout(timeout)
        return
    place = own_place()
    store = shared_store(timeout)
    if (agreed := int(store.compare_set("count", "", str(place.count)))) != place.count:
        raise UserError(f"Some nodes count {agreed} processes, others {place.count}. Start as many on each node.")
    if store.compare_set("backend", "", backend).decode() != backend:  # each kind would wait for the other
        sees = "does" if backend == "nccl" else "does not"
        raise UserError(f"Only some processes see a GPU: {place} {sees}. Check the driver and CUDA_VISIBLE_DEVICES.")
    if os.environ["MASTER_ADDR"] in LOOPBACK and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    elif interface := interface_for_gloo():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    group_store = dist.PrefixStore("groups", store)
    dist.init_process_group(backend, timeout=timeout, world_size=place.count, rank=place.rank, store=group_store)
    atexit.register(_destroy_groups_unless_failed)


def interface_for_gloo() -> str | None:
    """The one that NCCL was told to use. Left alone, gloo goes by the host's name, which other nodes may not reach."""
    if not (wish := os.environ.get("NCCL_SOCKET_IFNAME")):
        return None
    # NCCL's notation: prefixes, with ^ for all but these and = for whole names.
    excludes = wish.startswith("^")
    is_exact = wish.removeprefix("^").startswith("=")
    names = tuple(name.partition(":")[0] for name in wish.lstrip("^=").split(","))
    status = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        is_usable = name in status and status[name].isup and any(each.family in IP_FAMILIES for each in addresses)
        is_named = name in names if is_exact else name.startswith(names)
        if is_usable and is_named != excludes and not (excludes and name == "lo"):
            return name
    return None


def new_host_group(timeout: timedelta) -> Any:
    import torch.distributed as dist

    _groups.append(dist.new_group(backend="gloo", timeout=timeout))
    return _groups[-1]


def release_host_groups() -> None:
    """After a run. Each group holds threads and a socket for every peer."""
    if _groups:
        import torch.distributed as dist

        while _groups:
            dist.destroy_process_group(_groups.pop())


def destroy_groups() -> None:
    import torch.distributed as dist

    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _destroy_groups_unless_failed() -> None:
    if not hasattr(sys, "last_value"):  # after an uncaught error, NCCL would wait for peers that never come
        destroy_groups()


def _listener(address: str, port: int) -> int | None:
    """Left to itself torch listens on every interface, even for a run on one machine."""
    if LISTENER in os.environ:
        return int(os.environ.pop(LISTENER))
    try:
        return socket.create_server(("127.0.0.1", port)).detach() if address in LOOPBACK else None
    except OSError as error:
        raise ConnectionError(f"Cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from None


def join_alone(backend: str) -> None:
    """A lone process shards among itself, so that one config serves a laptop and a cluster."""
    import torch.distributed as dist
    from accelerate.utils import patch_environment

    if dist.is_initialized():
        return
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    with patch_environment(gloo_socket_ifname=loopback):  # it has nobody to listen to
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(destroy_groups)
