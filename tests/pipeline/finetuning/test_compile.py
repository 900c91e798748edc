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
@pytest.mark.parametrize(("kind", "buckets", "per_bucket"), [("bert", 2, 2), ("t5", 1, 9)])
def test_compile_makes_graphs_per_bucket_not_per_batch(tmp_path, monkeypatch, pretrained, kind, buckets, per_bucket):
    monkeypatch.setattr("pipeline.finetuning.batches.MOST_BUCKETS", buckets)
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", "eager")  # guards and graphs are Dynamo's
    monkeypatch.setattr("pipeline.model.fast.self_check.SelfCheck.speedups", lambda *_, **__: None)  # tested apart
    brief = {"train__batch_size": 14, "train__epochs": 2}  # three steps in each
    (tmp_path / "watch.py").write_text(WATCH)
    eager = finetune(tmp_path / "eager", pretrained(kind), **brief)
    torch.compiler.reset()
    counters.clear()
    watch = f"{tmp_path / 'watch.py'}:graphs"
    compiled = finetune(tmp_path, pretrained(kind), train__compile=True, log__metrics=watch, **brief)
    graphs = column(compiled, "graphs")
    assert 0 < graphs[0] <= graphs[2] - (buckets - 1) and graphs[2] <= buckets * per_bucket
    assert graphs[2] == graphs[-1], "none after the first epoch, and none for evaluation"
    assert column(compiled) == pytest.approx(column(eager), abs=1e-4)
