"""A terminal that closes: its process group gets SIGHUP, and every write to it fails."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from pipeline.system.signals import Stop
from tests.helpers import run, status
from tests.pipeline.launch.real import ENV, PATIENCE_S
from tests.slurm_cluster import wait_until

# The first terminal that a session's leader opens becomes that of the session.
IN_TERMINAL = 'exec "$@" <"$0" >"$0" 2>&1'
LAUNCHER = """
import os, pathlib, time
from data_prep.common.user_code import load_user_code
from pipeline.launch.local import on_every_process
from pipeline.system.signals import Stop

def work():
    rank = os.environ["RANK"]
    pathlib.Path("waiting-" + rank).touch()
    while not stop.reason:
        time.sleep(0.05)
    print("a line for nobody", flush=True)
    pathlib.Path("saved-" + rank).write_text(stop.reason + load_user_code("own/plugin.py:WORD"))

with Stop(None) as stop:
    on_every_process(2, work, stop)
"""


def test_a_run_saves_when_its_terminal_closes(tmp_path, monkeypatch):
    window, terminal = pty.openpty()

    class ClosesTerminal:
        def on_step(self, view):
            if view.step == 2:
                os.close(window)
                print("a line for nobody", flush=True)
                signal.raise_signal(signal.SIGHUP)

    own = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup
    with os.fdopen(os.dup(terminal), "w") as stdout, os.fdopen(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        try:
            assert not run(tmp_path, hooks=[ClosesTerminal()]).finished
        finally:
            signal.signal(signal.SIGHUP, own)
    stored = status(tmp_path)
    assert (stored["state"], stored["saved_step"]) == ("stopped", 2)


@pytest.mark.slow
def test_workers_outlive_the_terminal_and_import_what_is_beside_a_plugin(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "plugin.py").write_text("from neighbour import WORD")
    (tmp_path / "own" / "neighbour.py").write_text("WORD = ' heard'")
    window, terminal = pty.openpty()
    words = ["bash", "-c", IN_TERMINAL, os.ttyname(terminal), "env", "--default-signal=HUP", sys.executable]
    started = subprocess.Popen([*words, "-c", LAUNCHER], cwd=tmp_path, env=os.environ | ENV, start_new_session=True)
    try:
        assert wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2 or started.poll(), PATIENCE_S)
        assert started.poll() is None, os.read(window, 10**5)
        os.close(terminal)
        os.close(window)
        os.killpg(started.pid, signal.SIGHUP)  # the kernel tells the leader, and a shell its jobs
        assert started.wait(PATIENCE_S) == 0
    finally:
        started.kill()
    assert [file.read_text() for file in tmp_path.glob("saved-*")] == ["SIGHUP heard"] * 2


@pytest.mark.parametrize(("before", "reason"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, None)])
def test_sighup_stops_a_run_unless_it_is_under_nohup(before, reason):
    own = signal.signal(signal.SIGHUP, before)
    try:
        with Stop(None) as stop:
            signal.raise_signal(signal.SIGHUP)
        assert (stop.reason, signal.getsignal(signal.SIGHUP)) == (reason, before)
    finally:
        signal.signal(signal.SIGHUP, own)
