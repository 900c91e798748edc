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
host_groups: list[Any] = []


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
    """Open a new connection to the store, which another thread's wait does not block."""
    import torch.distributed as dist

    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise UserError(f"RANK and WORLD_SIZE are set, but {name} is not. Set all four, or none.")
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    listener = None  # with none, torch listens on every interface, even for a run on one machine
    if as_host and LISTENER in os.environ:
        listener = int(os.environ.pop(LISTENER))
    elif as_host and address in LOOPBACK:
        try:
            listener = socket.create_server(("127.0.0.1", port)).detach()
        except OSError as error:
            raise ConnectionError(f"Cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from None
    store = dist.TCPStore(address, port, None, as_host, timeout, wait_for_workers=False, master_listen_fd=listener)
    return dist.PrefixStore(f"blocktrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def join(backend: str, timeout: timedelta) -> None:
    """Make torch's default group, or give the one that exists this timeout."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.group.WORLD.set_timeout(timeout)  # type: ignore[union-attr]
        return
    place = own_place()
    store = shared_store(timeout)
    agreed = int(store.compare_set("count", "", str(place.count)))
    if agreed != place.count:
        raise UserError(f"Some nodes count {agreed} processes, others {place.count}. Start as many on each node.")
    if store.compare_set("backend", "", backend).decode() != backend:  # each kind would wait for the other
        sees = "does" if backend == "nccl" else "does not"
        raise UserError(f"Only some processes see a GPU: {place} {sees}. Check the driver and CUDA_VISIBLE_DEVICES.")
    if os.environ["MASTER_ADDR"] in LOOPBACK and sys.platform == "linux":
        interface: str | None = "lo"
    else:
        interface = interface_for_gloo()
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    group_store = dist.PrefixStore("groups", store)
    dist.init_process_group(backend, timeout=timeout, world_size=place.count, rank=place.rank, store=group_store)
    atexit.register(_destroy_groups_unless_failed)


def interface_for_gloo() -> str | None:
    """Find the interface that NCCL was told. Else gloo goes by the host's name, which other nodes may not reach."""
    pattern = os.environ.get("NCCL_SOCKET_IFNAME")
    if not pattern:
        return None
    # NCCL's notation: prefixes, with ^ for all but these and = for whole names.
    excludes = pattern.startswith("^")
    is_exact = pattern.removeprefix("^").startswith("=")
    names = tuple(name.partition(":")[0] for name in pattern.lstrip("^=").split(","))
    status = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        is_usable = name in status and status[name].isup and any(each.family in IP_FAMILIES for each in addresses)
        is_named = name in names if is_exact else name.startswith(names)
        if is_usable and is_named != excludes and not (excludes and name == "lo"):
            return name
    return None


def release_host_groups() -> None:
    """Destroy the groups that a run has made. Each holds threads and a socket for every peer."""
    while host_groups:
        import torch.distributed as dist

        dist.destroy_process_group(host_groups.pop())


def destroy_groups() -> None:
    import torch.distributed as dist

    host_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _destroy_groups_unless_failed() -> None:
    if not hasattr(sys, "last_value"):  # after an uncaught error, NCCL would wait for peers that never come
        destroy_groups()
