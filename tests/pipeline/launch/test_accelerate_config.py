"""What `accelerate launch` is told is in force, or is refused by name."""

import json
import os
import sys
from functools import reduce
from types import SimpleNamespace

import psutil
import pytest
import yaml

from blocktrain import UserError
from pipeline.config.files import shipped
from pipeline.launch.accelerate_config import obeying_accelerate
from tests.helpers import column, load, tiny
from tests.pipeline.launch.real import Started, free_port, with_forks

CONFIGS = shipped("configs") / "accelerate"
LAUNCH = ["-m", "accelerate.commands.launch"]
FSDP = {"ACCELERATE_USE_FSDP": "true"}
ZERO = {"ACCELERATE_USE_DEEPSPEED": "true"}
PROBE = """
import json
import torch
from pipeline.system.parameters import local

class Probe:
    def on_start(self, run):
        layer = run.model.bert.encoder.layer[0].intermediate.dense
        layer.register_forward_hook(lambda _, __, output: setattr(self, "dtype", output.dtype))

    def on_end(self, run):
        held = [local(getattr(each, "ds_tensor", each)).numel() for each in run.model.parameters()]
        whole = [getattr(each, "ds_numel", each.numel()) for each in run.model.parameters()]
        moments = [local(state["exp_avg"]).numel() for state in run.optimizer.state.values()]
        shares = [round(sum(each) / sum(whole), 1) for each in (held, moments)]
        if run.is_main:
            print(json.dumps([run.accelerator.name, run.accelerator.num_processes, str(self.dtype), *shares]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine", "weights", "moments"),
    [
        ("ddp", "ddp", 1, 1),
        ("fsdp", "fsdp", 0.5, 0.5),
        ("zero2", "deepspeed ZeRO-2", 1, 0.5),
        ("zero3", "deepspeed ZeRO-3 with offload", 0.5, 0.5),
    ],
)
def test_a_shipped_config_is_in_force(tmp_path, forks, uninterrupted, name, engine, weights, moments):
    (tmp_path / "probe.py").write_text(PROBE)
    config = tiny("run", train__precision="auto", train__fast_head=False, hooks=["probe.py:Probe"])
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    launch = [*LAUNCH, "--config_file", CONFIGS / f"{name}.yaml", f"--main_process_port={free_port()}", "--no_python"]
    started = Started(tmp_path, ["python", *launch, "pretrain", "run.yaml"], with_forks(forks), forked=False)
    assert started.wait() == 0, started.stderr
    (said,) = (line for line in started.stdout.splitlines() if line.startswith('["'))
    assert json.loads(said) == [engine, 2, "torch.bfloat16", weights, moments]
    assert column(tmp_path / "run") == pytest.approx(column(uninterrupted), abs=0.02)


def filled(monkeypatch, variables, **settings):
    monkeypatch.setattr(os, "environ", os.environ | {"RANK": "0", "WORLD_SIZE": "2"} | variables)
    with obeying_accelerate(load(tiny("run", **{"train__precision": "auto"} | settings))) as config:
        assert not {*FSDP, *ZERO} & os.environ.keys()
    assert variables.items() <= os.environ.items(), "they are back, for a second run"
    return config


@pytest.mark.parametrize(
    ("variables", "setting", "value"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "precision", "fp16"),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, "precision", "auto"),  # the launcher's default
        (FSDP | {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}, "fsdp.sharding", "hybrid"),
        (FSDP | {"FSDP_ACTIVATION_CHECKPOINTING": "true"}, "gradient_checkpointing", True),
        (ZERO | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"}, "deepspeed.stage", 1),
        (ZERO | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, "deepspeed.offload_parameters", True),
        (ZERO | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "Own.json"}, "deepspeed.config", "Own.json"),
        (ZERO | {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}, "micro_batch_size", 2),
    ],
)
def test_it_fills_what_is_auto(monkeypatch, variables, setting, value):
    assert reduce(getattr, setting.split("."), filled(monkeypatch, variables).train) == value


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, {"train__precision": "fp32"}, "mixed_precision: bf16.*has fp32"),
        (FSDP, {"train__strategy": "ddp"}, "FSDP, which means train.strategy=fsdp, but the config has ddp"),
        ({"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, {"train__deepspeed__stage": 2}, "zero_stage: 3"),
        (
            {"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "none"},
            {"train__deepspeed__offload": True},
            "device: none",
        ),
        ({"ACCELERATE_GRADIENT_CLIPPING": "0.3"}, {}, "gradient_clipping: 0.3.*optim.clip"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, {}, "train.compile=True, but the config has False"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "mixed_precision: fp8, which blocktrain cannot honour"),
        ({"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "nvme"}, {}, "offload_optimizer_device: nvme"),
        ({"FSDP_OFFLOAD_PARAMS": "true"}, {}, "fsdp_offload_params: true"),
        ({"FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP"}, {}, "fsdp_sharding_strategy: shard_grad_op"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "MEGATRON_LM"),
    ],
)
def test_a_conflict_or_what_cannot_be_done_is_refused_by_name(monkeypatch, variables, settings, message):
    with pytest.raises(UserError, match=message):
        filled(monkeypatch, variables, **settings)


FSDP_1 = FSDP | {"FSDP_VERSION": "1", "FSDP_SHARDING_STRATEGY": "FULL_SHARD"}


@pytest.mark.parametrize(
    ("content", "flags", "variables", "precision", "sharding"),
    [
        ("num_processes: 2", [], {}, "auto", "auto"),
        ("mixed_precision: null", [], {}, "auto", "auto"),
        ("mixed_precision: 'no'", [], {}, "fp32", "auto"),
        ("num_processes: 2", ["--mixed-precision", "no"], {}, "fp32", "auto"),
        ("fsdp_config: {fsdp_version: 1}", [], FSDP_1, "auto", "auto"),
        ("fsdp_config: {fsdp_sharding_strategy: FULL_SHARD}", [], FSDP_1, "auto", "full"),
    ],
)
def test_a_default_of_the_launcher_counts_only_if_it_was_asked_for(
    tmp_path, monkeypatch, content, flags, variables, precision, sharding
):
    (tmp_path / "own.yaml").write_text(content)
    words = ["python", "accelerate", "launch", "--config_file", "own.yaml", *flags, "--no_python", "pretrain"]
    launcher = SimpleNamespace(cmdline=lambda: words, cwd=lambda: tmp_path)
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [launcher])
    train = filled(monkeypatch, variables | {"ACCELERATE_MIXED_PRECISION": "no"}).train
    assert (train.precision, train.fsdp.sharding) == (precision, sharding)


@pytest.mark.slow
def test_no_mixed_precision_counts_where_a_file_says_it(tmp_path):
    (tmp_path / "own.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: 'no'\n")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--quiet", "--config_file=own.yaml", "--no_python"]
    started = Started(tmp_path, [*launch, "pretrain", "--out=run", "--train.precision=bf16"], forked=False)
    assert started.wait() != 0
    assert "mixed_precision: no, which means train.precision=fp32, but the config has bf16" in started.stderr
