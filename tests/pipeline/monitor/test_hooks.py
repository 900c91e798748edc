import pytest
import torch

from blocktrain import UserError
from pipeline.runs.checkpoint import checkpoints_in
from tests.helpers import StopAt, run, weights


def test_events_and_requests(tmp_path):
    seen = []

    class Watch:
        def on_start(self, view):
            assert (view.out, view.is_main, type(view.model).__name__) == (tmp_path, True, "BertForMaskedLM")
            assert isinstance(view.optimizer, torch.optim.AdamW)
            seen.append(("start", view.step))

        def on_step(self, view):
            seen.append(("step", view.step))
            view.model.cls.predictions.bias.fill_(view.step)
            {1: view.save, 3: view.stop}.get(view.step, list)()

        def on_eval(self, view):
            assert view.metrics.pop("eval/loss") > 0
            seen.append(("eval", view.step))

        def on_end(self, view):
            seen.append(("end", view.step))

    result = run(tmp_path, hooks=[Watch])
    assert seen == [("start", 0), ("eval", 0), ("step", 1), ("step", 2), ("step", 3), ("eval", 3), ("end", 3)]
    assert (result.finished, result.step) == (True, 3) and "eval/loss" in result.metrics
    assert [checkpoint.step for checkpoint in checkpoints_in(tmp_path)] == [1, 3]
    assert weights(tmp_path)["cls.predictions.bias"].unique().tolist() == [3]


class Tally:
    def __init__(self, amount=1, state=None):
        self.amount, self.total, self.state = amount, 0, state

    def on_step(self, view):
        self.total += self.amount

    def state_dict(self):
        return self.state or {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_two_hooks_of_one_class_keep_their_own_state(tmp_path, capsys):
    run(tmp_path, hooks=[Tally(1), StopAt(2), Tally(10), Tally(100)])
    stored = checkpoints_in(tmp_path)[-1].state.hooks
    assert stored == {"Tally": {"total": 2}, "Tally#2": {"total": 20}, "Tally#3": {"total": 200}}
    run(tmp_path, hooks=(hooks := [Tally(1), Tally(10)]))
    assert [hook.total for hook in hooks] == [6, 60]
    assert "state of the hook Tally#3" in capsys.readouterr().err


def hook(**methods):
    return type("Own", (), methods)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda view: None, "handles no event"),
        (hook(on_step=print, on_step_end=print), "Own has on_step_end, which is no event"),
        (hook(on_end=lambda self: None), "on_end of the hook .*Own must take one argument"),
        (hook(on_end=lambda self, view: None, state_dict=dict), "needs both state_dict and load_state_dict"),
        (Tally(state={"a": torch.ones(1)}), "Tally must return JSON data: .*Tensor"),
        (Tally(state={"a": [{1: 2}]}), "Tally must return JSON data: a key"),
        (hook(on_start=lambda self, view: view.absent), r"Own failed \(.*test_hooks.py, line \d+\): AttributeError"),
    ],
)
def test_a_faulty_hook_is_named_before_the_first_step(tmp_path, faulty, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, hooks=[witness := Tally(), faulty])
    assert witness.total == 0
