"""Tagging, regression and multi-label, against transformers' pipelines and the usual scorers."""

import numpy as np
import pytest
import transformers as hf
from scipy import stats
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score

from pipeline.config.loader import load_config
from pipeline.experiments.model_comparison import paired_differences
from pipeline.finetuning.class_scores import class_tables
from pipeline.finetuning.example_scores import Scores, scores_path
from pipeline.finetuning.model import KINDS
from pipeline.finetuning.settings import FinetuneConfig
from pipeline.finetuning.splits import load_splits
from tests.helpers import column, history, status
from tests.pipeline.finetuning.labelled import (
    MAKERS,
    assembled,
    command,
    finetune,
    graded,
    records,
    results,
    task_files,
    tuned,
    write,
)

pytestmark = pytest.mark.slow

NEW_TASKS = ["tokens", "regression", "multi-label"]


@pytest.mark.parametrize("kind", ["bert", "llama", "t5"])
def test_a_tagger_is_ready_for_pipeline(tmp_path, pretrained, kind):
    if kind == "bert":
        run = tuned(pretrained, "tokens")
        assert results(run)["eval/entity_f1"] > 0.55
    else:
        run = finetune(tmp_path, pretrained(kind), train__steps=3, **task_files(tmp_path, "tokens"))
        assert column(run, "eval/loss")[-1] < column(run, "eval/loss")[0]
    held = MAKERS["tokens"](12, 1)
    tag = hf.pipeline("token-classification", run / "model", ignore_labels=[])
    predicted = []
    for row in held:
        pieces = tag(" ".join(row["tokens"]))
        starts = np.cumsum([0, *(len(word) + 1 for word in row["tokens"][:-1])])
        predicted.append([next(piece["entity"] for piece in pieces if piece["end"] > start) for start in starts])
    expected = [row["tags"] for row in held]
    assert results(run)["eval/entity_f1"] == pytest.approx(seqeval.f1_score(expected, predicted))
    assert results(run)["eval/accuracy"] == pytest.approx(seqeval.accuracy_score(expected, predicted))
    assert status(run)["facts"]["headline"] == "eval/entity_f1"
    (_, by_type), (_, confusion) = class_tables(run)
    assert sorted(row[0] for row in by_type[1:]) == ["LOC", "PER"]
    assert {"LOC", "PER"} <= set(confusion[0])


def test_a_regression_learns_and_is_ready_for_pipeline(pretrained):
    run, held = tuned(pretrained, "regression"), graded(12, 1)
    values = [each["score"] for each in hf.pipeline("text-classification", run / "model")([r["text"] for r in held])]
    labels = [row["label"] for row in held]
    assert 0.8 < results(run)["eval/pearson"] == pytest.approx(stats.pearsonr(labels, values)[0], abs=1e-4)
    assert results(run)["eval/spearman"] == pytest.approx(stats.spearmanr(labels, values)[0], abs=1e-4)
    assert results(run)["eval/loss"] == pytest.approx(np.mean(np.subtract(values, labels) ** 2), abs=1e-4)
    assert not column(run, "train/accuracy") and not class_tables(run)


def test_several_labels_are_learnt_and_ready_for_pipeline(pretrained):
    run, held = tuned(pretrained, "multi-label"), MAKERS["multi-label"](12, 1)
    answers = hf.pipeline("text-classification", run / "model")([row["text"] for row in held], top_k=None)
    predicted = [[each["score"] > 0.5 for each in sorted(own, key=lambda each: each["label"])] for own in answers]
    expected = [[label in row["label"] for label in "ab"] for row in held]
    for average in ("micro", "macro"):
        theirs = f1_score(expected, predicted, average=average)
        assert 0.8 < results(run)[f"eval/{average}_f1"] == pytest.approx(theirs)


def test_minus_one_hundred_is_a_value_like_any_other(tmp_path, pretrained):
    rows = write(tmp_path / "a.jsonl", [row | {"label": -100 * (n % 2)} for n, row in enumerate(records(6))])
    files = {"data__train": rows, "data__validation": rows, "data__trust_labels": True, "train__micro_batch_size": 4}
    run = finetune(tmp_path, pretrained("bert"), task="regression", train__steps=1, **files)
    assert [*column(run), column(run, "eval/loss")[0]] == pytest.approx([5000] * 2, rel=0.01)


def test_weighted_correlations_are_scipys_on_the_repeated_examples():
    rng = np.random.default_rng(0)
    for _ in range(20):
        expected, predicted, weights = rng.integers(5, size=20), rng.normal(size=20).round(1), rng.integers(3, size=20)
        found = Scores(*[np.ones(20)] * 3, expected, predicted, measure="values").metrics(weights.astype(float))
        pair = expected.repeat(weights), predicted.repeat(weights)
        assert found["pearson"] == pytest.approx(stats.pearsonr(*pair)[0])
        assert found["spearman"] == pytest.approx(stats.spearmanr(*pair)[0])


@pytest.mark.parametrize("task", NEW_TASKS)
def test_two_models_and_the_majority_can_be_compared_in_every_metric(pretrained, task):
    run = tuned(pretrained, task)
    before, after = (Scores.load(scores_path(run, step)) for step in (0, history(run)[-1]["step"]))
    differences = paired_differences([before] * 2, [after] * 2, draws=50)
    splits = load_splits(load_config(FinetuneConfig, run / "config.yaml"), KINDS[task])
    kind = KINDS[task](splits.classes)
    majority = kind.score(splits.validation, kind.majority(splits.train, splits.validation)).metrics()
    assert differences.keys() == majority.keys() == after.metrics().keys()
    for key, difference in differences.items():
        assert difference.mean == pytest.approx(after.metrics()[key] - before.metrics()[key])
        assert difference.low <= difference.mean <= difference.high


def test_a_lengthened_tagger_trains_with_lora(tmp_path, pretrained):
    changes = task_files(tmp_path, "tokens") | {"model__positions": 100, "model__lora__rank": 2}
    changes |= {"model__lora__also_train": ["position_embeddings"]}
    run = finetune(tmp_path, pretrained("bert"), train__steps=4, optim__schedule="1-sqrt", **changes)
    assert status(run)["facts"]["max_length"] == 100
    assert column(run, "eval/loss")[-1] < column(run, "eval/loss")[0] - 0.05
    assert command("predict", run, tmp_path / "b.jsonl", "--out", tmp_path / "out.csv") == 0


@pytest.mark.parametrize(
    ("task", "metric"), [("tokens", "entity_f1"), ("regression", "spearman"), ("multi-label", "micro_f1")]
)
def test_a_task_passes_the_self_check_and_goes_by_its_own_metric(tmp_path, pretrained, capsys, task, metric):
    changes = task_files(tmp_path, task) | {"train__gradient_checkpointing": True}
    parts = assembled(tmp_path, pretrained("bert"), **changes)
    assert "gradient checkpointing on" in capsys.readouterr().err
    assert parts.best.goal.metric == f"eval/{metric}"
