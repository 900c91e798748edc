"""Start a run's processes on this machine, unless a launcher has."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import Any, TypeVar

import cloudpickle

from data_prep.common.errors import UserError
from pipeline.launch import rendezvous
from pipeline.launch.failures import UNWIND_S, WorkerError, WorkerUserError
from pipeline.launch.ranks import STARTED_BY, Place, own_place, share_machine, was_launched
from pipeline.launch.slurm import adopt_srun_task
from pipeline.system.signals import Stop, signals_blocked

Result = TypeVar("Result")
POLL_S = 0.05
EXIT_S = 600  # for workers that have done their work; those of another node may still be at theirs


def on_every_process(asked: int | None, work: Callable[[], Result], stop: Stop | None = None) -> Result:
    """Call `work` here, or in new workers, and return the first one's result. Their copy of `stop` follows ours.

    `asked` is the number of processes on this machine. None is one for each GPU, or what a launcher has started.
    """
    adopt_srun_task()
    count = workers_to_start(asked)
    if count > 1:
        return _in_workers(count, work, stop)
    share_machine()
    result = work()
    rendezvous.release_host_groups()
    return result


def workers_to_start(asked: int | None) -> int:
    started = own_place().local_count
    if not was_launched() and int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise UserError("mpirun is not supported. Use --train.processes, torchrun, accelerate launch or srun.")
    has_node_to_itself = os.environ.get(STARTED_BY) == "srun" and started == 1
    if was_launched() and not has_node_to_itself:
        if asked not in (None, started):
            raise UserError(
                f"train.processes is {asked}, but the launcher has started {started} on this machine. "
                "Make them equal, or set train.processes=auto."
            )
        return 1
    if asked:
        return asked
    import torch

    return max(1, torch.cuda.device_count())


def not_serializable(error: Exception) -> UserError:
    return UserError(
        f"A Python object in the config cannot be sent to the worker processes: {error}. "
        "Name it as file.py:name, start the script with torchrun, or set train.processes=1."
    )


def _in_workers(count: int, work: Callable[[], Result], stop: Stop | None) -> Result:
    try:
        payload = cloudpickle.dumps((work, stop))  # by value where it cannot be imported, as from a notebook
    except Exception as error:  # whatever an object's own __reduce__ raises
        raise not_serializable(error) from None
    node = own_place()
    places = [Place(node.rank * count + local, node.count * count, local, count) for local in range(count)]
    env = os.environ | {STARTED_BY: "pretrain", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with ExitStack() as cleanup:
        listener = None
        if node.count == 1:  # opened here, so that nobody takes the port before rank 0 is ready
            listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4 * count))
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        workers = []
        for place in places:
            workers.append(_Worker(place, env, listener))
            cleanup.callback(workers[-1].end)
        for worker in workers:
            with suppress(OSError):
                worker.connection.send_bytes(payload)
        return _outcome(workers, stop)


class _Worker:
    """A worker process. It stays in our process group, so that Ctrl-Z and a kill of the group reach it."""

    def __init__(self, place: Place, env: dict[str, str], listener: socket.socket | None) -> None:
        self.place = place
        self.messages: list[Any] = []
        self.connection, theirs = Pipe()
        inherited = [theirs.fileno()]
        env = env | place.variables()
        if listener and place.rank == 0:
            inherited.append(listener.fileno())
            env[rendezvous.LISTENER] = str(listener.fileno())
        command = [sys.executable, "-P", "-m", "pipeline.launch.worker", str(theirs.fileno())]
        with theirs, signals_blocked():  # until it is ready for signals
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=inherited)

    def poll(self) -> int | None:
        status = self.process.poll()
        with suppress(EOFError, OSError):
            while self.connection.poll():
                self.messages.append(self.connection.recv())
        return status

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _outcome(workers: Sequence[_Worker], stop: Stop | None) -> Any:
    """Wait for the workers. Return the first one's result, or raise the failure that they have agreed on."""
    passed_on = False
    while not (_failures(workers) or all(worker.messages for worker in workers)):
        time.sleep(POLL_S)
        for worker in workers:
            status = worker.poll()
            if status is None or worker.messages:
                continue
            ending = f"exited with {status}."
            if status == -signal.SIGKILL:
                ending = "was killed by SIGKILL. The usual cause is too little host memory."
            elif status < 0:
                ending = f"was killed by signal {-status} ({signal.strsignal(-status)})."
            raise WorkerError(f"{worker.place} {ending}", 1)
        if stop and stop.reason and not passed_on:
            passed_on = True
            for worker in workers:  # not as a signal: one that was sent to the whole group would then come twice
                with suppress(OSError):
                    worker.connection.send(stop.reason)

    deadline = time.monotonic() + (2 * UNWIND_S if _failures(workers) else EXIT_S)
    while None in [worker.poll() for worker in workers] and time.monotonic() < deadline:
        time.sleep(POLL_S)
    if _failures(workers):
        first = max(_failures(workers), key=lambda failure: bool(failure.text))
        raise WorkerUserError(*first.args) if first.status == 2 else first
    return workers[0].messages[0]


def _failures(workers: Sequence[_Worker]) -> list[WorkerError]:
    return [message for worker in workers for message in worker.messages if isinstance(message, WorkerError)]
