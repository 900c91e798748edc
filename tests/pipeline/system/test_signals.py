"""Signals go to the whole process group, as a terminal's do."""

import os
import shutil
import signal

import pytest
import torch

from pipeline import cli
from pipeline.system import signals
from tests.helpers import flags, run, same_weights, status, tiny
from tests.pipeline.launch.real import PATIENCE_S, Started, hook
from tests.slurm_cluster import wait_until


def assert_stopped(started, out, reason, step):
    assert started.wait() == 75, started.stderr
    assert f"Stopped by {reason} and saved at step {step}." in started.stderr
    assert "Traceback" not in started.stderr
    stored = status(out)
    assert (stored["state"], stored["saved_step"]) == ("stopped", step)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "during"), [("SIGTERM", "start-up"), ("SIGINT", "step"), ("SIGUSR1", "evaluation")])
def test_a_signal_finishes_the_step_and_saves(tmp_path, uninterrupted, name, during):
    mishap, step = ("SignalAtStartUp", 1) if during == "start-up" else ("SignalInForwardPass", 2)
    config = tiny(tmp_path / "run", hooks=hook(mishap), eval__every=2)
    assert_stopped(Started(tmp_path, flags(config), {"SIGNAL": name, "DURING": during}), tmp_path / "run", name, step)
    assert run(tmp_path / "run").finished
    assert same_weights(tmp_path / "run", uninterrupted)


def with_the_given_compiler():
    torch._inductor.config.cpp.cxx = (os.environ["CXX"],)  # a fork has read the variable already
    torch._inductor.config.cpp.vec_isa_ok = False  # trying the vector instructions takes a compile for each kind
    cli.main()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs g++")
def test_signals_spare_the_compiler(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(
        "#!/bin/bash\n"
        f'echo "$*" >> {tmp_path}/calls\n'
        f"mkdir {tmp_path}/interrupted 2>/dev/null && kill -INT 0\n"
        "kill -TERM 0; kill -USR1 0\n"
        'exec g++ "$@" -O0\n'
    )
    compiler.chmod(0o755)
    env = {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    config = tiny(tmp_path / "run", train__compile=True, train__fast_head=False, model__config__num_hidden_layers=1)
    started = Started(tmp_path, flags(config), env, main=with_the_given_compiler)
    assert_stopped(started, tmp_path / "run", "SIGINT", 1)
    assert "compile on" in started.stderr
    assert ".main.cpp" in (tmp_path / "calls").read_text()  # Inductor's kernels


@pytest.mark.slow
def test_a_second_ctrl_c_stops_even_native_code(tmp_path, uninterrupted):
    started = Started(tmp_path, flags(tiny(tmp_path / "run", hooks=hook("Stuck"))))
    assert wait_until((tmp_path / "stuck").exists, PATIENCE_S), started.stderr
    os.killpg(started.pid, signal.SIGINT)
    assert not wait_until(lambda: started.poll() is not None, 1)
    os.killpg(started.pid, signal.SIGINT)
    assert started.wait() == 130
    assert "Traceback" not in started.stderr
    assert run(tmp_path / "run").finished
    assert same_weights(tmp_path / "run", uninterrupted)


@pytest.mark.slow
def test_the_time_limit_stops_a_run_resumably(tmp_path):
    config = tiny(tmp_path / "run", hooks=hook("Slow"), train__steps=10**5, train__time_limit_minutes=0.1)
    started = Started(tmp_path, flags(config))
    started.wait()
    assert_stopped(started, tmp_path / "run", "the time limit", status(tmp_path / "run")["saved_step"])


@pytest.mark.parametrize("step_s, save_s", [(0.5, 0.1), (7, 40), (45, 3)])
def test_the_time_limit_leaves_room_for_a_step_and_two_saves(monkeypatch, step_s, save_s):
    now = 0.0
    monkeypatch.setattr(signals.time, "monotonic", lambda: now)
    stop = signals.Stop(time_limit_minutes=10)
    while not stop.is_due(save_s):
        now += step_s
    assert 600 - step_s - signals.EXIT_SECONDS <= now + 2 * save_s <= 600


def test_only_a_second_ctrl_c_interrupts_and_handlers_are_put_back(capfd):
    before = [signal.getsignal(number) for number in signals.SIGNALS]
    with signals.Stop(None) as stop:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.raise_signal(number)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert stop.reason == "SIGTERM"
    assert capfd.readouterr().err.count("saving after this step") == 1
    assert [signal.getsignal(number) for number in signals.SIGNALS] == before
