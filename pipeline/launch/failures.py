"""One failing process ends them all, and only the first failure is told, whatever launcher started them.

The first to fail writes its exit status to the rendezvous store. A thread in every process watches for it, and so
ends even one that is stuck in a collective.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

from data_prep.common.errors import UserError, as_mistake
from pipeline.launch import rendezvous
from pipeline.launch.ranks import own_place
from pipeline.system.signals import INTERRUPTED_STATUS, STOPPED_STATUS

POLL_S = 0.25
ECHO_S = 1.0  # for the others to make the same mistake, or for the launcher to notice a killed process first
UNWIND_S = 3.0  # for the main thread to mark the run as failed and give up its lease
LINGER_S = 15.0  # for the others to hear, before the store goes away with rank 0
ARRIVAL = timedelta(minutes=2)  # for rank 0 to come, when a process fails before they have met


class WorkerError(RuntimeError):
    """The failure that ended a run's processes. The text is empty if another process tells it."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text, status)
        self.text = text
        self.status = status

    def __str__(self) -> str:
        return self.text or "A process on another node failed."


class WorkerUserError(WorkerError, UserError):
    """A mistake in the workers, which callers can catch as they do one in their own process."""


def print_failure(failure: WorkerError) -> None:
    if failure.text:
        sys.stderr.write(f"error: {failure.text}\n")  # in one piece


@contextmanager
def ending_together(tell: Callable[[WorkerError], None] = print_failure) -> Iterator[None]:
    """End this process when any of the run's fails. Put it around all that the process does."""
    alarm = _Alarm(tell)
    try:
        yield
    except KeyboardInterrupt:
        _exit(INTERRUPTED_STATUS)
    except WorkerError:  # of this node's own workers, which have agreed on it
        raise
    except SystemExit as ending:
        if rendezvous.is_connected() and ending.code != STOPPED_STATUS:
            alarm.sound(ending)
        alarm.leave()
        raise
    except Exception as error:
        alarm.sound(error)
    alarm.leave()


class _Alarm:
    def __init__(self, tell: Callable[[WorkerError], None]) -> None:
        self.tell = tell
        self.place = own_place()
        self.heard = threading.Event()
        self.unwound = threading.Event()
        self.leaving = threading.Event()
        self.watcher = threading.Thread(target=self._watch, name="failures", daemon=True)
        self.watcher.start()

    def sound(self, error: BaseException) -> NoReturn:
        try:
            store = rendezvous.shared_store(ARRIVAL)
            if not self.heard.is_set() and store.add("failed", 1) == 1:
                failure = self._described(error, everywhere=self._all_have(store, "failed", ECHO_S))
                self.tell(failure)
                store.set("status", str(failure.status))
        except (RuntimeError, OSError, UserError):  # nobody can be reached
            failure = self._described(error, everywhere=False)
            self.tell(failure)
            _exit(failure.status)
        self.unwound.set()
        self.watcher.join()
        _exit(1)

    def leave(self) -> None:
        """Wait for the others: launchers end them when the first process exits, and rank 0 may still be writing."""
        if not rendezvous.is_connected():
            self.leaving.set()
            return
        store = rendezvous.shared_store(ARRIVAL)
        try:
            if store.add("done", 1) == self.place.count:
                store.set("all done", "")
            store.wait(["all done"])
        except RuntimeError as error:
            self.sound(error)
        self.leaving.set()
        self.watcher.join()
        rendezvous.destroy_groups()
        store.add("left", 1)
        if rendezvous.hosts_store():
            self._all_have(store, "left", LINGER_S)

    def _watch(self) -> None:
        store = None
        try:
            while not (store and store.check(["status"])):
                if self.leaving.wait(POLL_S):
                    return
                if not store and rendezvous.is_connected():
                    store = rendezvous.connect(ARRIVAL)
            ending = WorkerError("", int(store.get("status")))
            self.heard.set()
            store.add("left", 1)
            self.unwound.wait(UNWIND_S)
            if rendezvous.hosts_store():  # one that still waits at the store would print a C++ stack if it closed
                self._all_have(store, "left", LINGER_S)
                self._all_have(store, "failed", UNWIND_S + ECHO_S)
        except RuntimeError:
            time.sleep(UNWIND_S)
            ending = WorkerError(f"{self.place} has lost contact with rank 0 at {os.environ['MASTER_ADDR']}.", 1)
        self.tell(ending)
        _exit(ending.status)

    def _all_have(self, store: Any, counter: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while store.add(counter, 0) < self.place.count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _described(self, error: BaseException, everywhere: bool) -> WorkerError:
        mistake = as_mistake(error)
        if mistake:
            return WorkerUserError(str(mistake) if everywhere else f"{self.place}: {mistake}", mistake.status)
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        if isinstance(error, RuntimeError) and "timed out" in summary.lower().replace("timeout", "timed out"):
            summary += "\nAnother process did not come in time. If it is only slow, raise train.timeout_minutes."
        return WorkerError(f"{self.place} failed: {summary}\n\n{''.join(traceback.format_exception(error))}", 1)


def _exit(status: int) -> NoReturn:
    """Exit without Python's own shutdown, which would wait for threads that wait for the others."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
