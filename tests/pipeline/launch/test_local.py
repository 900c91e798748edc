"""train.processes, and other launchers on one machine."""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import closing
from functools import partial
from importlib import import_module

import psutil
import pytest
import torch
import torch.distributed as dist

from blocktrain import UserError
from pipeline.cli import finetune
from pipeline.launch import ranks
from pipeline.launch.local import on_every_process, workers_to_start
from tests.helpers import StopAt, column, command, flags, run, status, tiny
from tests.pipeline.engines.team import Team
from tests.pipeline.launch import errands
from tests.pipeline.launch.real import HERE, PATIENCE_S, Started, has_ended, hook
from tests.slurm_cluster import wait_until

HOST = socket.gethostname()


class FromAMissingModule:
    def __reduce__(self):
        return import_module, ("tests.nowhere",)


def errand(folder, name, python=sys.executable):
    return Started(folder, [python, HERE / "errands.py", name, 2], forked=False)


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.mark.slow
def test_workers_stop_on_signals_and_resume_from_python(tmp_path, uninterrupted, forked_python):
    """The first start is of new interpreters throughout."""
    out = tmp_path / "run"
    (tmp_path / "pipeline.py").write_text("raise ImportError('a file of the user, not our package')")
    config = tiny(out, train__processes=2, hooks=hook("WaitsForSignal"))
    started = Started(tmp_path, ["pretrain", *flags(config)], forked=False)
    assert wait_until(lambda: (out / "waiting").exists() or started.poll(), PATIENCE_S)
    os.killpg(started.pid, signal.SIGINT)  # twice would be fatal
    (out / "go").touch()
    assert started.wait() == 75, started.stderr
    assert "processes 2 (ddp)" in started.stderr
    assert started.stderr.count("SIGINT: saving") == started.stderr.count("saved at step 2.") == 1

    result = run(out, train__processes=2, hooks=[StopAt(99)])
    assert (result.finished, result.step, result.model) == (True, 6, out / "model")
    assert status(out)["setup"]["processes"] == 2
    assert column(out) == pytest.approx(column(uninterrupted), abs=1e-5)


def finetune_with_workers_of(python):
    sys.executable = str(python)
    finetune.main()


@pytest.mark.slow
def test_a_signal_to_the_launcher_alone_reaches_workers_that_are_still_starting(tmp_path, pretrained, forks):
    (tmp_path / "labelled.jsonl").write_text(
        "".join(json.dumps({"text": f"line {number}", "label": number % 2}) + "\n" for number in range(40))
    )
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nkill -TERM $PPID\nexec {forks}/python "$@"\n')
    python.chmod(0o755)
    settings = {"out": "run", "model.name": str(pretrained("bert")), "data.train": "labelled.jsonl"}
    words = flags(settings | {"train.processes": 2, "train.batch_size": 4})
    started = Started(tmp_path, words, main=partial(finetune_with_workers_of, python))
    assert started.wait() == 75, started.stderr
    assert "processes 2 (ddp)" in started.stderr
    assert "Stopped by SIGTERM and saved at step 1." in started.stderr


@pytest.mark.slow
def test_workers_meet_on_loopback_and_divide_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    answers = on_every_process(2, errands.roll_call)
    assert [(answer["rank"], answer["LOCAL_RANK"]) for answer in answers] == [(0, "0"), (1, "1")]
    assert {address for answer in answers for address in answer["listens"]} == {"127.0.0.1"}
    assert {answer["threads"] for answer in answers} == {max(1, ranks._cores() // 2)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "work, message",
    [
        (errands.same_mistake, "the same mistake$"),
        (errands.unusable_path, "Cannot use .*errands.py/run: Not a dir"),
        (FromAMissingModule(), "cannot be sent to the worker processes: No module named"),
    ],
)
def test_a_mistake_in_workers_is_raised_in_the_caller(capfd, forked_python, work, message):
    with pytest.raises(UserError, match=message):
        on_every_process(2, work)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, ending", [("crash", "failed: ValueError: a bug"), ("get_killed", "was killed by SIGKILL")]
)
def test_one_failing_worker_ends_the_launch(tmp_path, forks, name, ending):
    started = errand(tmp_path, name, forks / "python")
    assert started.wait() == 1
    assert started.stderr.startswith(f"error: rank 1 on {HOST} {ending}")
    assert started.stderr.count("error: ") == 1
    workers = [int(file.name.removeprefix("worker-")) for file in tmp_path.glob("worker-*")]
    assert len(workers) == 2 and wait_until(lambda: not any(map(psutil.pid_exists, workers)))


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_workers(tmp_path):
    started = errand(tmp_path, "wait")
    assert wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, PATIENCE_S), started.stderr
    workers = started.children()
    os.kill(started.pid, signal.SIGKILL)
    assert started.wait() == -signal.SIGKILL
    assert len(workers) == 2
    assert wait_until(lambda: all(map(has_ended, workers)))


@pytest.mark.slow
def test_torchrun_with_a_store_of_its_own(tmp_path, forks):
    torchrun = "torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    words = [*torchrun.split(), "--no-python", forks / "python", HERE / "errands.py", "roll_call", 2]
    started = Started(tmp_path, words, forked=False)
    assert started.wait() == 0, started.stderr
    assert [(answer["rank"], answer["LOCAL_RANK"]) for answer in json.loads(started.stdout)] == [(0, "0"), (1, "1")]


def many_calls(out):
    os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = "4"  # which must not divide the gradient
    assert not run(out / "run", hooks=[StopAt(2)], train__processes=2).finished
    assert run(out / "run", train__timeout_minutes=7).finished
    assert len(dist.distributed_c10d._world.pg_map) == 1  # the runs' own groups are gone
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    assert timeout.total_seconds() == 7 * 60
    with pytest.raises(UserError, match="processes is 3, but the launcher has started 2"):
        run(out / "other", train__processes=3)
    assert command("eval", *flags(tiny(out / "run")), "--json") == 0
    assert command("plan", *flags(tiny(out / "planned"))) == 0
    return dist.get_rank()


@pytest.mark.slow
def test_calls_in_a_row_inside_a_launcher(tmp_path, tmp_path_factory, uninterrupted):
    with closing(Team(2, tmp_path_factory)) as team:
        assert team(many_calls, tmp_path) == [0, 1]
    for key in ("train/loss", "train/grad_norm"):
        assert column(tmp_path / "run", key) == pytest.approx(column(uninterrupted, key), abs=1e-5)
    (evaluation,) = (json.loads(line) for line in team.stdout().splitlines() if line.startswith("{"))
    assert evaluation["eval/loss"] == pytest.approx(column(uninterrupted, "eval/loss")[-1], abs=1e-5)


def test_an_object_that_cannot_be_serialized_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"cannot be sent to the worker processes: .*lock"):
        run(tmp_path / "run", train__processes=2, hooks=[StopAt(threading.Lock())])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "variables, gpus, workers",
    [
        ({}, 0, 1),
        ({}, 4, 4),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 4, 1),
        ({"RANK": "1", "WORLD_SIZE": "2", ranks.STARTED_BY: "srun"}, 4, 4),
        ({"RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", ranks.STARTED_BY: "srun"}, 4, 1),
    ],
)
def test_auto_is_every_gpu_that_has_no_process_yet(environment, monkeypatch, variables, gpus, workers):
    environment.update(variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert workers_to_start(None) == workers


@pytest.mark.parametrize(
    "variables, gpus, message",
    [
        ({"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1"}, 0, "has started one"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 0, "mpirun is not supported"),
        ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}, 2, "4 processes need a GPU each"),
    ],
)
def test_a_launch_that_is_not_what_it_seems_is_refused(tmp_path, environment, monkeypatch, variables, gpus, message):
    environment.update(variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(UserError, match=message):
        run(tmp_path)


def test_several_nodes_get_caches_of_their_own(environment, monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "_cores", lambda: 24)
    environment.clear()
    environment.update(ranks.Place(5, 8, 1, 4).variables(), SLURM_TMPDIR=str(tmp_path), TRITON_CACHE_DIR="/mine")
    ranks.share_machine()
    assert environment["OMP_NUM_THREADS"] == "6"
    assert environment["TORCHINDUCTOR_CACHE_DIR"] == f"{tmp_path}/blocktrain-{os.getuid()}-{HOST}/inductor"
    assert environment["TRITON_CACHE_DIR"] == "/mine"
