"""Tagging, regression and multi-label, against `Trainer`, transformers' pipelines and the usual scorers."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import stats
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score

from pipeline.finetuning.class_scores import class_tables
from pipeline.finetuning.example_scores import Scores
from tests.helpers import column
from tests.pipeline.finetuning.labelled import (
    MAKERS,
    command,
    finetune,
    graded,
    records,
    settings,
    task_files,
    write,
)

pytestmark = pytest.mark.slow

NEW_TASKS = ["tokens", "regression", "multi-label"]
SEEN = {}


class Recorder:
    """Keeps the first weights, and the ids of each batch's rows."""

    def on_start(self, view):
        SEEN.update(weights={name: tensor.clone() for name, tensor in view.model.state_dict().items()}, batches=[[]])
        view.model.register_forward_pre_hook(self.record, with_kwargs=True)

    def record(self, model, _, inputs):
        if model.training:
            rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            SEEN["batches"][-1] += [tuple(ids[mask.bool()].tolist()) for ids, mask in rows]

    def on_step(self, view):
        SEEN["batches"].append([])


def stock_example(task, row, tokenizer, label2id):
    """As transformers' own guides prepare it."""
    if task == "regression":
        return {**tokenizer(row["text"]), "labels": row["label"]}
    if task == "multi-label":
        return {**tokenizer(row["text"]), "labels": [float(label in row["label"]) for label in label2id]}
    tokens = tokenizer([row["tokens"][0], *(f" {word}" for word in row["tokens"][1:])], is_split_into_words=True)
    pieces = zip(tokens.word_ids(), tokens.tokens(), strict=True)
    words = [None if piece == "Ġ" else word for word, piece in pieces]  # a bare space is no piece of the word
    firsts = [None if word == before else word for before, word in zip([None, *words], words, strict=False)]
    return {**tokens, "labels": [-100 if word is None else label2id[row["tags"][word]] for word in firsts]}


@pytest.mark.parametrize("task", NEW_TASKS)
def test_twenty_steps_match_trainers(tmp_path, monkeypatch, pretrained, task):
    monkeypatch.setitem(sys.modules, "recorder", SimpleNamespace(Recorder=Recorder))
    recipe = {"train__steps": 20, "optim__warmup": 3, "eval__every": 20, "optim__lr": 5e-3}
    changes = task_files(tmp_path, task) | recipe | {"train__micro_batch_size": 3}  # one row of nine is filler
    run = finetune(tmp_path, pretrained("bert"), hooks="recorder:Recorder", **changes)

    tokenizer = hf.AutoTokenizer.from_pretrained(pretrained("bert"))
    kind = hf.AutoModelForTokenClassification if task == "tokens" else hf.AutoModelForSequenceClassification
    model = kind.from_pretrained(run / "model")
    model.load_state_dict(SEEN.pop("weights"))  # the same new head
    examples = [stock_example(task, row, tokenizer, model.config.label2id) for row in MAKERS[task]()]
    by_ids = {tuple(example["input_ids"]): example for example in examples}
    batches = [[by_ids[ids] for ids in batch[:8]] for batch in SEEN["batches"][:20]]
    collate = (hf.DataCollatorForTokenClassification if task == "tokens" else hf.DataCollatorWithPadding)(tokenizer)
    options = {"max_steps": 20, "learning_rate": 5e-3, "warmup_steps": 3, "weight_decay": 0.01, "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": [], "use_cpu": not torch.cuda.is_available()}
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path / "trainer", **options), collate, batches)
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=collate)
    trainer.train()

    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert len(theirs) == 20
    assert column(run) == pytest.approx(theirs, abs=1e-4)
    assert np.ptp(theirs) > 0.05, "the weights moved enough for a wrong update to show"


def trained(tmp_path, model, task, **changes):
    recipe = {"train__epochs": 12, "eval__every": 500, "optim__lr": 5e-3}
    run = finetune(tmp_path, model, **task_files(tmp_path, task) | recipe | changes)
    return run, MAKERS[task](12, 1), json.loads((run / "run.json").read_text())["results"]


@pytest.mark.parametrize("kind", ["bert", "llama", "t5"])
def test_a_tagger_learns_and_is_ready_for_pipeline(tmp_path, pretrained, kind):
    run, held, results = trained(tmp_path, pretrained(kind), "tokens")
    tag = hf.pipeline("token-classification", run / "model", ignore_labels=[])
    predicted = []
    for row in held:
        pieces = tag(" ".join(row["tokens"]))
        starts = np.cumsum([0, *(len(word) + 1 for word in row["tokens"][:-1])])
        predicted.append([next(piece["entity"] for piece in pieces if piece["end"] > start) for start in starts])
    expected = [row["tags"] for row in held]
    assert 0.55 < results["eval/entity_f1"] == pytest.approx(seqeval.f1_score(expected, predicted))
    assert results["eval/accuracy"] == pytest.approx(seqeval.accuracy_score(expected, predicted))
    assert json.loads((run / "run.json").read_text())["facts"]["headline"] == "eval/entity_f1"
    (_, by_type), (_, confusion) = class_tables(run)
    assert sorted(row[0] for row in by_type[1:]) == ["LOC", "PER"]
    assert {"LOC", "PER"} <= set(confusion[0])


def test_a_regression_learns_and_is_ready_for_pipeline(tmp_path, pretrained):
    run, held, results = trained(tmp_path, pretrained("bert"), "regression")
    values = [each["score"] for each in hf.pipeline("text-classification", run / "model")([r["text"] for r in held])]
    labels = [row["label"] for row in held]
    assert 0.8 < results["eval/pearson"] == pytest.approx(stats.pearsonr(labels, values)[0], abs=1e-4)
    assert results["eval/spearman"] == pytest.approx(stats.spearmanr(labels, values)[0], abs=1e-4)
    assert results["eval/loss"] == pytest.approx(np.mean(np.subtract(values, labels) ** 2), abs=1e-4)
    assert not column(run, "train/accuracy") and not class_tables(run)


def test_several_labels_are_learnt_and_ready_for_pipeline(tmp_path, pretrained):
    run, held, results = trained(tmp_path, pretrained("bert"), "multi-label", train__epochs=20)
    answers = hf.pipeline("text-classification", run / "model")([row["text"] for row in held], top_k=None)
    predicted = [[each["score"] > 0.5 for each in sorted(own, key=lambda each: each["label"])] for own in answers]
    expected = [[label in row["label"] for label in "ab"] for row in held]
    for average in ("micro", "macro"):
        assert 0.8 < results[f"eval/{average}_f1"] == pytest.approx(f1_score(expected, predicted, average=average))


def test_minus_one_hundred_is_a_value_like_any_other(tmp_path, pretrained):
    rows = write(tmp_path / "a.jsonl", [row | {"label": -100 * (n % 2)} for n, row in enumerate(records(6))])
    files = {"data__train": rows, "data__validation": rows, "train__micro_batch_size": 4}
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


@pytest.mark.parametrize(
    ("rows", "status", "hint"),
    [
        (MAKERS["tokens"](), 2, "set task=tokens"),
        (MAKERS["multi-label"](), 2, "set task=multi-label"),
        ([row | {"label": n % 8 / 2} for n, row in enumerate(graded())], 0, "set task=regression"),
        ([row | {"label": ["a", "b", "a, b"][n % 3]} for n, row in enumerate(graded())], 0, "set task=multi-label"),
    ],
)
def test_auto_stays_classification_and_names_the_likelier_task(tmp_path, pretrained, capsys, rows, status, hint):
    flags = settings(tmp_path, pretrained("bert"), data__train=write(tmp_path / "a.jsonl", rows), train__steps=1)
    assert command(*flags) == status
    assert hint in (notices := capsys.readouterr().err)
    assert status or "BertForSequenceClassification" in notices and "classification into" in notices  # noqa: RUF021


@pytest.mark.parametrize("task", NEW_TASKS)
def test_compare_gives_every_metric_an_interval(tmp_path, pretrained, capsys, task):
    flags = settings(tmp_path, "", model__name=None, train__steps=2, **task_files(tmp_path, task))
    assert command("compare", pretrained("bert"), pretrained("gpt2"), "--seeds=2", "--json", *flags) == 0
    summary = json.loads(capsys.readouterr().out)
    before, after = summary["metrics"].values()
    (differences,) = summary["differences"].values()
    assert differences.keys() == before.keys() >= summary["majority"].keys() > set()
    for key, difference in differences.items():
        assert difference["mean"] == pytest.approx(after[key]["mean"] - before[key]["mean"])
        assert difference["low"] <= difference["mean"] <= difference["high"]


def test_a_lengthened_tagger_trains_with_lora(tmp_path, pretrained):
    changes = task_files(tmp_path, "tokens") | {"model__positions": 100, "model__lora__rank": 2}
    changes |= {"model__lora__also_train": ["position_embeddings"]}
    run = finetune(tmp_path, pretrained("bert"), train__steps=4, optim__schedule="1-sqrt", **changes)
    assert json.loads((run / "run.json").read_text())["facts"]["max_length"] == 100
    assert column(run, "eval/loss")[-1] < column(run, "eval/loss")[0] - 0.05
    assert command("predict", run, tmp_path / "b.jsonl", "--out", tmp_path / "out.csv") == 0


@pytest.mark.parametrize(
    ("task", "metric"), [("tokens", "entity_f1"), ("regression", "spearman"), ("multi-label", "micro_f1")]
)
def test_a_task_passes_the_self_check_and_goes_by_its_own_metric(tmp_path, pretrained, capsys, task, metric):
    changes = task_files(tmp_path, task) | {"train__gradient_checkpointing": True, "train__steps": 1}
    run = finetune(tmp_path, pretrained("bert"), **changes)
    assert "gradient checkpointing on" in capsys.readouterr().err
    assert f"best_metric: eval/{metric}" in (run / "config.yaml").read_text()
