import pytest
import torch

from tests.helpers import StopAt, run, same_weights, weights
from tests.pipeline.model.adapting import SHAPES

BRIEF = {"train__steps": 3, "train__batch_size": 5, "optim__warmup": 0, "optim__schedule": "constant"}


class Tilt:
    """Sends every token to the first expert, and none to the last."""

    def on_start(self, view):
        for name, bias in view.model.named_buffers():
            if name.endswith("correction_bias") and view.step == 0:
                bias[..., 0], bias[..., -1] = 2, -2


def biases(out):
    (found,) = (each.flatten() for name, each in weights(out).items() if name.endswith("correction_bias"))
    return found


@pytest.mark.parametrize("kind", ["deepseek_v3", "ernie4_5_moe"])  # as a buffer, and as a parameter without gradient
def test_each_step_moves_a_swamped_and_an_idle_experts_bias_together_by_the_rate(tmp_path, kind):
    run(tmp_path, kind, model__config=SHAPES[kind], hooks=[Tilt], **BRIEF)
    found = biases(tmp_path)
    assert found[0] - found[-1] == pytest.approx(4 - 2 * 3 * 1e-3, abs=1e-5)
    assert found.sum() == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_the_biases_depend_on_neither_filler_recomputation_processes_nor_a_resume(tmp_path, alone, pair):
    settings = BRIEF | {"model__config": SHAPES["deepseek_v3"]}
    whole = alone("deepseek_v3", **settings)
    assert biases(whole).any()
    run(tmp_path / "resumed", "deepseek_v3", hooks=[StopAt(2)], **settings)
    run(tmp_path / "resumed", "deepseek_v3", **settings)
    assert same_weights(tmp_path / "resumed", whole)
    for engine in ("fsdp", "deepspeed"):
        split = {"train__strategy": engine, "train__micro_batch_size": 2, "train__gradient_checkpointing": True}
        pair(run, tmp_path / engine, "deepseek_v3", **settings, **split)
        torch.testing.assert_close(biases(tmp_path / engine), biases(whole))


def test_a_frozen_router_keeps_its_biases(tmp_path):
    run(tmp_path, "deepseek_v3", model__config=SHAPES["deepseek_v3"], model__freeze=[r"mlp\.gate\."], **BRIEF)
    assert not biases(tmp_path).any()
