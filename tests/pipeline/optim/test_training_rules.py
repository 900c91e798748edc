import math

import pytest
import torch
from transformers import get_scheduler

from blocktrain import make_optimizer
from data_prep import UserError, open_corpus
from pipeline.config import OptimConfig
from pipeline.optim.guard import Guard
from pipeline.optim.schedule import Schedule
from tests.helpers import CORPUS, StopAt, column, history, run, same_weights
from tests.pipeline.model.adapting import stock


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("constant", "constant_with_warmup", {}),
        ("inverse_sqrt", "inverse_sqrt", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 10, "decay_type": "linear"}),
    ],
)
def test_schedules_give_transformers_rates(ours, theirs, options):
    reference = get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], lr=1), 5, 50, options).lr_lambdas[0]
    schedule = Schedule(OptimConfig(schedule=ours), steps=50, warmup=5)
    assert [schedule.factor(done + 1) for done in range(50)] == pytest.approx([reference(done) for done in range(50)])


@pytest.mark.slow
def test_length_in_tokens_and_epochs_and_intervals_in_epochs(tmp_path):
    assert run(tmp_path / "tokens", train__steps=None, train__tokens=1000).step == math.ceil(1000 / (8 * 32))
    per_epoch = len(open_corpus(CORPUS).blocks("train", 32)) / 128
    settings = {"train__batch_size": 128, "eval__every": "epoch", "checkpoint__every": "epoch", "checkpoint__keep": 9}
    run(tmp_path / "epochs", train__steps=None, train__epochs=2.5, **settings)
    ends = [math.ceil(epochs * per_epoch) for epochs in (1, 2, 2.5)]
    assert [row["step"] for row in history(tmp_path / "epochs") if "eval/loss" in row] == [0, *ends]
    assert sorted(int(path.name[5:]) for path in (tmp_path / "epochs" / "checkpoints").iterdir()) == ends


class Look:
    def on_end(self, view):
        self.optimizer, self.parameters = view.optimizer, dict(view.model.named_parameters())


def test_adamw_is_fused_and_spares_norms_and_biases():
    model = stock("bert")
    optimizer = make_optimizer(model)
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert optimizer.defaults["fused"]
    for name, parameter in model.named_parameters():
        assert decay[parameter] == (0 if "bias" in name or "LayerNorm" in name else 0.01)


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest_at_one_rate(tmp_path):
    run(tmp_path, "llama", optim__name="muon", hooks=[look := Look()])
    for name, parameter in look.parameters.items():
        assert ("momentum_buffer" if "_proj" in name else "exp_avg_sq") in look.optimizer.state[parameter]
    assert {group["lr"] for group in look.optimizer.param_groups} == {column(tmp_path, "train/lr")[-1]}


def test_a_run_of_one_step_learns_and_is_told_that_it_is_short(tmp_path, capsys):
    run(tmp_path, train__steps=None, train__tokens=100)
    assert column(tmp_path, "train/lr") == [1e-3] and "so few steps" in capsys.readouterr().err


def test_adafactor_keeps_factored_state(tmp_path):
    run(tmp_path, "t5", optim__name="adafactor", optim__schedule="inverse_sqrt", hooks=[look := Look()])
    assert look.optimizer.state[look.parameters["shared.weight"]]["col_var"].shape == (1, 32)


class Spoil:
    """Multiplies one gradient in the given steps."""

    def __init__(self, steps, factor=math.nan):
        self.steps, self.factor, self.snapshots = steps, factor, {}

    def on_start(self, view):
        self.step, self.weight = view.step + 1, view.model.get_input_embeddings().weight
        self.weight.register_hook(lambda gradient: gradient * (self.factor if self.step in self.steps else 1))

    def on_step(self, view):
        self.step, self.snapshots[view.step] = view.step + 1, self.weight.detach().clone()


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "spike_factor"), [(math.nan, None), (1e3, 10)])
def test_a_bad_step_is_skipped_counted_and_named(tmp_path, capsys, factor, spike_factor):
    run(tmp_path, train__steps=24, train__spike_factor=spike_factor, hooks=[spoil := Spoil({22}, factor)])
    assert torch.equal(spoil.snapshots[22], spoil.snapshots[21])
    assert not torch.equal(spoil.snapshots[23], spoil.snapshots[22])
    assert column(tmp_path, "train/skipped_steps")[-4:] == [0, 1, 1, 1]
    log = capsys.readouterr().err
    assert "Skipped step 22" in log and "training documents [" in log


@pytest.mark.slow
def test_too_many_bad_steps_stop_the_run_and_leave_it_resumable(tmp_path, alone):
    with pytest.raises(UserError, match=r"step 5 after 3 skipped steps.*optim\.lr"):
        run(tmp_path / "run", train__max_skipped=3, checkpoint__pin=[2], hooks=[Spoil(range(3, 9))])
    run(tmp_path / "run")
    assert same_weights(tmp_path / "run", alone())


def test_fp16_overflows_lower_the_scale_without_counting():
    guard = Guard(fp16=True, spike_factor=None, max_skipped=2, describe=str)
    assert [guard.accepts(step, 5.0, math.inf) for step in range(4)] == [False] * 4
    assert (guard.loss_scale, guard.state.skipped) == (2**12, 0)
    assert all(guard.accepts(step, 5.0, 4.0) for step in range(2000))
    assert guard.loss_scale == 2**13


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_optimizer_gets_an_unscaled_and_clipped_gradient(tmp_path, precision):
    norms = []

    def measure(optimizer, *_):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())

    class Measure:
        def on_start(self, view):
            view.optimizer.register_step_pre_hook(measure)

    run(tmp_path, train__steps=2, train__precision=precision, optim__clip=0.25, hooks=[Measure])
    assert norms == pytest.approx([0.25, 0.25], rel=1e-5)


@pytest.mark.slow
def test_the_loss_scale_survives_a_resume(tmp_path):
    run(tmp_path / "whole", train__precision="fp16", hooks=[Spoil({2}, math.inf)])
    run(tmp_path / "parts", train__precision="fp16", hooks=[Spoil({2}, math.inf), StopAt(3)])
    run(tmp_path / "parts", train__precision="fp16")
    states = [(tmp_path / out / "checkpoints/step-00000006/state.json").read_text() for out in ("whole", "parts")]
    assert all('"loss_scale": 32768' in state for state in states)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
