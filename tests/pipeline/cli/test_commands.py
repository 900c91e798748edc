import json

import pytest

from data_prep import cli as prep
from data_prep.common.version import VERSION
from pipeline import cli as pretrain
from pipeline.cli import finetune
from tests.helpers import CORPUS, command, run


@pytest.mark.parametrize("program", [prep, pretrain, finetune])
def test_each_command_tells_its_version(capsys, program):
    assert command("--version", program=program) == 0
    assert capsys.readouterr().out == f"blocktrain {VERSION}\n"


def test_eval_takes_a_run_folder_also_a_moved_one(tmp_path, capsys):
    loss = run(tmp_path / "run").metrics["eval/loss"]
    assert command("eval", (tmp_path / "run").rename(tmp_path / "$moved"), "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(loss)


def evaluated(capsys, *words):
    capsys.readouterr()
    assert command("eval", *words, "--json") == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)["eval/loss"]


@pytest.mark.slow
def test_eval_takes_an_export_with_the_settings_of_its_run(tmp_path, capsys):
    result = run(out := tmp_path / "run", checkpoint__pin=[3], eval__every=3, eval__mask_rate=0.3)
    assert command("export", out, "--step=3") == 0
    (earlier,) = (out / "exports").glob("step*")
    assert evaluated(capsys, result.model) == pytest.approx(result.metrics["eval/loss"], abs=1e-6)
    assert evaluated(capsys, earlier) == pytest.approx(result.history[3]["eval/loss"], abs=1e-6)
    other = evaluated(capsys, result.model, "--eval.mask_rate=0.15")
    assert other != pytest.approx(result.metrics["eval/loss"], abs=1e-6)

    moved = result.model.rename(tmp_path / "elsewhere")
    data = [f"--data.path={CORPUS}", "--data.block_size=32", "--eval.max_blocks=12", "--train.precision=fp32"]
    assert evaluated(capsys, moved, *data) == pytest.approx(other, abs=1e-6)
    mistakes = {
        "No corpus is given": [moved],
        "is the model to evaluate": [earlier, "--model.type=bert"],
        "is a checkpoint": [out / "checkpoints" / "step-00000003"],
    }
    for message, words in mistakes.items():
        assert command("eval", *words) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_eval_takes_an_average_and_an_adapter(tmp_path, capsys, pretrained):
    base = {"model__type": None, "model__config": {}, "model__name": str(pretrained("bert"))}
    result = run(out := tmp_path / "run", **base, model__lora__rank=2, optim__lr=3e-2, checkpoint__every=3)
    last = result.metrics["eval/loss"]
    assert evaluated(capsys, result.model) == pytest.approx(last, abs=1e-5)
    assert evaluated(capsys, result.model / "adapter") == pytest.approx(last, abs=1e-5)
    assert command("export", out, "--average=2") == 0
    (average,) = (out / "exports").glob("[!.]*")
    assert 1e-4 < abs(evaluated(capsys, average) - last) < 0.1


GATE = """
import torch

def add(model):
    model.gate = torch.nn.Parameter(torch.ones(32))
    model.bert.encoder.register_forward_pre_hook(lambda _, inputs: (inputs[0] * model.gate, *inputs[1:]))
    return model
"""


def test_eval_of_an_export_keeps_what_a_transform_has_learnt(tmp_path, capsys):
    (tmp_path / "gate.py").write_text(GATE)
    result = run(tmp_path / "run", model__transform=f"{tmp_path}/gate.py:add", optim__lr=3e-2)
    assert evaluated(capsys, result.model) == pytest.approx(result.metrics["eval/loss"], abs=1e-6)
    assert command("eval", result.model, "--model.transform=null") == 2
