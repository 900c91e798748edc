"""Plug-ins with arguments, model objects and transforms, and the Python interface."""

import copy
import json
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoModelForMaskedLM, BertConfig, BertForMaskedLM

import blocktrain
import data_prep
from blocktrain import UserError
from tests.helpers import CORPUS, MODELS, StopAt, column, command, history, run, same_weights, tiny, weights

pytestmark = pytest.mark.slow

PLUGINS = """
import torch

class Note:
    def __init__(self, text):
        self.text = text

    def on_step(self, run):
        facts = len(self.text), len(run.tokenizer), run.config.train.micro_batch_size, run.accelerator.num_processes
        run.log(dict(zip(["text", "tokens", "rows", "processes"], facts)))

def constant(view, value):
    return {"constant": value}

class Tail:
    family = "mlm"

    def __init__(self, tokenizer, count):
        self.count = count

    def most_targets(self, block_size):
        return 4

    def collate(self, blocks, keys):
        labels = blocks.copy()
        labels[:, : -self.count] = -100
        return {"input_ids": blocks, "labels": labels}

def sgd(groups, lr, momentum):
    return torch.optim.SGD(groups, lr=lr, momentum=momentum)

def targets(view):
    return {"targets": len(view.targets)}
"""


def test_blocktrain_offers_every_public_name():
    assert all(getattr(blocktrain, name) is getattr(data_prep, name) for name in data_prep.__all__)
    assert all(getattr(blocktrain, name).__name__ == name for name in blocktrain.__all__)


def test_arguments_reach_every_plugin_and_the_saved_config_repeats_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(PLUGINS)
    settings = {
        "hooks": [{"name": "own.py:Note", "args": {"text": "$HOME"}}],
        "log__metrics": [{"name": "own.py:constant", "args": {"value": 7}}, "own.py:targets"],
        "objective": {"name": "own.py:Tail", "args": {"count": 3}},
        "optim": {"name": "own.py:sgd", "args": {"momentum": 0.5}},
        "log__every": 4,
    }
    run("run", **settings | {"hooks": [*settings["hooks"], StopAt(2)]})
    saved = Path("run/config.yaml").read_text()
    with pytest.raises(UserError, match=r"optim\.args\.momentum: was 0.5, is now 0"):
        run("run", **settings, optim__args__momentum=0)
    Path("again.yaml").write_text(saved.replace('- "tests.helpers:StopAt"\n', ""))
    assert command("again.yaml") == 0
    assert column("run", "text") == [5] * 6, "every step's, whatever log.every is"
    expected = {"tokens": 512, "rows": 8, "processes": 1, "constant": 7, "targets": 8 * 3}
    assert expected.items() <= history("run")[-1].items()
    with pytest.raises(UserError, match="at most the 4 targets a row"):
        run("more", **settings, objective__args__count=5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hooks": [{"name": StopAt, "arguments": {}}]}, "hooks takes file.py:name or"),
        ({"hooks": [{"name": StopAt, "args": {"stop": 1}}]}, "StopAt failed.*'stop'"),
        ({"hooks": [{"name": StopAt(1), "args": {"step": 1}}]}, "is not a class"),
        ({"objective__args": {"rate": 1}}, "objective.args are for a class of your own"),
        ({"optim__args": {"momentum": 1}}, "optim.args are for an optimizer of your own"),
        ({"model__transform": lambda model: None}, "must return the transformers model"),
        ({"train__loop": "loop.py"}, "not file.py:name"),
    ],
)
def test_arguments_that_would_be_dropped_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, **settings)


def add_gate(model, start=1.0):
    """Changes the tensors, the forward pass and the config."""
    model.bert.encoder.layer.append(copy.deepcopy(model.bert.encoder.layer[0]))
    model.config.num_hidden_layers += 1
    model.gate = torch.nn.Parameter(torch.full((1,), start))
    model.cls.register_forward_hook(lambda _, __, logits: logits * model.gate)
    return model


def test_a_transform_is_trained_resumed_and_exported(tmp_path, capsys):
    settings = {"model__transform": {"name": f"{__file__}:add_gate", "args": {"start": 1.0}}}
    run(tmp_path / "whole", **settings)
    assert "train.fast_head is off: it changes the logits" in capsys.readouterr().err
    run(tmp_path / "parts", hooks=[StopAt(3)], **settings)
    with pytest.raises(UserError, match=r"model\.transform: was"):
        run(tmp_path / "parts")
    result = run(tmp_path / "parts", **settings)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    model = result.load_model()
    assert len(model.bert.encoder.layer) == 3 and model.gate.item() == weights(tmp_path / "whole")["gate"].item() != 1
    capsys.readouterr()
    assert command("eval", tmp_path / "parts", "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(result.metrics["eval/loss"])


class Mine(BertForMaskedLM):
    def __init__(self, config):
        super().__init__(config)
        self.shift = torch.nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, input_ids, **options):
        return super().forward(inputs_embeds=self.get_input_embeddings()(input_ids) + self.shift, **options)


@pytest.mark.parametrize("kind", [BertForMaskedLM, Mine])
def test_a_copy_of_a_model_object_is_trained_and_resumed(tmp_path, capsys, kind):
    model = kind(BertConfig(vocab_size=512, **MODELS["bert"]))
    before = copy.deepcopy(model.state_dict())
    blocktrain.pretrain(tiny(tmp_path / "whole"), model=model)
    stopped = blocktrain.pretrain(tiny(tmp_path / "parts", hooks=[StopAt(2)]), model=model)
    with pytest.raises(UserError, match="is not finished"):
        stopped.load_model()
    trained = blocktrain.pretrain(tiny(tmp_path / "parts"), model=model).load_model()
    assert "fast head on" in capsys.readouterr().err and same_weights(tmp_path / "whole", tmp_path / "parts")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert type(trained) is kind and (kind is not Mine or trained.shift.any())
    assert 0 < (trained.cls.predictions.bias - model.cls.predictions.bias).abs().max() < 0.01
    stock = AutoModelForMaskedLM.from_pretrained(tmp_path / "parts" / "model")
    assert all(torch.equal(tensor, trained.state_dict()[name]) for name, tensor in stock.state_dict().items())
    with pytest.raises(UserError, match="has changed since"):
        blocktrain.pretrain(tiny(tmp_path / "parts"), model=kind(model.config))


def test_a_preset_with_keywords_then_fine_tuning(tmp_path):
    shape = {"config": {"hidden_size": 32}}
    data = {"path": CORPUS, "block_size": 32}
    result = blocktrain.pretrain("modernbert-tiny", out=tmp_path / "a", model=shape, data=data, train={"tokens": 3000})
    assert result.step == 6 and result.history == history(tmp_path / "a")
    model = result.load_model()
    assert (type(model).__name__, model.config.hidden_size, model.config.num_hidden_layers) == (
        "ModernBertForMaskedLM",
        32,
        2,
    )
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(40)))
    data = {"train": tmp_path / "rows.csv"}
    tuned = blocktrain.finetune({"out": tmp_path / "b"}, model={"name": result.model}, data=data, train={"steps": 2})
    assert tuned.load_model().config.id2label == {0: "0", 1: "1"} and "eval/macro_f1" in tuned.history[-1]


def test_the_users_own_accelerator_and_ours_leave_each_other_alone(tmp_path):
    run(tmp_path / "alone", train__steps=2)
    AcceleratorState._reset_state()  # an earlier test's Trainer may have left its own
    try:
        theirs = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
        run(tmp_path / "beside", train__steps=2)
        assert (theirs.mixed_precision, theirs.gradient_accumulation_steps) == ("bf16", 4)
    finally:
        AcceleratorState._reset_state()
        GradientState._reset_state()
    assert column(tmp_path / "beside", "train/grad_norm") == column(tmp_path / "alone", "train/grad_norm")
