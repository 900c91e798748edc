import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score
from transformers import AutoConfig

from pipeline.experiments import model_comparison
from pipeline.experiments.compared_runs import drop_checkpoints
from pipeline.experiments.model_comparison import NO_DIFFERENCE, paired_differences
from pipeline.finetuning import splits
from pipeline.finetuning.class_scores import class_tables
from pipeline.finetuning.example_scores import Scores, scores_path
from pipeline.finetuning.settings import FinetuneConfig
from pipeline.runs.settings import config_from_arguments
from tests import helpers
from tests.helpers import column, files, status
from tests.pipeline.finetuning.labelled import command, records, settings, write

MODELS = ["a", "<b>|*c*"]


def scores(expected, predicted):
    return Scores(1.0 * (expected != predicted), np.ones(len(expected)), expected == predicted, expected, predicted)


def runs_of(rng, hardness, skill):
    """Three seeds of a model that is right on the examples easy enough for it. Seeds differ in luck."""
    expected = np.arange(len(hardness)) % 2
    wrong = (hardness + rng.normal(0, 0.3, len(hardness)) > skill + rng.normal(0, 0.1) for _ in range(3))
    return [scores(expected, expected ^ mistakes) for mistakes in wrong]


def test_weighted_metrics_are_scikit_learns_on_the_repeated_examples():
    rng = np.random.default_rng(0)
    for _ in range(8):
        expected, predicted, weights = rng.integers(5, size=12), rng.integers(6, size=12), rng.integers(3, size=12)
        metrics = scores(expected, predicted).metrics(weights.astype(float))
        expected, predicted = expected.repeat(weights), predicted.repeat(weights)
        assert metrics["macro_f1"] == pytest.approx(f1_score(expected, predicted, average="macro"))
        assert metrics["accuracy"] == pytest.approx((expected == predicted).mean())


def test_equal_models_are_rarely_told_apart_and_unequal_ones_mostly():
    rng = np.random.default_rng(0)

    def verdicts(gain, trials):
        pairs = [(runs_of(rng, each, 0.3), runs_of(rng, each, 0.3 + gain)) for each in rng.normal(size=(trials, 500))]
        return [paired_differences(first, second, draws=30)["accuracy"].verdict for first, second in pairs]

    assert verdicts(0, 30).count(NO_DIFFERENCE) >= 27
    assert verdicts(1, 10).count("better") >= 9
    assert verdicts(-1, 2) == ["worse"] * 2


def test_one_lucky_example_is_no_difference_even_if_all_seeds_agree():
    expected = np.arange(30) % 2
    first, second = scores(expected, expected ^ (np.arange(30) < 5)), scores(expected, expected ^ (np.arange(30) < 4))
    difference = paired_differences([first] * 3, [second] * 3, draws=200)["accuracy"]
    assert difference.mean == pytest.approx(1 / 30)
    assert difference.verdict == NO_DIFFERENCE


def test_a_lower_loss_is_better():
    expected = np.arange(100) % 2
    differences = paired_differences([scores(expected, 0 * expected)] * 2, [scores(expected, expected)] * 2, draws=50)
    assert differences["loss"].low < differences["loss"].mean == -0.5 < differences["loss"].high < 0
    assert {each.verdict for each in differences.values()} == {"better"}


def test_the_first_format_of_scores_still_opens(tmp_path):
    (tmp_path / "scores").mkdir()
    columns = '{"loss": [1.0, 5.0], "targets": [1, 2], "correct": [true, false]}'
    (tmp_path / "scores" / "step-3.json").write_text(f'{{"version": 1, "examples": {columns}}}')
    assert Scores.load(scores_path(tmp_path, 3)).metrics() == {"loss": 2.0, "exact_match": 0.5}


@pytest.fixture(scope="module")
def first_comparison(tmp_path_factory, pretrained):
    """A folder with two equal models, and their comparison in `run`, which was stopped once."""
    folder = tmp_path_factory.mktemp("compared")
    for name in MODELS:
        shutil.copytree(pretrained("bert"), folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(model_comparison, "DRAWS", 50)
        assert compare(train__time_limit_minutes=0.001) == 75
        assert compare() == 0
    return folder


@pytest.fixture
def compared(first_comparison, tmp_path, monkeypatch):
    """Works in a copy of that."""
    monkeypatch.chdir(shutil.copytree(first_comparison, tmp_path / "copy"))
    monkeypatch.setattr(model_comparison, "DRAWS", 50)


def shared_flags(**changes):
    usual = {"model__name": None, "train__steps": 2, "optim__lr": 1e-5, "eval__best_metric": "eval/macro_f1"}
    return settings(Path(), "", **usual | changes)


def compare(*options, **changes):
    return command("compare", *MODELS, "--seeds=2", *shared_flags(**changes), *options)


def saved_result():
    return json.loads(Path("run/comparison.json").read_text())


@pytest.mark.slow
def test_compare_resumes_and_finds_no_difference_between_equal_models(compared):
    result = saved_result()
    assert result["runs"]["a"] == ["run/a-e6c632/seed-0", "run/a-e6c632/seed-1"]  # where earlier releases put them
    assert status(result["runs"]["a"][0])["starts"] == [0, 1]
    assert not [*Path("run").glob("*/*/checkpoints/*")]
    best = [max(column(run, "eval/macro_f1")[1:]) for run in result["runs"]["a"]]
    assert result["metrics"]["a"]["eval/macro_f1"]["values"] == best
    assert result["metrics"]["a"]["eval/loss"]["std"] > 0
    none = {"mean": 0, "low": 0, "high": 0, "verdict": NO_DIFFERENCE}
    assert result["differences"][MODELS[1]] == dict.fromkeys(["eval/loss", "eval/accuracy", "eval/macro_f1"], none)
    assert "<b>" not in Path("run/comparison.html").read_text()
    assert r"\<b\>\|\*c\*" in Path("run/comparison.md").read_text()


@pytest.mark.slow
def test_finished_runs_are_kept_when_a_seed_is_added_unless_their_model_has_changed(compared, pretrained, capsys):
    before = files("run/a-e6c632/seed-0")
    assert compare("--seeds=3", "--json") == 0
    printed = capsys.readouterr()
    assert "Run 2 of 2: " in printed.err and files("run/a-e6c632/seed-0") == before
    assert json.loads(printed.out) == saved_result() and saved_result()["seeds"] == [0, 1, 2]

    with Path("a/config.json").open("a") as file:
        file.write("\n")
    assert compare() == 2
    assert "a has changed since" in capsys.readouterr().err


@pytest.mark.slow
def test_a_set_added_later_is_scored_as_if_it_had_been_there(compared, capsys):
    test = {"eval__sets": {"test": write(Path("test.jsonl"), records(9, seed=1) + records(3))}}
    assert compare(**test) == 0
    printed = capsys.readouterr()
    later = saved_result()
    assert printed.err.count("Scoring") == 4 and "Run 1" not in printed.err
    assert later["differences"][MODELS[1]]["eval/test/accuracy"]["verdict"] == NO_DIFFERENCE
    assert later["majority"]["eval/test/accuracy"] == pytest.approx(1 / 3)
    for line in ("on 12 test examples", "(majority class)", "predicts one class", "of the 12 test texts are also"):
        assert line in printed.out
        assert all(line in Path(f"run/comparison.{kind}").read_text() for kind in ("md", "html"))

    at_once = shared_flags(model__name="a", out="at-once", checkpoint__pin=[1], **test)
    assert command(*at_once) == 0
    first_seed = {key: spread["values"][0] for key, spread in later["metrics"]["a"].items()}
    assert first_seed == pytest.approx(status("at-once")["results"], abs=1e-5)
    drop_checkpoints(config_from_arguments(FinetuneConfig, at_once))
    assert [path.name for path in Path("at-once/checkpoints").iterdir()] == ["step-00000001"]

    write(Path("test.jsonl"), records(6, seed=2))
    assert compare(**test) == 0
    assert capsys.readouterr().err.count("Scoring") == 4 and saved_result()["metrics"] != later["metrics"]


@pytest.mark.slow
def test_nothing_is_compared_if_a_run_has_diverged(compared, capsys):
    diverged = status("run/a-e6c632/seed-1") | {"state": "failed", "diverged": True, "results": {}}
    Path("run/a-e6c632/seed-1/run.json").write_text(json.dumps(diverged))
    assert compare() == 2
    printed = capsys.readouterr()
    assert "since a-e6c632/seed-1 diverged" in printed.err and not printed.out


@pytest.mark.slow
def test_runs_that_drew_another_split_get_no_new_companions(compared, monkeypatch, capsys):
    def load_splits(config, kind, earlier=None):
        today = real(config, kind)
        return replace(today, validation=today.validation[1:]) if earlier and earlier.run else today

    real = splits.load_splits
    monkeypatch.setattr(splits, "load_splits", load_splits)
    shutil.rmtree("run/a-e6c632/seed-1")
    assert compare() == 2 and "by an earlier rule" in capsys.readouterr().err


@pytest.mark.slow
def test_only_its_own_unchanged_results_are_replaced(compared):
    Path("run/comparison.md").write_text("my own notes")
    assert compare() == 0
    assert [path.read_text() for path in Path("run").glob("comparison-*")] == ["my own notes"]
    assert "with a 95% interval" in Path("run/comparison.md").read_text()


@pytest.mark.slow
def test_pretrain_compare_ranks_fine_tuning_runs_among_themselves(compared, uninterrupted, capsys):
    assert helpers.command("compare", "run/a-e6c632", "--json") == 0
    found = json.loads(capsys.readouterr().out)["runs"]
    assert [(each["rank"], list(each["settings"])) for each in found] == [(1, ["seed"]), (2, ["seed"])]
    assert helpers.command("compare", "run/a-e6c632", uninterrupted, "--json") == 0
    assert json.loads(capsys.readouterr().out)["not_comparable"][0].startswith("objective: classification in")


@pytest.mark.parametrize(
    ("models", "more", "message"),
    [
        (["a"], [], "two or more different models"),
        (["a", "./a"], [], "two or more different models"),
        (["a", "b"], ["--seeds=1"], "at least 2"),
        (["a", "b"], ["--model.name=x"], "Drop --model.name"),
        (["a", "b"], ["--out=null"], "No folder for the runs"),
        (["a", "b"], ["--train.branch_from=a", "--model.type=bert"], "would start from the same weights"),
        (["a", "t5"], [], "different tasks"),
    ],
)
def test_compare_refuses_before_it_trains(tmp_path, monkeypatch, capsys, models, more, message):
    monkeypatch.chdir(tmp_path)
    for name, kind in {"a": "bert", "b": "bert", "t5": "t5"}.items():
        AutoConfig.for_model(kind).save_pretrained(name)
    assert command("compare", *models, *shared_flags(), *more) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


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
