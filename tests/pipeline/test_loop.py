"""Your own loop."""

import ast
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import blocktrain
from blocktrain import UserError
from pipeline import loop
from pipeline.config.files import presets, read_config_file
from pipeline.experiments.dry_runs import plan
from tests.helpers import CORPUS, MODELS, column, command, flags, load, run, same_weights, tiny


def test_an_unedited_copy_gives_the_built_in_loops_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command("init", "my project") == 0
    small = flags({"data.path": str(CORPUS), "train.steps": 4, "model.config.hidden_size": 32, "eval.max_blocks": 4})
    assert command("my project/run.yaml", *small) == 0
    assert "loop my project/loop.py:train" in capsys.readouterr().err
    assert command("modernbert-tiny", "--out=built-in", *small) == 0
    assert same_weights("runs/my project", "built-in")

    imports = [node for node in ast.parse(Path("my project/loop.py").read_text()).body if hasattr(node, "names")]
    assert {getattr(node, "module", node.names[0].name) for node in imports} == {
        "math",
        "contextlib",
        "torch",
        "blocktrain",
    }
    assert {name.name for name in imports[-1].names} <= set(blocktrain.__all__)
    Path("my project/loop.py").write_text("edited")
    assert command("init", "my project") == 2 and Path("my project/loop.py").read_text() == "edited"


@pytest.mark.parametrize("name", presets())
def test_init_keeps_all_of_a_preset(tmp_path, name):
    assert command("init", tmp_path, "--preset", name) == 0
    preset = read_config_file(name)
    added = {
        "out": f"runs/{tmp_path.name}",
        "data": {"path": None},
        "train": preset["train"] | {"loop": "loop.py:train"},
    }
    assert read_config_file(tmp_path / "run.yaml") == preset | added


def test_the_loop_gets_one_real_accelerator(tmp_path, monkeypatch):
    made = []
    create = Accelerator.__init__
    monkeypatch.setattr(Accelerator, "__init__", lambda self, **options: made.append(self) or create(self, **options))

    def train(run):
        accelerator = run.accelerator
        assert made == [accelerator] and accelerator.mixed_precision == "bf16" and accelerator.is_main_process
        assert type(accelerator.unwrap_model(run.model)).__name__ == "BertForMaskedLM"
        with accelerator.autocast():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
        loop.train(run)

    assert run(tmp_path, train__loop=train, train__precision="bf16", train__steps=2).finished and len(made) == 1


def test_plan_measures_the_users_loop(tmp_path):
    seen = []

    def train(run):
        seen.append(run)
        loop.train(run)

    assert plan(load(tiny(tmp_path, train__loop=train)))["steps"] == seen[0].parts.progress.step == 6


def without_clipping(run):
    for step in run.steps():
        loss = run.model(**step.batches[0]).loss_sum / step.targets
        run.accelerator.backward(loss)
        if run.accepts(loss, torch.ones(())):
            run.optimizer.step()
        run.optimizer.zero_grad()


def test_fp16s_scale_is_taken_out_even_if_the_loop_never_clips(tmp_path):
    settings = {"optim__name": lambda groups, lr: torch.optim.SGD(groups, lr=lr), "optim__lr": 0.1, "optim__clip": 0}
    settings |= {"train__precision": "fp16", "model__config": MODELS["bert"] | {"num_hidden_layers": 1}}
    run(tmp_path / "own", train__loop=without_clipping, **settings)
    run(tmp_path / "built-in", **settings)
    assert same_weights(tmp_path / "own", tmp_path / "built-in")


def unsaveable(run):
    run.state["best"] = torch.ones(1)
    loop.train(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda run: next(run.steps()), "returned at step 1, before run.steps"),
        (lambda run: list(run.steps()), "must call run.accepts"),
        (lambda run: run.model(**next(run.steps()).batches[0]).logits, "Set train.fast_head=false"),
        (lambda run: run.accelerator.prepare(torch.nn.Linear(2, 2)), "neither trained nor saved"),
        (lambda run: run.accelerator.save_state("x"), r"Use run\.save"),
        (lambda run: run.accelerator.clip_grad_norm_([], 1.0), r"all of model\.parameters"),
        (unsaveable, "run.state must hold JSON data"),
    ],
)
def test_a_loop_that_would_be_silently_wrong_is_stopped(tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, train__loop=train, train__fast_head=True)
    assert len(column(tmp_path)) == 0
