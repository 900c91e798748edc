"""The engines' settings, and ways to look inside a run."""

import os
import shutil

import pytest
import torch

from pipeline import loop
from pipeline.runs.checkpoint import checkpoints_in
from tests.helpers import StopAt, column, run, same_weights, weights

DDP, FSDP = {"train__strategy": "ddp"}, {"train__strategy": "fsdp"}
HYBRID = FSDP | {"train__fsdp__sharding": "hybrid"}


def zero(stage, offload=False):
    return {"train__strategy": "deepspeed", "train__deepspeed__stage": stage, "train__deepspeed__offload": offload}


ENGINES = {"ddp": DDP, "fsdp": FSDP, "zero1": zero(1), "zero2": zero(2), "zero3": zero(3)}
OFFLOADING = {f"zero{stage}-offload": zero(stage, offload=True) for stage in (1, 2, 3)}
EVERY = ENGINES | OFFLOADING
# Two processes make two passes each. The second process's last one is all filler, without a target.
UNEVEN = {"train__batch_size": 5, "train__micro_batch_size": 2, "eval__max_blocks": 5, "optim__clip": 0.5}
BRIEF = UNEVEN | {"train__steps": 4}
# Most of a sharded step's time goes into each module's hooks.
SHALLOW = BRIEF | {"model__config__num_hidden_layers": 1}
SHALLOW_T5 = SHALLOW | {"model__config__num_decoder_layers": 1}
HALF_WAY = {"checkpoint__pin": [2]}


def rank():
    return int(os.environ.get("RANK", 0))


def probed(probe, out, model="bert", **settings):
    """Train, and return what `probe` makes of the run as it then stands."""
    found = []

    def train_and_probe(live):
        loop.train(live)
        found.append(probe(live))

    run(out, model, train__loop=train_and_probe, **settings)
    return found[0]


def name_in_force(live):
    return live.accelerator.name


def interrupted(step, out, model="bert", **settings):
    """Only the last process gets the signal."""
    is_last = rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
    result = run(out, model, hooks=[StopAt(step if is_last else -1)], **settings)
    assert (result.finished, result.step) == (False, step)


def stopped_and_resumed(out, model="bert", **settings):
    interrupted(2, out, model, **settings)
    return probed(name_in_force, out, model, **settings)


def assert_resumes_exactly(team, whole, model="bert", **settings):
    """`whole` is a finished run with the setting HALF_WAY. A copy of it goes on from there."""
    resumed = whole.with_name(f"{whole.name}-resumed")
    half_way = checkpoints_in(whole)[0].path
    shutil.copytree(half_way, resumed / half_way.relative_to(whole))
    team(run, resumed, model, **settings)
    assert column(resumed, "step")[0] == 3
    assert same_weights(whole, resumed)
    return resumed


def assert_same_training(out, reference, tolerance=1e-5):
    for key in ("train/loss", "eval/loss", "train/lr"):
        assert column(out, key) == pytest.approx(column(reference, key), abs=tolerance), key
    assert column(out, "train/grad_norm") == pytest.approx(column(reference, "train/grad_norm"), rel=10 * tolerance)
    ours, theirs = weights(out), weights(reference)
    assert ours.keys() == theirs.keys()
    # By the mean: Adam turns the rounding noise in a gradient that should be zero into whole steps.
    assert sum((ours[name] - theirs[name]).abs().sum() for name in ours) < tolerance * sum(
        map(torch.numel, ours.values())
    )
