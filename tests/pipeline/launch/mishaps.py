"""Hooks that bring about, at an exact moment, what a user, a scheduler or a bug would."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

from blocktrain import UserError


def signal_group():
    os.killpg(0, signal.Signals[os.environ["SIGNAL"]])


def is_rank(variable):
    return os.environ.get("RANK", "0") == os.environ.get(variable)


def hang():
    """In native code, where no Python handler runs: as in a collective whose peer has gone."""
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def slow_down_saving(seconds):
    """Each thread's next write to the disk."""
    delayed = set()

    def fsync(descriptor):
        if threading.get_ident() not in delayed:
            delayed.add(threading.get_ident())
            time.sleep(seconds)

    os.fsync = fsync


class SignalAtStartUp:
    def __init__(self):
        signal_group()

    def on_step(self, view):
        pass


class SignalInForwardPass:
    """Of step 2, or of the evaluation after it."""

    def on_step(self, view):
        if view.step == (2 if os.environ["DURING"] == "evaluation" else 1):
            self.handle = view.model.get_input_embeddings().register_forward_hook(self.once)

    def once(self, module, *_):
        assert module.training == (os.environ["DURING"] == "step")
        self.handle.remove()
        signal_group()


class Stuck:
    def on_step(self, view):
        Path("stuck").touch()
        hang()


class Slow:
    def on_step(self, view):
        time.sleep(0.1)


class WaitsForSignal:
    """After step 2, until the test has signalled and made the file `go`. Its next save is slow."""

    def on_step(self, view):
        if view.step == 2:
            (view.out / "waiting").touch()
            while not (view.out / "go").exists():
                time.sleep(0.05)
            time.sleep(0.5)  # for the launcher to pass the signal on as well
            slow_down_saving(1)


class WaitsForSlurm:
    """Until a signal comes. Its next save is slow."""

    steps = (2,)

    def on_step(self, view):
        if view.step in self.steps:
            received = []
            for number in (signal.SIGUSR1, signal.SIGTERM):
                ours = signal.getsignal(number)
                signal.signal(number, lambda *args, ours=ours: received.append(ours(*args)))
            seen = os.environ["SLURMD_NODENAME"] + os.environ.get("SET_UP", "")
            (view.out / f"waiting-{view.step}-{os.environ.get('RANK', 0)}").write_text(seen)
            while not received and not self.is_released(view):
                time.sleep(0.05)
            slow_down_saving(1 if received else 0)

    def is_released(self, view):
        return False


class WaitsForSlurmTwice(WaitsForSlurm):
    steps = (2, 4)


class WaitsForSlurmOrGo(WaitsForSlurm):
    """Or until the test has made the file `go` beside the run's folder."""

    def is_released(self, view):
        return (view.out.parent / "go").exists()


class Fails:
    def on_step(self, view):
        if view.step == 2 and is_rank("STUCK_RANK"):
            hang()
        if view.step == 2 and is_rank("FAILING_RANK"):
            if os.environ["HOW"] == "mistake":
                raise UserError("the hook dislikes this step")
            view.model.get_input_embeddings().register_forward_hook(lambda *_: 1 / 0)
