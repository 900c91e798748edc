"""One torchrun launch of this file makes every run that the tests below look at."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import StopAt, column, command, flags, history, run, tiny
from tests.pipeline.monitor.support import ROOT, wandb_records

pytestmark = pytest.mark.slow
STRATEGIES = ["ddp", "fsdp"]


def scored(view):
    ids = view.batch["input_ids"]
    return {"mean": view.losses.mean(), "stock": view.model(**view.batch).loss, "ids": (ids.sum(), len(ids))}


def trained(view):
    return {f"train/{key}": value for key, value in scored(view).items()}


class StopFromTheLastProcess:
    def on_step(self, view):
        view.call(lambda model: model(torch.ones(1, 4, dtype=torch.long)))
        if view.step == 3 and os.environ.get("RANK", "1") == "1":
            view.stop()


# The last turn of the evaluation leaves the second process nothing but filler.
SETTINGS = {
    "eval__max_blocks": 9,
    "eval__metrics": [scored],
    "log__metrics": [trained],
    "hooks": [StopFromTheLastProcess],
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    pytest.importorskip("wandb")
    folder = tmp_path_factory.mktemp("two")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", __file__, folder]
    ended = subprocess.run(
        arguments, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=400
    )
    assert ended.returncode == 0, ended.stderr[-4000:]
    run(folder / "one", "llama", **SETTINGS)
    return folder, ended.stdout


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_metrics_do_not_depend_on_the_processes(launched, strategy):
    folder, _ = launched
    assert column(folder / strategy, "step") == [0, 1, 2, 3]
    for ours, alone in zip(history(folder / strategy), history(folder / "one"), strict=True):
        assert ours.keys() == alone.keys()
        keys = [key for key in alone if not key.startswith("perf/")]
        assert [ours[key] for key in keys] == pytest.approx([alone[key] for key in keys], rel=1e-4)


def test_all_ranks_and_restarts_make_one_wandb_run(launched):
    starts = wandb_records(launched[0] / "tracked")
    assert len({record.run.run_id for start in starts for record in start if record.HasField("run")}) == 1
    assert sum(record.HasField("history") for start in starts for record in start) == 7


def test_a_plan_is_printed_once(launched):
    plan = json.loads(launched[1])
    assert (plan["processes"], plan["micro_batch_size"], plan["tokens"]) == (2, 4, 6 * 8 * 32)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for strategy in STRATEGIES:
        run(folder / strategy, "llama", train__strategy=strategy, **SETTINGS)
    for hooks in ([StopAt(2)], []):  # one row a step, so the second process trains on filler alone
        run(folder / "tracked", train__batch_size=1, log__metrics=[trained], log__trackers=["wandb"], hooks=hooks)
    sys.exit(command("plan", "--json", *flags(tiny(folder / "plan"))))
