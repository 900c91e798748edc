"""One writer per run folder. File locks are unreliable on cluster file systems, so this is a lease with a heartbeat."""

import json
import os
import shutil
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from data_prep.common.durable import writing
from data_prep.common.errors import UserError
from data_prep.common.notices import log

LEASE_PREFIX = ".lease-"
HEARTBEAT_S = 5.0
SILENT_BEATS = 12
CLOCK_SKEW_S = 600


class Lease:
    """The holder is whoever made the highest-numbered lease folder. A rename makes it, so only one rival can."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self._owner = _this_process() | {"token": uuid.uuid4().hex, "folder": os.path.realpath(run)}
        self._released = threading.Event()

    def acquire(self) -> None:
        with writing(self.run):
            self.run.mkdir(parents=True, exist_ok=True)
            held = _newest(self.run)
            if held:
                _wait_for_death(held)
            draft = self.run / f"{LEASE_PREFIX}{self._owner['token']}.draft"
            draft.mkdir()
            (draft / "owner.json").write_text(json.dumps(self._owner))
        self.path = self.run / f"{LEASE_PREFIX}{_number(held) + 1 if held else 1}"
        try:
            draft.rename(self.path)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(f"Another process has just started on {self.run}. Choose another out.") from None
        for stale in self.run.glob(f"{LEASE_PREFIX}*"):
            if _number(stale) < _number(self.path):
                shutil.rmtree(stale, ignore_errors=True)
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def is_held(self) -> bool:
        return _owner(_newest(self.run)).get("token") == self._owner["token"]

    def release(self) -> None:
        self._released.set()
        if self.is_held():
            with suppress(OSError):  # by a rename: half a lease would be one whose owner is unknown
                shutil.rmtree(self.path.rename(self.path.with_suffix(".released")))
                self.run.rmdir()  # if a run that never began left it empty

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(self.path / "owner.json")


def is_leased(run: Path) -> bool:
    """Whether a process seems to be working on the run, without waiting to be sure."""
    held = _newest(run)
    if not held:
        return False
    alive = _is_at_work(held)
    return time.time() - _last_beat(held) < HEARTBEAT_S * SILENT_BEATS if alive is None else alive


def _wait_for_death(held: Path) -> None:
    owner = _owner(held)
    beat = _last_beat(held)
    alive = _is_at_work(held)
    if alive is None and time.time() - beat < CLOCK_SKEW_S:
        log.info(f"{held.parent} was in use on {owner.get('host')}. Waiting to see whether that process still lives.")
        deadline = time.monotonic() + HEARTBEAT_S * SILENT_BEATS
        while not alive and held.exists() and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_S / 5)
            alive = _last_beat(held) > beat  # a change, since the two clocks may differ
    if alive:
        job = f" (SLURM job {owner['job']})" if owner.get("job") else ""
        raise UserError(
            f"{held.parent} is in use by process {owner.get('pid')} on {owner.get('host')}{job}. "
            "Stop that one first, or choose another out."
        )


def _is_at_work(held: Path) -> bool | None:
    """Whether the holder lives and writes to this very folder: a copy of a run has a copy of its lease."""
    owner = _owner(held)
    alive = _is_alive(owner)
    if not alive or "folder" not in owner:
        return alive
    try:
        return Path(owner["folder"]).stat().st_ino == held.parent.stat().st_ino  # two mounts may differ in st_dev
    except OSError:  # it has moved, or the holder is in a container
        return None


def _is_alive(owner: dict[str, Any]) -> bool | None:
    """None if only the heartbeat can tell."""
    me = _this_process()
    if all(owner.get(key) == me[key] for key in ("host", "namespace")):
        try:
            process = psutil.Process(owner["pid"])
            return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - owner["started"]) < 0.5
        except psutil.NoSuchProcess:
            return False
    is_requeued = me["job"] and owner.get("job") == me["job"] and owner["restarts"] < me["restarts"]
    return False if is_requeued else None


def _this_process() -> dict[str, Any]:
    namespace = Path("/proc/self/ns/pid")  # containers can share a host name but not their process ids
    return {
        "host": socket.gethostname(),
        "namespace": str(namespace.readlink()) if namespace.is_symlink() else None,
        "pid": os.getpid(),
        "started": _started(psutil.Process()),
        "job": os.environ.get("SLURM_JOB_ID"),
        "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }


def _started(process: psutil.Process) -> float:
    """Seconds after boot, which a step of the clock leaves alone. It tells a process from a later one with its id."""
    return process.create_time() - psutil.boot_time()


def _number(path: Path) -> int:
    return int(suffix) if (suffix := path.name.removeprefix(LEASE_PREFIX)).isdigit() else 0


def _newest(run: Path) -> Path | None:
    return max(filter(_number, run.glob(f"{LEASE_PREFIX}*")), key=_number, default=None)


def _owner(held: Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((held / "owner.json").read_bytes()) if held else {}
    return {}


def _last_beat(held: Path) -> float:
    # Opening the file makes NFS fetch fresh attributes.
    with suppress(OSError), (held / "owner.json").open() as file:
        return os.fstat(file.fileno()).st_mtime
    return 0.0
