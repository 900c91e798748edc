import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from pipeline.experiments.model_comparison import paired_differences
from pipeline.finetuning.class_scores import class_tables
from pipeline.finetuning.example_scores import Scores, scores_path
from tests.helpers import column
from tests.pipeline.finetuning.labelled import command, records, settings, write


def scores(expected, predicted):
    return Scores(1.0 * (expected != predicted), np.ones(len(expected)), expected == predicted, expected, predicted)


def runs_of(rng, hardness, skill):
    """Three seeds of a model that is right on the examples easy enough for it. Seeds differ in luck."""
    expected = np.arange(len(hardness)) % 2
    wrong = (hardness + rng.normal(0, 0.3, len(hardness)) > skill + rng.normal(0, 0.1) for _ in range(3))
    return [scores(expected, expected ^ mistakes) for mistakes in wrong]


def test_weighted_metrics_are_scikit_learns_on_the_repeated_examples():
    rng = np.random.default_rng(0)
    for _ in range(20):
        expected, predicted, weights = rng.integers(5, size=12), rng.integers(6, size=12), rng.integers(3, size=12)
        metrics = scores(expected, predicted).metrics(weights.astype(float))
        expected, predicted = expected.repeat(weights), predicted.repeat(weights)
        assert metrics["macro_f1"] == pytest.approx(f1_score(expected, predicted, average="macro"))
        assert metrics["accuracy"] == pytest.approx((expected == predicted).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "least", "most"), [(0.0, 0, 6), (1.0, 54, 60)])
def test_equal_models_are_rarely_told_apart_and_unequal_ones_mostly(gain, least, most):
    rng, detected = np.random.default_rng(0), 0
    for _ in range(60):
        hardness = rng.normal(size=1000)
        first, second = runs_of(rng, hardness, 0.3), runs_of(rng, hardness, 0.3 + gain)
        detected += paired_differences(first, second, draws=40)["accuracy"].is_detectable
    assert least <= detected <= most


@pytest.mark.slow
def test_one_lucky_example_is_no_difference_even_if_all_seeds_agree():
    expected = np.arange(30) % 2
    first, second = scores(expected, expected ^ (np.arange(30) < 5)), scores(expected, expected ^ (np.arange(30) < 4))
    difference = paired_differences([first] * 3, [second] * 3)["accuracy"]
    assert difference.mean == pytest.approx(1 / 30)
    assert not difference.is_detectable


def test_the_first_format_of_scores_still_opens(tmp_path):
    (tmp_path / "scores").mkdir()
    columns = '{"loss": [1.0, 5.0], "targets": [1, 2], "correct": [true, false]}'
    (tmp_path / "scores" / "step-3.json").write_text(f'{{"version": 1, "examples": {columns}}}')
    assert Scores.load(scores_path(tmp_path, 3)).metrics() == {"loss": 2.0, "exact_match": 0.5}


@pytest.mark.slow
def test_compare_resumes_and_tells_a_better_model_from_an_equal_one(tmp_path, pretrained, capsys):
    base, twin = pretrained("bert"), shutil.copytree(pretrained("bert"), tmp_path / "twin")
    held = {"data__validation": write(tmp_path / "dev.jsonl", records(30, seed=1))}
    assert command(*settings(tmp_path / "taught", base, train__epochs=12, optim__lr=5e-3, eval__every=500, **held)) == 0
    taught = tmp_path / "taught" / "run" / "model"
    flags = settings(tmp_path, base, model__name=None, train__epochs=2, optim__lr=1e-4, **held)
    flags += ["--eval.best_metric=eval/macro_f1"]

    assert command("compare", base, twin, "--seeds", 2, *flags, "--train.time_limit_minutes=0.001") == 75
    capsys.readouterr()
    assert command("compare", base, twin, "--seeds", 2, *flags) == 0
    printed = capsys.readouterr()
    assert "from step 1" in printed.err
    assert printed.out.count("+0.0000  [+0.0000, +0.0000]  no detectable difference") == 3

    assert command("compare", base, taught, *flags, "--json") == 0
    printed = capsys.readouterr()
    assert printed.err.count("already finished") == 2
    summary = json.loads(printed.out)
    assert (summary["seeds"], summary["examples"]) == ([0, 1, 2], 30)
    before, after = (summary["metrics"][str(model)] for model in (base, taught))
    best = [max(column(run, "eval/macro_f1")[1:]) for run in summary["runs"][str(base)]]
    assert before["eval/macro_f1"]["values"] == best
    assert before["eval/loss"]["std"] > 0
    for key, difference in summary["differences"][str(taught)].items():
        assert difference["mean"] == pytest.approx(after[key]["mean"] - before[key]["mean"])
        assert difference["low"] < difference["mean"] < difference["high"]
        assert difference["verdict"] == "better"

    shutil.copy(taught / "model.safetensors", twin)
    assert command("compare", base, twin, *flags) == 2
    assert "has changed since it was fine-tuned" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kinds", "more", "message"),
    [
        (["bert"], [], "two or more different models"),
        (["bert", "bert"], [], "two or more different models"),
        (["bert", "gpt2"], ["--seeds=1"], "at least 2"),
        (["bert", "gpt2"], ["--model.name=x"], "Drop --model.name"),
        (["bert", "t5"], [], "different tasks"),
    ],
)
def test_compare_refuses_before_it_trains(tmp_path, pretrained, capsys, kinds, more, message):
    assert command("compare", *map(pretrained, kinds), *more, *settings(tmp_path, "", model__name=None)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_set_added_later_is_scored_as_if_it_had_been_there(tmp_path, pretrained, capsys):
    models = [shutil.copytree(pretrained("bert"), tmp_path / name) for name in ("a", "<b>|*c*")]
    test = {"eval__sets": {"test": write(tmp_path / "test.jsonl", records(9, seed=1) + records(3))}}

    def compare(folder, **changes):
        flags = settings(tmp_path / folder, "", model__name=None, train__steps=2, optim__lr=1e-5, **changes)
        assert command("compare", *models, "--seeds=2", *flags) == 0
        return capsys.readouterr(), json.loads((tmp_path / folder / "run" / "comparison.json").read_text())

    _, at_once = compare("at-once", checkpoint__pin=[1], **test)
    assert [path.name for path in tmp_path.glob("at-once/run/*/*/checkpoints/*")] == ["step-00000001"] * 4
    compare("later")
    assert not [*tmp_path.glob("later/run/*/*/checkpoints/*")]
    printed, later = compare("later", **test)
    assert printed.err.count("already finished") == printed.err.count("Scoring") == 4
    for key, spread in at_once["metrics"][str(models[0])].items():
        assert later["metrics"][str(models[0])][key]["values"] == pytest.approx(spread["values"], abs=1e-5)
    assert later["differences"][str(models[1])]["eval/test/accuracy"]["verdict"] == "no detectable difference"
    assert later["majority"]["eval/test/accuracy"] == pytest.approx(1 / 3)
    for line in ("on 12 test examples", "(majority class)", "predicts one class", "of the 12 test texts are also"):
        assert line in printed.out
        assert all(line in (tmp_path / "later/run" / f"comparison.{kind}").read_text() for kind in ("md", "html"))
    assert "<b>" not in (tmp_path / "later/run/comparison.html").read_text()
    assert r"\<b\>\|\*c\*" in (tmp_path / "later/run/comparison.md").read_text()

    write(tmp_path / "test.jsonl", records(6, seed=2))
    printed, changed = compare("later", **test)
    assert printed.err.count("Scoring") == 4 and changed["metrics"] != later["metrics"]


def test_the_reports_tables_are_scikit_learns_and_bounded(tmp_path):
    assert class_tables(tmp_path) == []
    expected, predicted = np.random.default_rng(0).integers(3, size=(2, 50))
    replace(scores(expected, predicted), classes=[*"xyz"]).save(scores_path(tmp_path, 4))
    (_, by_class), (_, confusion) = class_tables(tmp_path)
    assert [row[3] for row in sorted(by_class[1:])] == [f"{f:.3f}" for f in f1_score(expected, predicted, average=None)]
    assert [row[1:] for row in confusion] == [[*"xyz"], *confusion_matrix(expected, predicted).astype(str).tolist()]

    scores(np.arange(500), np.arange(500) // 2).save(scores_path(tmp_path, 5))
    (_, by_class), (_, confusion) = class_tables(tmp_path)
    assert (len(by_class), len(confusion)) == (101, 17)
    assert sum(int(cell) for row in confusion[1:] for cell in row[1:]) == 500
    scores_path(tmp_path, 5).write_text("{")
    assert class_tables(tmp_path) == []
