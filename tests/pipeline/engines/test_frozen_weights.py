"""Freezing and LoRA under every engine, on real processes."""

from functools import cache

import pytest
import torch

from pipeline.system.parameters import local
from tests.helpers import run, weights
from tests.pipeline.engines.cases import (
    BRIEF,
    ENGINES,
    EVERY,
    HALF_WAY,
    assert_resumes_exactly,
    assert_same_training,
    interrupted,
    probed,
)
from tests.pipeline.engines.test_speedups import compiled
from tests.pipeline.model.test_partial_training import changed, starting_from, with_optimizer_state

pytestmark = pytest.mark.slow
PARTS = {
    "freeze": {"model__freeze": ["embeddings", r"layer\.0\.", r"layer\.1.*query\.weight"]},
    "lora": {"model__lora__rank": 3, "model__lora__also_train": [r"value\.bias"]},
}
BF16 = {"train__precision": "bf16", "train__gradient_checkpointing": True}


@pytest.fixture(scope="module")
def settings_for(pretrained):
    return cache(lambda part: starting_from(pretrained("bert"), **BRIEF, **HALF_WAY, **PARTS[part], optim__lr=1e-3))


def state_share(live):
    """The elements of Adam's first moment in this process, as a share of the trained weights'."""
    engine = live.accelerator
    trained = sum(getattr(each, "ds_numel", each.numel()) for each in engine.model.parameters() if each.requires_grad)
    return sum(local(state["exp_avg"]).numel() for state in engine.optimizer.state.values()) / trained


@pytest.mark.parametrize(
    ("part", "engine", "extra"),
    [("freeze", "fsdp", {}), ("freeze", "zero3", {}), ("lora", "ddp", {}), ("lora", "zero2", BF16)],
)
def test_frozen_weights_are_bit_identical_after_a_run_and_a_resume(
    pair, alone, pretrained, settings_for, tmp_path, part, engine, extra
):
    reference, whole = alone(**settings_for(part)), tmp_path / "whole"
    settings = settings_for(part) | EVERY[engine] | extra
    shares = pair(probed, state_share, whole, **settings)
    assert sum(shares) == pytest.approx(2 if engine == "ddp" else 1, abs=0.02)
    assert_same_training(whole, reference, 1e-2 if extra else 1e-5)
    resumed = assert_resumes_exactly(pair, whole, **settings)

    moved = changed(resumed, pretrained("bert"))
    assert moved == changed(reference, pretrained("bert"))
    assert with_optimizer_state(resumed) == with_optimizer_state(reference)
    assert not any("embeddings" in name for name in moved)
    if part == "freeze":
        assert {name.split(".")[3] for name in moved if "encoder" in name} == {"1"}
    else:  # what is merged in has the adapter's rank
        name = "bert.encoder.layer.0.output.dense.weight"
        change = weights(resumed)[name] - weights(pretrained("bert").parent)[name]
        assert torch.linalg.matrix_rank(change, rtol=1e-3) == 3


def test_a_lora_run_moves_between_engines(pair, alone, settings_for, tmp_path):
    settings = settings_for("lora")
    pair(interrupted, 1, tmp_path, **settings, **ENGINES["zero3"])
    pair(interrupted, 3, tmp_path, **settings, **ENGINES["fsdp"])
    run(tmp_path, **settings)
    assert_same_training(tmp_path, alone(**settings))


def test_adapters_compile_with_their_block_under_zero_3(pair, alone, pretrained, tmp_path):
    settings = {"model__type": None, "model__config": {}, "model__name": str(pretrained("llama"))}
    settings |= {"model__lora__rank": 2, "train__gradient_checkpointing": True}
    graphs, _ = pair(compiled, tmp_path, **settings, **ENGINES["zero3"])
    layers, passes, steps = 2, 2, 4
    assert sum(runs for linears, trains, runs in graphs if trains and linears == 3 * 7) == layers * passes * steps
    assert_same_training(tmp_path, alone("llama", **BRIEF, **settings))
