import pytest
import torch
from torch._dynamo.utils import counters

from tests.helpers import column
from tests.pipeline.finetuning.labelled import finetune

WATCH = """
from torch._dynamo.utils import counters
def graphs(view):
    return {"graphs": counters["stats"]["unique_graphs"]}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "graphs_per_bucket"), [("bert", 2), ("t5", 9)])
def test_compile_makes_graphs_per_bucket_not_per_batch(tmp_path, monkeypatch, pretrained, kind, graphs_per_bucket):
    monkeypatch.setattr("pipeline.finetuning.batches.MOST_BUCKETS", buckets := 2)
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "eager")  # guards and graphs are Dynamo's
    monkeypatch.setattr("pipeline.model.fast.self_check.SelfCheck.speedups", lambda *_, **__: None)  # tested apart
    (tmp_path / "watch.py").write_text(WATCH)
    eager = finetune(tmp_path / "eager", pretrained(kind))
    torch.compiler.reset()
    counters.clear()
    compiled = finetune(tmp_path, pretrained(kind), train__compile=True, log__metrics=f"{tmp_path / 'watch.py'}:graphs")
    graphs = column(compiled, "graphs")
    assert 0 < graphs[0] < graphs[5] <= buckets * graphs_per_bucket
    assert graphs[5] == graphs[-1], "none after the first epoch, and none for evaluation"
    assert column(compiled) == pytest.approx(column(eager), abs=1e-4)
