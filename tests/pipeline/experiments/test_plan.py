"""`pretrain plan`, measured and for hardware that is not here. benchmarks/memory.py holds it against real runs."""

import json
from pathlib import Path

import pytest

from pipeline.experiments import dry_runs
from pipeline.experiments.dry_runs import plan_elsewhere
from pipeline.experiments.estimates import named_machine
from tests.helpers import CORPUS, column, command, files, flags, load, status, tiny, weights

PHASES = [{"at": 3, "data": {"block_size": 128}, "train": {"batch_size": 4}}]
BRIEF = {"model__config__num_hidden_layers": 1, "train__steps": 3, "eval__max_blocks": 1}
LLAMA = ["llama-1b-fsdp", f"--data.path={CORPUS}", "--data.block_size=2048", "--model.config.vocab_size=32000"]


def estimated(gpus, model="bert", **settings):
    one_layer = {"model__config__num_hidden_layers": 1, "train__precision": "auto"}
    return plan_elsewhere(load(tiny("run", model, **one_layer | settings)), 1, gpus, 0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"phases": PHASES},
        {"model": "t5", "optim__name": "muon", "model__config__num_decoder_layers": 1} | BRIEF,
        {"model": "llama", "model__freeze": ["embed", "mlp"]} | BRIEF,
    ],
)
def test_both_plans_foretell_the_run_and_write_nothing(tmp_path, capsys, alone, settings):
    out = alone(**settings)
    words = flags(tiny(tmp_path / "runs" / "first", **settings, log__trackers=["wandb"], log__profile_steps=1))
    plans = []
    for options in (["--nodes=1"], []):
        assert command("plan", *words, *options, "--json") == 0
        printed = capsys.readouterr()
        assert "cannot be traced" not in printed.err
        plans.append(json.loads(printed.out))
    assert not any(tmp_path.iterdir())

    stored = sum(file.stat().st_size for file in max(out.glob("checkpoints/*")).glob("*.safetensors"))
    for plan in plans:
        assert plan["parameters"] == sum(each.numel() for each in weights(out).values())
        assert plan["tokens"] == column(out, "train/tokens")[-1]
        assert plan["passes"] == {"corpus-v1": pytest.approx(column(out, "train/epochs")[-1], rel=0.1)}
        assert plan["phases"] == status(out)["phases"]
        assert plan["micro_batch_size"] == status(out)["record"]["choices"]["micro_batch_size"]
        assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.1)  # headers are not counted
    estimate, measured = plans
    assert estimate["passes"] == measured["passes"]
    assert estimate["checkpoint_bytes"] == pytest.approx(measured["checkpoint_bytes"], rel=0.01)
    assert 3600 * measured["hours"] > 0.6 * measured["tokens"] / measured["tokens_per_s"] > 0


def test_a_plan_leaves_a_run_in_its_out_alone_and_warns_of_a_full_disk(uninterrupted, capsys, monkeypatch):
    monkeypatch.setattr(dry_runs, "ENOUGH_S", 0)
    before = files(uninterrupted)
    assert command("plan", *flags(tiny(uninterrupted, checkpoint__keep=10**12))) == 0
    printed = capsys.readouterr()
    assert f"{status(uninterrupted)['setup']['parameters']:,}" in printed.out and "tokens/s" in printed.out
    assert "will not fit on this disk" in printed.err
    assert files(uninterrupted) == before


def test_memory_is_the_largest_phases_and_hours_are_summed():
    phased = estimated("a100:1", eval__max_blocks=1, phases=PHASES)
    short = estimated("a100:1", eval__max_blocks=1, train__steps=3)
    long = estimated("a100:1", eval__max_blocks=1, train__steps=3, data__block_size=128, train__batch_size=4)
    assert phased["peak_memory_bytes"] == long["peak_memory_bytes"] > short["peak_memory_bytes"]
    assert phased["hours"] == pytest.approx(short["hours"] + long["hours"], rel=0.05)


def test_a_checkpoint_has_optimizer_state_only_for_what_is_trained():
    plan = estimated("h100:1", "llama", model__lora__rank=1, train__strategy="deepspeed")
    assert plan["trained_parameters"] < plan["parameters"] / 10
    assert plan["checkpoint_bytes"] == 4 * plan["parameters"] + 8 * plan["trained_parameters"]


def test_a_model_that_cannot_be_traced_or_held_is_estimated_and_says_so(tmp_path, capsys):
    config = tiny(tmp_path, "mixtral", model__config__intermediate_size=2**22, model__freeze="embed", phases=PHASES)
    assert command("plan", *flags(config), "--gpus=t4:1") == 0
    printed = capsys.readouterr()
    assert all(part in printed.out for part in ("GPU memory  about", "are trained", "phase 2", "micro-batches of 1"))
    assert "rule of thumb" in printed.err and "Traceback" not in printed.err
    assert "unlikely to fit on these GPUs" in printed.err


@pytest.mark.parametrize(
    "gpus, gigabytes, teraflops, has_bf16",
    [
        ("a100:8", 40, 312, True),
        ("NVIDIA_A100-SXM4-80GB:8", 80, 312, True),
        ("h100_pcie:8", 80, 756, True),
        ("geforce_rtx_4090:8", 24, 165, True),
        ("v100-32g:8", 32, 125, False),
        ("tesla_v100s-pcie-32gb:8", 32, 0, False),
        ("nvidia_gh200_480gb:8", 96, 989, True),
        ("nvidia_gh200_144g_hbm3e:8", 144, 989, True),
        ("p100:8", 12, 0, False),
        ("a100_3g.20gb:8", 20, 0, True),
        ("ours-48gb:8", 48, 0, True),
        ("8", 0, 0, True),
    ],
)
def test_gpus_by_the_names_that_clusters_give_them(gpus, gigabytes, teraflops, has_bf16):
    machine = named_machine(load({}), 2, gpus)
    assert (machine.room or 0, machine.peak_rate or 0) == (gigabytes * 1e9, teraflops * 1e12)
    assert (machine.count, machine.device.type, machine.has_bf16) == (16, "cuda", has_bf16)


@pytest.mark.parametrize(
    "options, message",
    [
        (["--gpus=a100"], "Give the number on each node"),
        (["--gpus=p100:1", "--train.precision=bf16"], "P100 has no bf16"),
        (["--gpus=t4:1", "--utilisation=40"], "is not a share"),
        (["--gpus=t4:1", "--utilisation=half"], "is not a share"),
        (["--utilisation=30%"], "is for an estimate"),
        (["--nodes=1", "--model.freeze=nothing"], "matches no parameter"),
    ],
)
def test_mistakes(tmp_path, capsys, options, message):
    assert command("plan", *flags(tiny(tmp_path)), *options) == 2
    assert message in capsys.readouterr().err


def test_a_plain_plan_does_not_build_a_model_that_cannot_fit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(dry_runs, "assemble", None)
    huge = {"model__config__hidden_size": 2**16, "model__config__num_attention_heads": 512}
    assert command("plan", *flags(tiny(tmp_path, **huge))) == 1
    message = capsys.readouterr().err
    assert "This model has 38," in message and "--nodes 2 --gpus a100:8" in message


def peak_kilobytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


@pytest.mark.slow
def test_a_billion_parameters_are_planned_without_their_memory(capsys):
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    before = peak_kilobytes()
    assert command("plan", *LLAMA, "--nodes", "2", "--gpus", "a100:8", "--json") == 0
    assert peak_kilobytes() - before < 200_000
    printed = capsys.readouterr()
    plan = json.loads(printed.out)
    assert plan["parameters"] == 1_100_048_384  # TinyLlama's
    assert (plan["micro_batch_size"], round(plan["peak_memory_bytes"] / 1e9)) == (3, 26)  # as in the manual
    # The usual rule: 6 FLOPs a parameter and token, but for the input embeddings, and 9% for attention.
    assert plan["hours"] == pytest.approx(6.8e9 * plan["tokens"] / (16 * 312e12 * 0.4) / 3600, rel=0.05)
    assert "repeating a small corpus" in printed.err and "cannot be traced" not in printed.err
