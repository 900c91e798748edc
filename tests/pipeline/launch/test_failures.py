"""Ranks that no launcher looks after still end together, with one message."""

import json
import shutil
import socket

import pytest

from pipeline import cli
from pipeline.launch import processes
from pipeline.runs.lease import is_leased
from tests.helpers import CORPUS, flags, status, tiny
from tests.pipeline.launch.real import Started, free_port, hook, ranks

pytestmark = pytest.mark.slow
HOST = socket.gethostname()


def the_error(started, code):
    """Everything from the first error on."""
    statuses, output = [each.wait() for each in started], "".join(each.stderr for each in started)
    assert statuses == [code] * len(started), output
    assert output.count("error: ") == 1, output
    assert output.count("Traceback") == (code == 1), output
    assert "[c10d]" not in output
    return output.partition("error: ")[2]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_crash_is_told_once_with_rank_and_host(tmp_path, rank):
    config = tiny(tmp_path / "run", hooks=hook("Fails"))
    error = the_error(ranks(tmp_path, flags(config), env={"FAILING_RANK": rank, "HOW": "crash"}), 1)
    assert error.startswith(f"rank {rank} on {HOST} failed: ZeroDivisionError: division by zero\n")
    assert status(tmp_path / "run")["state"] == "failed"
    assert not is_leased(tmp_path / "run")


def test_a_failure_ends_a_rank_that_is_stuck(tmp_path):
    env = {"FAILING_RANK": "2", "HOW": "mistake", "STUCK_RANK": "1"}
    error = the_error(ranks(tmp_path, flags(tiny(tmp_path / "run", hooks=hook("Fails"))), 3, env), 2)
    assert error == f"rank 2 on {HOST}: the hook dislikes this step\n"


def test_the_timeout_is_in_force(tmp_path):
    config = tiny(tmp_path / "run", hooks=hook("Fails"), train__timeout_minutes=0.1)
    error = the_error(ranks(tmp_path, flags(config), env={"STUCK_RANK": "1"}), 1)
    assert "6000ms" in error.splitlines()[0]
    assert "train.timeout_minutes" in error.splitlines()[1]


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--train.stepz=3", "Unknown setting 'train.stepz'"),
        ("--model.type=bret", "model.type 'bret' is not"),
        ("--train.processes=2", "train.processes is 2, but the launcher has started 1 on this machine"),
    ],
)
def test_a_mistake_of_all_is_one_message(tmp_path, flag, message):
    error = the_error(ranks(tmp_path, [*flags(tiny(tmp_path / "run")), flag]), 2)
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize("has, lacks", ["01", "10"])
def test_a_config_that_one_node_lacks(tmp_path, has, lacks):
    (tmp_path / has).mkdir()
    (tmp_path / has / "run.yaml").write_text(json.dumps(tiny(tmp_path / "run")))
    error = the_error(ranks(tmp_path / "{rank}", ["run.yaml"]), 2)
    assert error.startswith(f"rank {lacks} on {HOST}: 'run.yaml' is neither a file nor a preset")


def test_a_corpus_that_one_node_lacks(tmp_path):
    shutil.copytree(CORPUS, tmp_path / "0" / "corpus")
    error = the_error(ranks(tmp_path / "{rank}", flags(tiny(tmp_path / "run", data__path="corpus"))), 2)
    assert error.startswith(f"rank 1 on {HOST}: The corpus corpus does not exist")
    assert not (tmp_path / "run").exists()


def test_a_corpus_that_differs_between_nodes(tmp_path):
    from data_prep import prepare

    shutil.copytree(CORPUS, tmp_path / "0" / "corpus")
    (tmp_path / "other.txt").write_text("Other words on another node. " * 200)
    prepare([tmp_path / "other.txt"], tokenizer=CORPUS / "tokenizer", out=tmp_path / "1" / "corpus", validation=0)
    error = the_error(ranks(tmp_path / "{rank}", flags(tiny(tmp_path / "run", data__path="corpus"))), 2)
    assert error.startswith(f"rank 1 on {HOST}: the data here are not those of rank 0")


def without_waiting_for_nfs():
    processes.NFS_CACHE_S = 0.3
    cli.main()


def test_an_out_that_is_not_shared(tmp_path):
    error = the_error(ranks(tmp_path / "{rank}", flags(tiny("run")), main=without_waiting_for_nfs), 2)
    assert error.startswith(f"rank 1 on {HOST}: run is not the folder that rank 0 sees")
    assert not list(tmp_path.glob("*/run"))


def test_nodes_that_count_differently(tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    started = [
        Started(tmp_path, flags(tiny("run")), meeting | {"RANK": str(rank), "WORLD_SIZE": str(2 + rank)})
        for rank in range(2)
    ]
    assert "Start as many on each node" in the_error(started, 2)
