from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters

from pipeline import loop
from pipeline.model.fast.self_check import SelfCheck
from tests.helpers import StopAt, column, run, weights

pytestmark = pytest.mark.slow


def watched(out, model, **settings):
    """The number of graphs after each step, and the bytes that the run's forward passes kept for their gradients."""
    graphs = []
    sizes = []

    class Count:
        def on_step(self, _):
            graphs.append(counters["stats"]["unique_graphs"])

    def train(live):
        counters.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            loop.train(live)

    run(out, model, hooks=[Count()], train__loop=train, **settings)
    return [*graphs, counters["stats"]["unique_graphs"]], sum(sizes)


# Graphs and guards are Dynamo's, so the quick back end shows the same of a second model.
@pytest.mark.parametrize(("model", "backend"), [("bert", "inductor"), ("llama", "aot_eager")])
def test_compile_is_in_force_exact_and_never_repeated(tmp_path, monkeypatch, model, backend):
    settings = {"train__micro_batch_size": 3, "eval__every": 2, "data__isolate_documents": model == "llama"}
    if backend != "inductor":
        monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", backend)
    elif not torch.cuda.is_available():  # there, compiled dropout draws from eager mode's generator
        settings["model__config__hidden_dropout_prob"] = 0.2
    speedups = {"train__compile": True, "train__gradient_checkpointing": True}
    graphs, kept = watched(tmp_path / "compiled", model, **speedups, **settings)
    assert set(graphs) == {3}  # a block for training, one for evaluation, and the head
    assert bool(counters["inductor"]) == (backend == "inductor")

    # With a transform, as with checkpointing, the last layer runs at every position.
    _, kept_plainly = watched(tmp_path / "eager", model, model__transform=lambda same: same, **settings)
    assert column(tmp_path / "compiled") == pytest.approx(column(tmp_path / "eager"), abs=1e-5)
    assert weights(tmp_path / "compiled").keys() == weights(tmp_path / "eager").keys()
    assert kept < kept_plainly / 3


def test_a_resume_repeats_the_check_of_compile_only_if_its_conditions_have_changed(tmp_path, monkeypatch):
    checks = []
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "eager")
    monkeypatch.setattr(SelfCheck, "speedups", lambda _, speedups, *__: checks.append(bool(speedups.compile)))

    def checks_compile(step, **settings):
        checks.clear()
        run(tmp_path, hooks=[StopAt(step)], train__compile=True, **settings)
        return any(checks)

    assert [checks_compile(1), checks_compile(2), checks_compile(3, train__fast_head=False)] == [True, False, True]
    monkeypatch.setattr("pipeline.training.speedups.versions", lambda: {"torch": "newer"})
    assert checks_compile(4, train__fast_head=False)
    assert checks_compile(5, train__fast_head=False, model__attention="eager")


def test_the_last_layer_has_one_graph_of_its_own_whatever_the_targets(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "aot_eager")
    graphs, kept = watched(tmp_path / "compiled", "bert", train__compile=True)
    assert set(graphs) == {4}  # the last block, the others, a block for evaluation, and the head
    _, kept_by_stock_layers = watched(tmp_path / "stock", "bert", train__compile=True, model__transform=lambda m: m)
    assert column(tmp_path / "compiled") == pytest.approx(column(tmp_path / "stock"), abs=1e-5)
    assert kept < kept_by_stock_layers


def test_compiled_blocks_keep_fewer_activations(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "aot_eager_decomp_partition")
    settings = {"train__compile": True, "train__steps": 2, "train__fast_head": False}
    monkeypatch.setattr(SelfCheck, "speedups", lambda *_: None)
    _, kept = watched(tmp_path / "ours", "gpt2", **settings)
    torch.compiler.reset()
    monkeypatch.setattr("pipeline.model.scorer._keeping_fewer_activations", nullcontext)
    _, kept_by_default = watched(tmp_path / "default", "gpt2", **settings)
    activation = 8 * 32 * 4 * 32 * 4  # bytes, of one feed-forward layer
    assert kept_by_default - kept >= 2 * 2 * activation  # in each of two layers and two steps
    assert column(tmp_path / "ours") == pytest.approx(column(tmp_path / "default"), abs=1e-6)


def test_compiled_t5_layers_get_their_position_bias_head_by_head(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "eager")
    monkeypatch.setattr(SelfCheck, "speedups", lambda *_: None)
    layouts = []

    class Look:
        def on_step(self, view):
            attention = view.model.encoder.block[0].layer[0].SelfAttention
            layouts.append(attention.compute_bias(5, 5).is_contiguous())

    for compiles in (False, True):
        run(tmp_path / str(compiles), "t5", train__compile=compiles, train__steps=2, hooks=[Look()])
    assert layouts == [False, False, True, True]
    assert column(tmp_path / "True") == pytest.approx(column(tmp_path / "False"), abs=1e-6)
