import json
import os
import subprocess
import sys
import time

import pytest

from data_prep import UserError
from pipeline.runs import lease
from pipeline.runs.lease import Lease
from tests.helpers import run

HOLD = "import sys, pipeline.runs.lease as l; l.Lease(l.Path(sys.argv[1])).acquire(); print(); input()"


def disguise(held, **changes):
    owner = held.path / "owner.json"
    owner.write_text(json.dumps(json.loads(owner.read_text()) | changes))


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(lease.time, "sleep", lambda _: pytest.fail("it waited"))


def test_a_live_process_is_refused_and_a_killed_one_does_not_block(tmp_path, capsys):
    with subprocess.Popen(
        [sys.executable, "-uc", HOLD, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match=f"in use by process {holder.pid}"):
            run(tmp_path)
        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)  # dead, but not yet reaped
        assert run(tmp_path).finished and not list(tmp_path.glob(".lease*"))
        assert "aiting" not in capsys.readouterr().err


def test_another_host_is_judged_by_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_S", 0.1)
    (remote := Lease(tmp_path)).acquire()
    disguise(remote, host="elsewhere")
    with pytest.raises(UserError, match="on elsewhere"):
        Lease(tmp_path).acquire()
    remote._released.set()
    time.sleep(0.1)
    (ours := Lease(tmp_path)).acquire()
    assert ours.is_held() and not remote.is_held()


@pytest.mark.parametrize("changes", [{"host": "elsewhere"}, {"started": -1.0}], ids=["requeued job", "reused pid"])
def test_a_holder_known_to_be_gone_is_replaced_at_once(tmp_path, monkeypatch, no_waiting, changes):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (old := Lease(tmp_path)).acquire()
    disguise(old, **changes)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    (new := Lease(tmp_path)).acquire()
    assert new.is_held()


def test_a_process_that_lost_its_lease_saves_nothing(tmp_path):
    class Usurp:
        def on_start(self, _):
            (tmp_path / ".lease-2").mkdir()

    with pytest.raises(UserError, match="taken over"):
        run(tmp_path, hooks=[Usurp()])
    assert not list(tmp_path.glob("checkpoints/*"))
