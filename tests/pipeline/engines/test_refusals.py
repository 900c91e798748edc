"""What an engine cannot do is refused before anything is trained, with the alternative."""

import json
import re
from unittest import mock

import pytest

from data_prep.common.errors import UserError
from pipeline.config.settled import Execution, Speedups
from pipeline.engines.deepspeed_settings import engine_settings
from pipeline.training.settling import memory
from pipeline.training.settling.settle import settle_strategy
from tests.helpers import SHAPE, load, run, tiny
from tests.pipeline.engines.cases import FSDP, zero

DEEPSPEED = {"train__strategy": "deepspeed"}
DROPS_LAYERS = {"model__config": SHAPE | {"ffn_dim": 32, "word_embed_proj_dim": 32, "layerdrop": 0.1}}
EXPERTS = {"model__config": {"d_model": 8, "d_ff": 8, "num_heads": 1, "d_kv": 8}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("bert", zero(1) | {"optim__name": "muon"}, "cannot run muon.*train.strategy=fsdp"),
        ("t5", zero(3) | {"optim__name": "adafactor"}, "cannot run adafactor.*train.strategy=fsdp"),
        ("bert", zero(2) | {"optim__name": lambda groups, lr: None}, "cannot run your own optimizer"),
        ("bert", zero(2, offload=True) | {"optim__name": "adamw_8bit"}, "Use optim.name=adamw, or"),
        ("opt", FSDP | DROPS_LAYERS, "Set model.config.layerdrop=0"),
        ("opt", zero(2) | DROPS_LAYERS, "Set model.config.layerdrop=0"),
        (
            "switch_transformers",
            zero(2) | EXPERTS | {"model__config__router_aux_loss_coef": 0.0},
            "experts idle. Use train.strategy=ddp",
        ),
    ],
)
def test_combinations(tmp_path, model, settings, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, model, **settings, train__micro_batch_size=8, train__fast_head=False)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"optim__name": "adamw_8bit"}, "bitsandbytes"),
        (zero(2) | {"optim__name": "adamw_8bit"}, "bitsandbytes"),
        (FSDP | {"optim__name": "adamw_8bit"}, "torchao"),
        (zero(2), "deepspeed"),
    ],
)
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, settings, package):
    monkeypatch.setattr("pipeline.system.notices.find_spec", lambda name: name != package)
    with pytest.raises(UserError, match=re.escape(f"pip install 'blocktrain[{package}]'")):
        run(tmp_path, **settings)


def with_file(tmp_path, content):
    (file := tmp_path / "own.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return DEEPSPEED | {"train__deepspeed__config": str(file), "train__micro_batch_size": 4, "train__fast_head": False}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ({"train_batch_size": 16}, {}, "train_batch_size is 16, but train.batch_size is 8"),
        ({"train_micro_batch_size_per_gpu": 1}, {}, "train.micro_batch_size is 4"),
        ({"gradient_accumulation_steps": 3}, {}, "gradient_accumulation_steps is 3, .* is 2"),
        ({"gradient_clipping": 0.5}, {}, "optim.clip is 1.0"),
        ({"bf16": {"enabled": True}}, {}, 'bf16.enabled is true, but train.precision is "fp32"'),
        ({"fp16": {"loss_scale": 128}}, {"train__precision": "fp16"}, "fp16.loss_scale cannot be followed"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type .* optim.name"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, {}, "optimizer.params.lr is 0.5, but optim.lr"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "scheduler.type cannot be followed: optim.schedule"),
        ({"zero_optimization": {"stage": 3}}, zero(2), "stage is 3, but train.deepspeed.stage is 2"),
        ({"zero_optimization": {"stage": 0}}, {}, "use train.strategy=ddp"),
        ({"zero_optimization": {"offload_optimizer": {"device": "none"}}}, zero(2, True), "train.deepspeed.offload"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, {}, 'device must be "cpu" or "none"'),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, {}, "offload_param needs stage 3"),
        ({"zero_optimization": {"overlap_com": True}}, {}, "zero_optimization.overlap_com is not supported"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, {}, "Cannot apply train.deepspeed.*reduce_bucket_size"),
        ({"zero_optimization": 3}, {}, "zero_optimization is not supported"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "tensor_parallel.autotp_size is not supported"),
        ("{,}", {}, "own.json, as JSON.*line 1"),
        ("[]", {}, "must hold a JSON object"),
    ],
)
def test_conflicts_in_a_deepspeed_file_are_named(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", **with_file(tmp_path, content) | settings)


def test_a_file_written_for_trainer_is_accepted(tmp_path):
    content = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": 1e-8}},
        "zero_optimization": {"stage": 3, "overlap_comm": False, "reduce_bucket_size": "auto", "sub_group_size": 1e9},
        "gradient_clipping": 1,
        "train_batch_size": "auto",
        "steps_per_print": 7,
    }
    config = load(tiny(tmp_path, **with_file(tmp_path, content), train__precision="bf16"))
    execution = Execution(8, 4, "bf16", Speedups(), settle_strategy(config.train))
    settings = engine_settings(execution, config.optim, 2)
    assert settings["zero_optimization"].items() >= {"stage": 3, "overlap_comm": False, "sub_group_size": 1e9}.items()
    assert (settings["steps_per_print"], settings["bf16"], settings["gradient_clipping"]) == (7, {"enabled": True}, 0)


@pytest.mark.parametrize(("free", "warned"), [(1e5, True), (1e9, False)])
def test_auto_suggests_fsdp_when_the_model_will_not_fit(tmp_path, capsys, free, warned):
    with mock.patch.object(memory, "free_memory", return_value=free):
        run(tmp_path, train__steps=1, train__micro_batch_size=8)
    assert bool(re.search("unlikely to fit.*train.strategy=fsdp", capsys.readouterr().err)) == warned
