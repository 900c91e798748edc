"""What a step and a start cost each process."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from blocktrain import UserError
from pipeline.engines.deepspeed import DeepSpeed
from pipeline.launch.processes import Processes
from pipeline.optim import muon
from pipeline.runs import export
from tests.helpers import run
from tests.pipeline.engines.cases import ENGINES


def calls(owner, name, out, **settings):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        run(out, **settings)
    return [call.args for call in spy.call_args_list]


def host_sums(out, **settings):
    return len(calls(Processes, "sum", out, log__every=100, **settings))


@pytest.mark.slow
def test_a_step_takes_one_all_reduce_on_the_host(pair, tmp_path):
    short, long = (pair(host_sums, tmp_path / str(steps), train__steps=steps) for steps in (2, 7))
    assert long == [count + 5 for count in short]


def models_built(out, **settings):
    return len(calls(export, "build_model", out, train__steps=1, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_only_the_first_process_builds_a_model_that_is_to_be_sharded(pair, tmp_path, engine):
    assert pair(models_built, tmp_path, **ENGINES[engine]) == [1, 0]


def matrices_orthogonalised(out, **settings):
    return sum(len(stack) for (stack,) in calls(muon, "orthogonalised", out, model="llama", train__steps=1, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_muons_work_is_shared_out(pair, tmp_path, engine):
    assert pair(matrices_orthogonalised, tmp_path, optim__name="muon", **ENGINES[engine]) == [7, 7]


def test_deepspeed_is_told_the_gpus_number_and_not_the_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    with DeepSpeed._surroundings(SimpleNamespace(processes=Processes(device=torch.device("cuda", 0)))):
        assert os.environ["LOCAL_RANK"] == "0"
    assert os.environ["LOCAL_RANK"] == "3"


def on_unlike_devices(out, **settings):
    with mock.patch("pipeline.training.settle.has_native_bf16", return_value=os.environ["RANK"] == "0"):
        try:
            return run(out, train__steps=1, **settings).finished
        except UserError as error:
            return str(error).partition(".")[0]


@pytest.mark.slow
def test_devices_with_and_without_bf16_do_not_each_choose_a_precision(pair, tmp_path):
    assert pair(on_unlike_devices, tmp_path, train__precision="auto") == ["Only some of these devices have bf16"] * 2
    assert pair(on_unlike_devices, tmp_path, train__precision="fp32") == [True] * 2
