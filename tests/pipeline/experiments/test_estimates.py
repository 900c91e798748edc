"""`pretrain plan` for hardware that is not here. benchmarks/memory.py holds its memory against real runs."""

import json
import subprocess
import sys

import pytest
import torch

from pipeline.config.settled import Execution, Speedups, Strategy
from pipeline.experiments import dry_runs
from pipeline.experiments.footprint import Footprint, weightless_model
from pipeline.experiments.machines import Machines
from pipeline.launch.processes import Processes
from pipeline.model.build import build_model
from pipeline.model.scorer import Scorer
from pipeline.pretraining.task import pretraining_task
from pipeline.training.memory import Memory
from tests.helpers import CORPUS, column, command, flags, load, run, tiny, weights

pytestmark = pytest.mark.slow

PHASES = [{"at": 3, "data": {"block_size": 128}, "train": {"batch_size": 4}}]
LLAMA = ["llama-1b-fsdp", f"--data.path={CORPUS}", "--data.block_size=2048", "--model.config.vocab_size=32000"]


@pytest.fixture
def planned(tmp_path, capsys):
    def plan(*options, model="bert", **settings):
        capsys.readouterr()
        assert command("plan", *flags(tiny(tmp_path / "run", model, **settings)), *options, "--json") == 0
        printed = capsys.readouterr()
        assert "cannot be traced" not in printed.err
        return json.loads(printed.out)

    return plan


@pytest.mark.parametrize(
    "settings",
    [
        {"phases": PHASES},
        {"model": "t5", "optim__name": "muon"},
        {"model": "llama", "model__freeze": ["embed", r"layers\.0\."]},
    ],
)
def test_both_plans_foretell_the_run(tmp_path, planned, monkeypatch, settings):
    monkeypatch.setattr(dry_runs, "MOST_TIMED", 1)
    plans = [planned("--nodes=1", **settings), planned(**settings)]
    assert not any(tmp_path.iterdir())
    run(out := tmp_path / "run", **settings)
    stored = sum(file.stat().st_size for file in max(out.glob("checkpoints/*")).glob("*.safetensors"))
    for plan in plans:
        assert plan["parameters"] == sum(each.numel() for each in weights(out).values())
        assert plan["tokens"] == column(out, "train/tokens")[-1]
        assert plan["phases"] == json.loads((out / "run.json").read_text())["phases"]
        assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.1)  # headers are not counted
    assert plans[0]["passes"] == plans[1]["passes"]
    assert plans[0]["checkpoint_bytes"] == pytest.approx(plans[1]["checkpoint_bytes"], rel=0.01)


def test_memory_is_the_largest_phases_and_hours_are_summed(planned):
    def plan(**settings):
        return planned("--gpus=a100:1", train__precision="auto", eval__max_blocks=1, **settings)

    phased = plan(phases=PHASES)
    short, long = plan(train__steps=3), plan(train__steps=3, data__block_size=128, train__batch_size=4)
    assert phased["peak_memory_bytes"] == long["peak_memory_bytes"] > short["peak_memory_bytes"]
    assert phased["hours"] == pytest.approx(short["hours"] + long["hours"], rel=0.05)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_frozen_weights_have_no_gradient_and_no_optimizer_state(planned, strategy):
    def plan(**settings):
        wide = {"model__config__hidden_size": 1024, "train__micro_batch_size": 1, "data__block_size": 8}
        return planned(
            "--gpus=h100:1", model="llama", train__strategy=strategy, train__precision="bf16", **wide, **settings
        )

    full, adapted = plan(), plan(model__lora__rank=1)
    assert adapted["trained_parameters"] < adapted["parameters"] / 100
    assert full["checkpoint_bytes"] == 12 * full["parameters"]
    assert adapted["checkpoint_bytes"] == 4 * adapted["parameters"] + 8 * adapted["trained_parameters"]
    assert full["peak_memory_bytes"] - adapted["peak_memory_bytes"] > 8 * full["parameters"]


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama", "gpt2", "t5"])
def test_the_trace_finds_what_autograd_really_keeps(tmp_path, name):
    config = load(tiny(tmp_path, name))
    task = pretraining_task(config)
    execution = Execution(8, 8, "bf16", Speedups(fast_head=True), Strategy())
    row = task.validation[0].rows.arrays([0])
    footprint = Footprint(Memory(weightless_model(task.model), task, execution, config.optim, Processes()), row, True)
    real = Scorer(build_model(task.model)[0], task.scoring, execution.speedups, "bf16").train()
    assert footprint._kept_for_a_row == pytest.approx(
        footprint._kept_by(real, 8) - footprint._kept_by(real, 7), rel=0.02
    )


def test_a_model_that_cannot_be_traced_is_estimated_and_says_so(tmp_path, capsys):
    assert command("plan", *flags(tiny(tmp_path, "mixtral")), "--gpus=t4:1") == 0
    printed = capsys.readouterr()
    assert "GPU memory  about" in printed.out and "rule of thumb" in printed.err and "Traceback" not in printed.err


@pytest.mark.parametrize(
    "gpus, gigabytes, teraflops",
    [
        ("a100:8", 40, 312),
        ("NVIDIA_A100-SXM4-80GB:8", 80, 312),
        ("h100_pcie:8", 80, 756),
        ("geforce_rtx_4090:8", 24, 165),
        ("v100-32g:8", 32, 125),
        ("a100_3g.20gb:8", 20, 0),
        ("ours-48gb:8", 48, 0),
        ("8", 0, 0),
    ],
)
def test_gpus_by_the_names_that_clusters_give_them(gpus, gigabytes, teraflops):
    machines = Machines.named(load({}), 2, gpus)
    assert (machines.room or 0, machines.rate or 0) == (gigabytes * 1e9, teraflops * 1e12)
    assert (machines.processes().count, machines.device) == (16, torch.device("cuda"))


@pytest.mark.parametrize(
    "options, message",
    [
        (["--gpus=a100"], "Give the number on each node"),
        (["--gpus=t4:1", "--train.precision=bf16"], "has no bf16"),
        (["--gpus=t4:1", "--utilisation=40"], "is not a share"),
        (["--utilisation=0.3"], "is for an estimate"),
        (["--nodes=1", "--model.freeze=nothing"], "matches no parameter"),
    ],
)
def test_mistakes(tmp_path, capsys, options, message):
    assert command("plan", *flags(tiny(tmp_path)), *options) == 2
    assert message in capsys.readouterr().err


def test_a_plain_plan_does_not_build_a_model_that_cannot_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(dry_runs, "Training", None)
    huge = {"model__config__hidden_size": 2**16, "model__config__num_attention_heads": 512}
    assert command("plan", *flags(tiny(tmp_path, **huge))) == 1
    message = capsys.readouterr().err
    assert "This model has 38," in message and "--nodes 2 --gpus a100:8" in message


def test_a_billion_parameters_are_planned_in_under_a_gigabyte():
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    code = f"import sys; from pipeline.cli import main; main(sys.argv[1:]); {peak}"
    words = [sys.executable, "-c", code, "plan", *LLAMA, "--nodes", "2", "--gpus", "a100:8", "--json"]
    done = subprocess.run(words, cwd=CORPUS.parents[2], capture_output=True, text=True, check=True)
    plan, kilobytes = map(json.loads, done.stdout.splitlines())
    assert kilobytes < 10**9 / 1024
    assert plan["parameters"] == 1_100_048_384  # TinyLlama's
    assert plan["peak_memory_bytes"] < plan["device_memory_bytes"]
    # The usual rule: 6 FLOPs a parameter and token, but for the input embeddings, and 9% for attention.
    assert plan["hours"] == pytest.approx(6.8e9 * plan["tokens"] / (16 * 312e12 * 0.4) / 3600, rel=0.05)
    assert "repeating a small corpus" in done.stderr and "cannot be traced" not in done.stderr
