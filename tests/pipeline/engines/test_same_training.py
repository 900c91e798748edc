"""Every engine, on real processes, trains as one process does."""

import json
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from transformers import AutoModelForMaskedLM

from pipeline import loop
from pipeline.engines import fsdp
from pipeline.optim.guard import Guard, GuardState
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.tensors import TensorReader
from pipeline.system.hardware import DTYPES
from pipeline.system.parameters import local
from tests.helpers import MODELS, column, run, weights
from tests.pipeline.engines.cases import (
    BRIEF,
    DDP,
    ENGINES,
    EVERY,
    FSDP,
    HALF_WAY,
    HYBRID,
    SHALLOW,
    SHALLOW_T5,
    assert_resumes_exactly,
    assert_same_training,
    interrupted,
    probed,
    stopped_and_resumed,
    zero,
)
from tests.pipeline.engines.team import Team

pytestmark = pytest.mark.slow
NAMES = {"ddp": "ddp", "fsdp": "fsdp"} | {f"zero{stage}": f"deepspeed ZeRO-{stage}" for stage in (1, 2, 3)}


SHARES = {"ddp": (1, 1), "fsdp": (0.5, 0.5), "zero1": (1, 0.5), "zero2": (1, 0.5), "zero3": (0.5, 0.5)}
SKIPPING = BRIEF | {"train__steps": 5}


def skipping_step_4(function, *args, **settings):
    accepts = Guard.accepts
    with mock.patch.object(Guard, "accepts", lambda guard, step, *rest: step != 4 and accepts(guard, step, *rest)):
        return function(*args, **SKIPPING, **settings)


@pytest.fixture(scope="module")
def skipped_alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("skipped")
    skipping_step_4(run, out)
    return out


def assert_one_step_was_skipped(out):
    reader = TensorReader(checkpoints_in(out)[-1].tensor_files)
    assert {reader.read(name).item() for name in reader.shapes if name.endswith("/step")} == {4}


def resumed_and_measured(out, **settings):
    found = []

    class Measure:
        def on_step(self, view):
            found.append((view.accelerator.name, held_shares(view.accelerator)))

    interrupted(2, out, **settings)
    run(out, hooks=[Measure()], **settings)
    return found[-1]


def held_shares(engine):
    """Elements in this process, as shares of the model's, and the norm of all weights."""
    parameters = list(engine.model.parameters())
    total = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)
    held = sum(local(getattr(parameter, "ds_tensor", parameter)).numel() for parameter in parameters)
    gathered = sum(p.numel() for p in parameters if hasattr(p, "ds_tensor") and not p.ds_persist)
    moments = sum(local(state["exp_avg"]).numel() for state in engine.optimizer.state.values())
    return (held + gathered) / total, moments / total, engine.weight_norm().item()


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1-offload", "zero2", "zero3"])
def test_mlm_across_a_signal_to_one_process_and_a_skipped_step(pair, skipped_alone, tmp_path, engine):
    names, shares = zip(*pair(skipping_step_4, resumed_and_measured, tmp_path, **EVERY[engine]), strict=True)
    kind, _, offload = engine.partition("-")
    assert names == (NAMES[kind] + (" with offload" if offload else ""),) * 2
    assert pair.stdout() == ""
    assert_same_training(tmp_path, skipped_alone)
    assert_one_step_was_skipped(tmp_path)
    assert min(column(tmp_path, "train/grad_norm")) > BRIEF["optim__clip"]  # so clipping took part

    # The state is sharded, in memory and on disk.
    norm = torch.nn.utils.get_total_norm(weights(tmp_path).values()).item()
    assert shares == (pytest.approx((*SHARES[kind], norm), abs=0.01),) * 2
    sizes = [file.stat().st_size for file in checkpoints_in(tmp_path)[-1].tensor_files]
    assert len(sizes) == 1 if engine == "ddp" else sizes[0] == pytest.approx(sizes[1], rel=0.1)


def test_a_skipped_step_leaves_no_trace_in_bf16(pair, skipped_alone, tmp_path):
    pair(skipping_step_4, run, tmp_path, **zero(2), train__precision="bf16")
    assert_same_training(tmp_path, skipped_alone, 1e-2)
    assert_one_step_was_skipped(tmp_path)


# The tests of optimizers and of speed-ups have the other pairs.
@pytest.mark.parametrize(("engine", "model"), [("zero1", "t5"), ("zero3", "gpt2")])
def test_causal_and_span(pair, alone, tmp_path, engine, model):
    settings = SHALLOW_T5 if model == "t5" else SHALLOW
    pair(run, tmp_path, model, **ENGINES[engine], **settings, train__fast_head=model != "gpt2")
    assert_same_training(tmp_path, alone(model, **settings))


def test_a_run_is_handed_from_engine_to_engine(pair, alone, tmp_path):
    pair(interrupted, 1, tmp_path, **FSDP, **SHALLOW)
    interrupted(2, tmp_path, **SHALLOW)
    pair(interrupted, 3, tmp_path, **zero(3), **SHALLOW)
    pair(run, tmp_path, **DDP, **SHALLOW)
    assert_same_training(tmp_path, alone(**SHALLOW))
    model, report = AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("engine", ["fsdp", "zero2-offload", "zero3"])
def test_a_resumed_bf16_run_with_dropout_is_bit_identical(pair, alone, tmp_path, engine):
    dropping = MODELS["bert"] | {"hidden_dropout_prob": 0.1, "num_hidden_layers": 1}
    settings = BRIEF | {"train__precision": "bf16", "model__config": dropping}
    pair(run, tmp_path / "whole", **EVERY[engine], **settings, **HALF_WAY)
    assert_resumes_exactly(pair, tmp_path / "whole", **EVERY[engine], **settings)
    assert column(tmp_path / "whole") == pytest.approx(column(alone(**settings)), abs=0.01)


def with_output_dtypes(out, **settings):
    seen = set()

    class Watch:
        def on_start(self, view):
            layer = view.model.bert.encoder.layer[0].intermediate.dense
            layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))

    run(out, hooks=[Watch()], **settings)
    return seen


@pytest.mark.parametrize(
    ("engine", "precision"),
    [("ddp", "bf16"), ("fsdp", "fp16"), ("zero1", "bf16"), ("zero2", "fp16"), ("zero3", "bf16")],
)
def test_mixed_precision_keeps_fp32_masters(pair, alone, tmp_path, engine, precision):
    """At this rate the whole run moves a weight by less than 16 bits can show."""
    settings = {"optim__lr": 2e-6, "train__steps": 4, "model__config__num_hidden_layers": 1}
    assert (
        pair(with_output_dtypes, tmp_path, **ENGINES[engine], **settings, train__precision=precision)
        == [{DTYPES[precision]}] * 2
    )
    ours, exact = weights(tmp_path), weights(alone(**settings))
    assert max((ours[name] - exact[name]).abs().max() for name in ours) < 1e-5
    assert (ours["bert.embeddings.LayerNorm.weight"] != 1).any()
    assert column(tmp_path, "train/grad_norm")[-1] == pytest.approx(
        column(alone(**settings), "train/grad_norm")[-1], 0.05
    )


def with_huge_loss_scale(out, **settings):
    """The last loss scale, and for each step that was taken the norm of the gradient that the optimizer got."""
    squares = Counter()

    class Watch:
        def on_start(self, view):
            def note(optimizer, *_):
                gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
                squares[view.step] += sum(local(each).square().sum().item() for each in gradients)

            view.optimizer.register_step_pre_hook(note)

        def on_step(self, view):
            """Keeps `view.step` up to date."""

    with mock.patch("pipeline.optim.guard.GuardState", partial(GuardState, loss_scale=2.0**20)):
        scale = probed(lambda live: live.accelerator.loss_scale, out, hooks=[Watch()], **settings)
    totals = torch.tensor(list(squares.values()))
    if settings["train__strategy"] != "ddp":  # each holds a part
        dist.all_reduce(totals)
    return scale, totals.sqrt().tolist()


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1", "zero2-offload", "zero3"])
def test_fp16_overflow_lowers_the_scale_and_a_hook_sees_unscaled_and_clipped_gradients(pair, tmp_path, engine):
    settings = {"train__precision": "fp16", "train__steps": 9, "optim__schedule": "constant", "optim__clip": 0.01}
    settings["model__config__num_hidden_layers"] = 1
    (scale, norms), second = pair(with_huge_loss_scale, tmp_path, **EVERY[engine], **settings)
    assert 2**10 < scale < 2**20 and (scale, norms) == second
    assert 0 < len(norms) < 9 and norms == pytest.approx([0.01] * len(norms), rel=1e-3)
    before, after = column(tmp_path, "eval/loss")
    assert after < before - 0.05


def count_reductions(out, memory_share, **settings):
    counts = Counter()

    def count(name, function, *args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    def train(live):
        if live.accelerator.name == "ddp":
            live.model.register_comm_hook(None, lambda state, bucket: count("buckets", allreduce_hook, state, bucket))
        loop.train(live)

    with ExitStack() as patches:
        reduce = partial(count, "units", _fsdp_param_group.foreach_reduce)
        patches.enter_context(mock.patch.object(_fsdp_param_group, "foreach_reduce", reduce))
        patches.enter_context(mock.patch.object(fsdp, "MEMORY_SHARE_FOR_WHOLE_GRADIENTS", memory_share))
        run(out, train__loop=train, **BRIEF, **settings)
    return counts


@pytest.mark.parametrize(
    ("settings", "memory_share", "per_step"),
    [(DDP, 0.1, {"buckets": 1}), (FSDP, 0.1, {"units": 3}), (HYBRID, 0, {"units": 6})],
)
def test_gradients_are_reduced_once_a_step_if_memory_allows(pair, alone, tmp_path, settings, memory_share, per_step):
    counts, _ = pair(count_reductions, tmp_path, memory_share, **settings)
    assert counts == {name: 4 * count for name, count in per_step.items()}
    assert_same_training(tmp_path, alone(**BRIEF))


@pytest.mark.parametrize("engine", ["fsdp", "zero3-offload"])
def test_one_process_can_use_a_sharding_engine(alone, tmp_path, capfd, engine):
    assert stopped_and_resumed(tmp_path, **EVERY[engine], **SHALLOW).startswith(NAMES[engine.partition("-")[0]])
    assert_same_training(tmp_path, alone(**SHALLOW))
    assert capfd.readouterr().out == ""


def test_the_users_deepspeed_file_is_in_force(pair, alone, tmp_path):
    own = {
        "stage": 3,
        "offload_param": {"device": "cpu"},
        "offload_optimizer": {"device": "cpu"},
        "sub_group_size": 3000,
    }
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": own, "train_batch_size": "auto", "wall_clock_breakdown": True}))
    settings = {"train__strategy": "deepspeed", "train__deepspeed__config": str(file)}
    assert pair(stopped_and_resumed, tmp_path / "run", **settings, **SHALLOW) == ["deepspeed ZeRO-3 with offload"] * 2
    assert_same_training(tmp_path / "run", alone(**SHALLOW))
    assert pair.stdout() == ""


def on_two_nodes(function, *args, **settings):
    with mock.patch.dict("os.environ", LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(dist.get_rank() % 2)):
        return function(*args, **settings)


def test_four_processes(alone, tmp_path, tmp_path_factory):
    """Hybrid sharding needs two of each kind of peer, and sums of more than two terms depend on their order."""
    team, muon = Team(4, tmp_path_factory), SHALLOW | {"optim__name": "muon"}
    try:
        team(run, tmp_path / "ddp", **SHALLOW, **HALF_WAY)
        assert_resumes_exactly(team, tmp_path / "ddp", **SHALLOW)
        names = team(on_two_nodes, stopped_and_resumed, tmp_path / "hybrid", **HYBRID, **muon)
    finally:
        team.close()
    assert names == ["hybrid fsdp, 2 replicas of 2 shards"] * 4
    assert len(checkpoints_in(tmp_path / "hybrid")[-1].tensor_files) == 2
    assert_same_training(tmp_path / "ddp", alone(**SHALLOW))
    assert_same_training(tmp_path / "hybrid", alone(**muon), 1e-4)
