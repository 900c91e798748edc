"""The user's loop and hooks, and the parts in `Trainer`, on two processes."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from blocktrain import UserError
from pipeline.launch.processes import Processes
from pipeline.system.parameters import local
from tests.helpers import MODELS, column, command, run, same_weights
from tests.pipeline.engines.cases import ENGINES, UNEVEN, assert_same_training, interrupted, zero
from tests.pipeline.model.test_speed_up import SERVED, trainer_log

pytestmark = pytest.mark.slow
# A second model, a loss on the logits, and a state that the loss depends on.
EDITS = {
    "    # Between steps": """    torch.manual_seed(1)
    teacher = accelerator.prepare(torch.nn.Embedding(512, 512).requires_grad_(False))
    # Between steps""",
    "loss = model(**batch).loss_sum / step.targets": """output = model(**batch)
                gap = (output.logits - teacher(batch["input_ids"])).square().mean(-1)[batch["labels"] != -100].sum()
                loss = (output.loss_sum + run.state.get("weight", 1.0) * gap) / step.targets""",
    "        optimizer.zero_grad()": """        optimizer.zero_grad()
        run.state["weight"] = run.state.get("weight", 1.0) / 2
        accelerator.log({"weight": run.state["weight"]})""",
}


def edited_loop(folder, edits):
    assert command("init", folder) == 0
    text = (folder / "loop.py").read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "loop.py").write_text(text)
    return {"train__loop": f"{folder / 'loop.py'}:train"}


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_an_edited_loop_runs_everywhere_and_resumes_exactly(pair, tmp_path, engine):
    settings = UNEVEN | edited_loop(tmp_path, EDITS) | {"train__fast_head": False}
    settings["model__config"] = MODELS["bert"] | {"hidden_dropout_prob": 0.1}
    pair(run, tmp_path / "whole", **ENGINES[engine], **settings)
    pair(interrupted, 3, tmp_path / "parts", **ENGINES[engine], **settings)
    pair(run, tmp_path / "parts", **ENGINES[engine], **settings)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert column(tmp_path / "parts", "weight") == [0.5**step for step in range(1, 7)]
    assert column(tmp_path / "whole")[0] > column(tmp_path / "whole", "eval/loss")[0] + 0.7
    run(tmp_path / "alone", **settings)
    assert_same_training(tmp_path / "whole", tmp_path / "alone")


def test_deepspeed_refuses_a_loop_that_would_lose_gradients(pair, tmp_path):
    settings = edited_loop(tmp_path, {"batch is step.batches[-1]": "True"})
    for refusal in pair(run, tmp_path / "run", **zero(2), **UNEVEN, **settings):
        assert isinstance(refusal, UserError) and "must be inside no_sync" in str(refusal)


def norms_at_the_optimizer(out, **settings):
    squares = {}

    class Watch:
        def on_start(self, view):
            def note(optimizer, *_):
                gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
                squares[view.step] = squares.get(view.step, 0) + sum(local(each).square().sum() for each in gradients)

            view.optimizer.register_step_pre_hook(note)

        def on_step(self, view):
            assert view.step - 1 in squares

    run(out, hooks=[Watch()], train__steps=2, train__precision="fp16", optim__clip=0.01, **settings)
    totals = torch.stack(list(squares.values()))
    if settings["train__strategy"] != "ddp":  # each holds a part
        dist.all_reduce(totals)
    return totals.sqrt().tolist()


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2"])
def test_a_gradient_hook_sees_unscaled_and_clipped_gradients(pair, tmp_path, engine):
    assert pair(norms_at_the_optimizer, tmp_path, **ENGINES[engine]) == [pytest.approx([0.01, 0.01], rel=1e-3)] * 2


def trainer_logs(name, folder):
    Processes.join(timeout_minutes=5)  # the group that the other tests use, too
    environment = dict(os.environ)
    try:
        logs = [trainer_log(name, folder, is_fast) for is_fast in (True, False)]
        assert AcceleratorState().num_processes == 2
        return logs
    finally:  # Trainer leaves its settings behind
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.clear()
        os.environ.update(environment)


@pytest.mark.parametrize("name", SERVED)
def test_speed_up_in_trainer_under_ddp(pair, tmp_path, name):
    for fast, stock in pair(trainer_logs, name, tmp_path):
        assert fast == pytest.approx(stock, abs=1e-4)
