"""`pretrain export --average`"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from tests.helpers import CORPUS, command, run
from tests.pipeline.model.test_partial_training import LORA, logits, starting_from, with_adapter

pytestmark = pytest.mark.slow

EACH_STEP = {"checkpoint__every": 1, "checkpoint__keep": 3, "train__steps": 5, "optim__schedule": "constant"}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """Steps 3, 4 and 5, and the pinned 1."""
    out = tmp_path_factory.mktemp("kept")
    run(out, "gpt2", **EACH_STEP, checkpoint__pin=[1], optim__lr=1e-2)
    return out


def exported(out, to, *words):
    assert command("export", out, "--out", to, *words) == 0
    return load_file(to / "model.safetensors")


def assert_is_mean(average, out, folder, steps):
    separate = [exported(out, folder / str(step), "--step", step) for step in steps]
    assert average.keys() == separate[0].keys()
    assert max((average[name] - separate[-1][name]).abs().max() for name in average) > 1e-3
    for name, tensor in average.items():
        mean = torch.stack([each[name].double() for each in separate]).mean(dim=0)
        assert torch.allclose(tensor.double(), mean, atol=2e-7, rtol=0), name


def test_an_average_is_the_mean_of_the_separate_exports(kept, tmp_path, capsys):
    average = exported(kept, tmp_path / "mean", "--average", 3)
    assert capsys.readouterr().err.strip() == "Averaging steps 3, 4 and 5."
    assert_is_mean(average, kept, tmp_path, [3, 4, 5])
    narrow = exported(kept, tmp_path / "narrow", "--average", 3, "--dtype", "bf16")
    assert all(torch.equal(narrow[name], average[name].bfloat16()) for name in average)  # rounded once
    assert_is_mean(exported(kept, tmp_path / "early", "--average", 2, "--step", 4), kept, tmp_path / "e", [3, 4])

    card, last = ((tmp_path / name / "README.md").read_text() for name in ("mean", "5"))
    assert "average of the checkpoints of steps 3, 4, 5" in card
    assert "eval/loss" in last
    assert "eval/loss" not in card


def test_eval_takes_the_average(kept, capsys):
    assert command("export", kept, "--average", 2) == 0
    folder = kept / "exports" / "step-5-average-2-fp32"
    assert capsys.readouterr().out.strip() == str(folder)
    losses = []
    data = [f"--data.path={CORPUS}", "--data.block_size=32", "--eval.max_blocks=12", "--train.precision=fp32"]
    for words in ([kept], [folder], [f"--model.name={folder}", *data]):
        assert command("eval", *words, "--json") == 0
        losses.append(json.loads(capsys.readouterr().out)["eval/loss"])
    assert losses[1] == pytest.approx(losses[2], abs=1e-5)
    assert 1e-3 < abs(losses[0] - losses[1]) < 0.5


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of the peak")
def test_an_average_takes_under_two_copies_of_the_weights(tmp_path):
    shape = {"n_embd": 256, "n_layer": 16, "n_head": 2}
    settings = EACH_STEP | {"train__steps": 3, "train__batch_size": 1, "eval__max_blocks": 1}
    result = run(tmp_path, "gpt2", **settings, model__config=shape, model__freeze=[r"\.h\."])
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    assert command("export", tmp_path, "--average", 3) == 0
    assert resident("VmHWM") - before < 2 * (result.model / "model.safetensors").stat().st_size


def test_lora_averages_the_merged_weights_and_joins_the_adapters(pretrained, tmp_path):
    base, out = pretrained("gpt2"), tmp_path / "run"
    run(out, **starting_from(base, **EACH_STEP, **LORA, model__lora__also_train=["ln_f", r"c_fc\.bias"]))
    average = exported(out, tmp_path / "mean", "--average", 3)
    assert_is_mean(average, out, tmp_path, [3, 4, 5])
    frozen = "transformer.wte.weight"
    assert torch.equal(average[frozen], load_file(base / "model.safetensors")[frozen])
    auto = tf.AutoModelForCausalLM
    merged = auto.from_pretrained(tmp_path / "mean")
    assert (logits(with_adapter(auto, tmp_path / "mean")) - logits(merged)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--average", 5], "1, 3, 4, 5. Average fewer, or train with checkpoint.keep=5"),
        (["--average", 3, "--step", 3], "1, 3. Average fewer"),
        (["--average", 0], "at least 1"),
    ],
)
def test_too_few_checkpoints_are_refused(kept, tmp_path, capsys, words, message):
    assert command("export", kept, "--out", tmp_path / "mean", *words) != 0
    assert message in capsys.readouterr().err
    assert not (tmp_path / "mean").exists()


def first_is_best(view):
    return {"eval/lateness": view.step}


def test_only_recent_and_pinned_steps_of_the_run_itself_are_averaged(kept, tmp_path, capsys):
    def averaged(out, count):
        capsys.readouterr()
        return command("export", out, "--average", count), capsys.readouterr().err

    assert averaged(kept, 4) == (0, "Averaging steps 1, 3, 4 and 5.\n")
    best = {"eval__every": 1, "eval__metrics": [first_is_best], "eval__best_metric": "eval/lateness"}
    run(tmp_path / "best", "gpt2", **EACH_STEP, **best)
    exit_status, said = averaged(tmp_path / "best", 4)
    assert exit_status == 2 and "these steps are kept: 3, 4, 5." in said  # and step 1, as the best
    run(tmp_path / "branch", "gpt2", **EACH_STEP | {"train__steps": 7}, train__branch_from=str(kept))
    assert [averaged(tmp_path / "branch", count)[0] for count in (3, 2)] == [2, 0]

    fourth = "checkpoints/step-00000004"
    mixed = shutil.copytree(kept, tmp_path / "mixed")
    shutil.copytree(tmp_path / "best" / fourth, mixed / fourth, dirs_exist_ok=True)
    assert command("export", mixed, "--average", 2) != 0
    assert "is of another run" in capsys.readouterr().err
    with (tmp_path / "best" / fourth / "tensors-00000.safetensors").open("r+b") as file:
        file.seek(-2000, 2)
        file.write(b"damage")
    assert command("export", tmp_path / "best", "--average", 2) != 0
    assert "step-00000004 is damaged" in capsys.readouterr().err
