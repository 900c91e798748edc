import copy

import pytest
import torch
from torch._dynamo.utils import counters

from pipeline.config.families import CAUSAL, MLM, SPAN
from pipeline.config.settled import Speedups
from pipeline.model import scorer
from pipeline.model.fast.self_check import SelfCheck
from pipeline.model.scorer import Scorer, Scoring
from tests.helpers import StopAt, column, run, weights
from tests.pipeline.model.adapting import stock

pytestmark = pytest.mark.slow
IDS = torch.randint(8, 96, (4, 32), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def step(model, labels=IDS):
    """The loss, the gradients, and the bytes that the forward pass kept for them."""
    sizes = []
    model.train().zero_grad()
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        loss = model(input_ids=IDS, labels=labels).loss_sum / labels.numel()
    loss.backward()
    return [loss, *(each.grad for each in model.parameters())], sum(sizes)


def test_inductor_gives_the_stock_gradients_with_the_same_dropout_under_checkpointing():
    model = stock("bert", hidden_dropout_prob=0.2)
    expected, kept_plainly = step(Scorer(copy.deepcopy(model), Scoring(MLM)))
    found, kept = step(Scorer(model, Scoring(MLM), Speedups(True, True, True)))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert counters["inductor"] and counters["stats"]["unique_graphs"] == 2  # a block, and the head
    assert kept < kept_plainly / 3


def test_a_run_compiles_nothing_after_its_first_step(tmp_path, monkeypatch):
    """Graphs and guards are Dynamo's, so the quick back end shows them."""
    monkeypatch.setattr(scorer, "COMPILE_BACKEND", "eager")
    monkeypatch.setattr(SelfCheck, "speedups", lambda *_: None)
    graphs = []

    class Count:
        def on_step(self, _):
            graphs.append(counters["stats"]["unique_graphs"])

    settings = {"train__micro_batch_size": 3, "eval__every": 2, "data__isolate_documents": True}
    speedups = {"train__compile": True, "train__gradient_checkpointing": True}
    run(tmp_path / "compiled", "llama", hooks=[Count()], **speedups, **settings)
    assert {*graphs, counters["stats"]["unique_graphs"]} == {3}  # a block to train, one to evaluate, and the head
    run(tmp_path / "eager", "llama", **settings)
    assert column(tmp_path / "compiled") == pytest.approx(column(tmp_path / "eager"), abs=1e-5)
    assert weights(tmp_path / "compiled").keys() == weights(tmp_path / "eager").keys()


def test_a_resume_repeats_the_check_of_compile_only_if_its_conditions_have_changed(tmp_path, monkeypatch):
    checks = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(SelfCheck, "speedups", lambda _, speedups, *__: checks.append(bool(speedups.compile)))

    def checks_compile(step, **settings):
        checks.clear()
        run(tmp_path, hooks=[StopAt(step)], train__compile=True, **settings)
        return any(checks)

    assert [checks_compile(1), checks_compile(2), checks_compile(3, train__fast_head=False)] == [True, False, True]
    monkeypatch.setattr("pipeline.training.settling.speedups.versions", lambda: {"torch": "newer"})
    assert checks_compile(4, train__fast_head=False)
    assert checks_compile(5, train__fast_head=False, model__attention="eager")


def test_the_last_layer_has_one_graph_of_its_own_whatever_the_targets():
    model = stock("bert")
    plain = Scorer(copy.deepcopy(model), Scoring(MLM, max_targets=8), Speedups(fast_head=True))
    compiled = Scorer(model, Scoring(MLM, max_targets=8, is_stock=True), Speedups(True, False, True), backend="eager")
    for every in (4, 5):
        labels = IDS.masked_fill(torch.arange(32) % every != 0, -100)
        (found, kept), (expected, kept_by_stock_layers) = step(compiled, labels), step(plain, labels)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        assert kept < kept_by_stock_layers
    assert counters["stats"]["unique_graphs"] == 3  # the last block, the others, and the head


def test_compiled_blocks_keep_fewer_activations(monkeypatch):
    def compiled():
        torch.compiler.reset()
        model = stock("gpt2", num_hidden_layers=1)
        return step(Scorer(model, Scoring(CAUSAL), Speedups(compile=True), backend="aot_eager_decomp_partition"))

    found, kept = compiled()
    monkeypatch.setattr(scorer, "ACTIVATION_BUDGET", 1.0)
    expected, kept_by_default = compiled()
    assert kept_by_default - kept >= IDS.numel() * 4 * 32 * 4  # the bytes of the feed-forward layer's activation
    torch.testing.assert_close(found, expected)


def test_compiled_t5_layers_get_their_position_bias_head_by_head():
    model = stock("t5")
    attention = model.encoder.block[0].layer[0].SelfAttention
    before = attention.compute_bias(5, 5)
    Scorer(model, Scoring(SPAN), Speedups(compile=True), backend="eager")
    after = attention.compute_bias(5, 5)
    assert torch.equal(after, before) and after.is_contiguous() and not before.is_contiguous()
