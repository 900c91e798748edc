"""`pretrain compare`"""

import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from data_prep import prepare
from tests.helpers import CORPUS, StopAt, command, history, run, status

RELEASED = CORPUS.with_name("checkpoint-v1")
MARKUP = '<script>alert("x")</script>[bold]\x1b[2J'


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compared(capsys, *words):
    capsys.readouterr()
    assert command("compare", *words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def edited(source, out, settings=(), **changes):
    """A copy of a run's records, as if it had had other settings."""
    out.mkdir(parents=True)
    shutil.copy(source / "metrics.jsonl", out)
    saved = json.loads((source / "run.json").read_text()) | changes
    assert saved["record"]["settings"].keys() >= {*settings}
    saved["record"]["settings"].update(settings)
    (out / "run.json").write_text(json.dumps(saved))
    return out


def test_finished_runs_are_ranked_and_only_differences_are_shown(alone, uninterrupted, tmp_path, capsys):
    slow = alone(optim__lr=1e-6, objective__mask_rate=0.3, eval__max_blocks=12)
    stopped = tmp_path / "stopped"
    run(stopped, hooks=[StopAt(2)])
    queued = tmp_path / "queued" / "slurm"
    queued.mkdir(parents=True)
    found = compared(capsys, stopped, slow, queued.parent, uninterrupted, slow)
    summary = [(each["run"], each["rank"], each["state"], each["step"]) for each in found["runs"]]
    assert summary == [
        (str(uninterrupted), 1, "finished", 6),
        (str(slow), 2, "finished", 6),
        (str(stopped), None, "stopped", 2),
        (str(queued.parent), None, "not started", 0),
    ]
    assert found["runs"][1]["value"] == history(slow)[-1]["eval/loss"]
    assert found["runs"][1]["settings"] == {"optim.lr": 1e-6, "objective.mask_rate": 0.3, "hooks": []}
    by_accuracy = compared(capsys, slow, uninterrupted, "--metric=eval/accuracy")["runs"]
    assert by_accuracy[0]["value"] > by_accuracy[1]["value"]


@pytest.mark.parametrize(
    "settings, reason",
    [
        (None, "block size: 32 in"),
        ({"eval.mask_rate": 0.3}, "eval.mask_rate: 0.15 in"),
        ({"eval.max_blocks": 4}, "eval.max_blocks: 12 in"),
        ({"data.isolate_documents": True}, "data.isolate_documents: false in"),
        ({"objective.name": "causal"}, "objective: mlm in"),
        ({"objective.name": "mine.py:Masking"}, "objective: mlm in"),
        ({"data.tokenizer": "0" * 32}, "tokenizer: "),
    ],
)
def test_losses_that_measure_other_things_are_not_ranked(uninterrupted, tmp_path, capsys, settings, reason):
    other = tmp_path / "other"
    if settings:
        edited(uninterrupted, other, settings)
    else:
        run(other, train__steps=1, data__block_size=16)
    found = compared(capsys, uninterrupted, other)
    assert [each["rank"] for each in found["runs"]] == [None, None]
    assert [line[: len(reason)] for line in found["not_comparable"]] == [reason]
    assert command("compare", uninterrupted, other) == 0
    assert reason in capsys.readouterr().out and reason in (tmp_path / "compare.html").read_text()


def test_limits_that_no_run_reaches_do_not_keep_runs_from_being_ranked(uninterrupted, tmp_path, capsys):
    roomy = [edited(uninterrupted, tmp_path / str(most), {"eval.max_blocks": most}) for most in (100, 2048)]
    assert [each["rank"] for each in compared(capsys, *roomy)["runs"]] == [1, 1]


@pytest.mark.slow
def test_runs_on_other_text_are_ranked_by_a_set_that_they_share(tmp_path, capsys):
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "the {name} {n} of it"}}\n' for n in range(200)))
        prepare([tmp_path / f"{name}.jsonl"], out=name, tokenizer=str(CORPUS / "tokenizer"), validation=0.3)
        run(f"runs/{name}", data__path=name, eval__sets={"held": str(CORPUS)}, train__steps=1)
    capsys.readouterr()
    assert command("compare", "runs") == 0
    printed = capsys.readouterr().out
    assert "validation set: " in printed and "--metric eval/held/loss" in printed
    assert (tmp_path / "runs" / "compare.html").exists()
    found = compared(capsys, *(tmp_path / "runs").glob("[!.]*"), "--metric", "eval/held/loss")
    assert [each["rank"] for each in found["runs"]] == [1, 2]


def test_a_run_of_the_first_release_differs_only_where_it_did(uninterrupted, capsys):
    found = compared(capsys, RELEASED, uninterrupted)
    sizes = {"model.config.hidden_size", "model.config.intermediate_size"}
    assert found["runs"][1]["settings"].keys() == {"optim.lr", "hooks", *sizes}
    assert not found["not_comparable"]


def test_a_few_runs_that_differ_in_many_settings_get_a_column_each(uninterrupted, tmp_path, capsys):
    keys = [key for key in status(uninterrupted)["record"]["settings"] if key.startswith("optim.")]
    assert command("compare", uninterrupted, edited(uninterrupted, tmp_path / "other", dict.fromkeys(keys, 7))) == 0
    assert ["optim.lr", "0.001", "7"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_the_page_has_a_colour_for_each_run_and_keeps_text_as_text(uninterrupted, tmp_path, capsys):
    for number in range(12):
        edited(uninterrupted, tmp_path / "runs" / f"<b>{number}", {"log.project": MARKUP * number})
    broken = edited(uninterrupted, tmp_path / "runs" / "broken", state="failed", diverged=True)
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train/loss": 1e9, "train/tokens": 2000, "eval/loss": null}\n{"step": 8, "tra')
    assert command("compare", "runs", "--out=page.html") == 0
    printed = capsys.readouterr().out
    assert "[bold]" in printed and "\x1b" not in printed and "diverged" in printed

    page = (tmp_path / "page.html").read_text()
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert "polyline" in tags and not tags & {"script", "b"}
    curves = set(re.findall(r'class="curve" style="color: (.*?)"><title>(.*?)<', page))
    assert len(curves) == len(dict(curves)) == 13
    assert ">tokens trained on<" in page and ">eval/loss<" in page
    assert ">1B<" not in page  # the axis is not stretched to the diverged loss


def test_mistakes_are_named(uninterrupted, capsys):
    mistakes = {
        "is not a run folder": ["nowhere"],
        "Did you mean 'eval/loss'": [uninterrupted, "--metric=eval/los"],
    }
    for message, words in mistakes.items():
        assert command("compare", *words) == 2
        assert message in capsys.readouterr().err


def test_a_run_that_finished_without_recovering_is_not_ranked(uninterrupted, tmp_path, capsys):
    diagnoses = {"diverged": "The run has diverged at step 3."}
    recovered = edited(uninterrupted, tmp_path / "recovered", diagnoses=diagnoses)
    lost = edited(uninterrupted, tmp_path / "lost", diagnoses=diagnoses, results={"eval/loss": 80.0})
    found = compared(capsys, lost, recovered)["runs"]
    assert [(each["state"], each["rank"]) for each in found] == [("finished", 1), ("diverged", None)]


def test_the_direction_of_your_own_metric_is_never_guessed(uninterrupted, tmp_path, capsys):
    runs = [edited(uninterrupted, tmp_path / str(score), results={"eval/bleu": score}) for score in (10, 30)]
    assert command("compare", *runs, "--metric=eval/bleu") == 2
    assert "--best-mode" in capsys.readouterr().err
    assert compared(capsys, *runs, "--metric=eval/bleu", "--best-mode=max")["runs"][0]["value"] == 30
    told = edited(runs[0], tmp_path / "told", {"eval.best_metric": "eval/bleu", "eval.best_mode": "max"})
    assert compared(capsys, told, runs[1], "--metric=eval/bleu")["runs"][0]["value"] == 30


def test_only_its_own_unchanged_page_is_replaced(uninterrupted, tmp_path, capsys):
    edited(uninterrupted, tmp_path / "runs" / "a")
    for words, name in ((["runs/a"], "compare.html"), (["runs", "--out=notes.html"], "notes.html")):
        assert command("compare", *words) == command("compare", *words) == 0
        with_notes = (tmp_path / name).read_text() + "my notes"
        (tmp_path / name).write_text(with_notes)
        assert command("compare", *words) == 2
        assert "is not as blocktrain wrote it" in capsys.readouterr().err
        assert (tmp_path / name).read_text() == with_notes

    (tmp_path / "runs" / "compare.html").write_text("mine")
    assert command("compare", "runs") == command("compare", "runs") == 0
    assert [page.read_text() for page in tmp_path.glob("runs/compare-*")] == ["mine"]


@pytest.mark.slow
def test_it_imports_no_torch():
    code = "import sys; from pipeline.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    root = CORPUS.parents[2]
    subprocess.run([sys.executable, "-c", code, "compare", RELEASED], env={"PYTHONPATH": root}, check=True)
