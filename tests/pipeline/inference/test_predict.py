import csv
import json
import shutil

import pytest
import torch
import transformers as hf

from pipeline.config.loader import load_config
from pipeline.finetuning.settings import FinetuneConfig, LabelledData
from pipeline.inference import predictions
from pipeline.inference.predictor import Predictor
from pipeline.runs import owned
from tests.helpers import files
from tests.pipeline.finetuning import labelled
from tests.pipeline.finetuning.labelled import MAKERS, command, finetune, records, results, task_files, write


@pytest.fixture
def tuned(pretrained):
    return lambda task: labelled.tuned(pretrained, task)


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("task", MAKERS)
def test_rows_keep_their_order_and_give_the_runs_own_metrics(tmp_path, tuned, monkeypatch, capsys, task):
    monkeypatch.setattr(predictions, "CHUNK_ROWS", 5)
    run, out = tuned(task), tmp_path / "new" / "out.jsonl"
    moved = shutil.copytree(run / "model", tmp_path / "moved")  # the head alone tells the task
    for model in (run, moved):
        capsys.readouterr()
        assert command("predict", model, run.parent / "b.jsonl", "--out", out, "--batch-size", 2) == 0
        printed = {f"eval/{key}": float(value) for key, value in map(str.split, capsys.readouterr().out.splitlines())}
        assert printed == pytest.approx(results(run), abs=2e-4)
    rows = lines(out)
    assert [dict([*row.items()][:-2]) for row in rows] == lines(run.parent / "b.jsonl")
    assert all([*row][-2:] == ["prediction", "score"] for row in rows)
    if task == "tokens":
        assert all(len(row["tokens"]) == len(row["prediction"]) == len(row["score"]) for row in rows)
    if task == "text-to-text":
        model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(moved), hf.AutoTokenizer.from_pretrained(moved)
        inputs = tokenizer(rows[0]["text"], return_tensors="pt")
        steps = model.generate(**inputs, output_scores=True, return_dict_in_generate=True).scores
        assert rows[0]["score"] == pytest.approx(torch.cat(steps).softmax(-1).amax(-1).prod().item(), rel=1e-3)


def test_plain_lines_get_what_pipeline_gives(tmp_path, tuned, capsys):
    run, texts = tuned("classification"), [row["text"] for row in records(9, seed=2)]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    capsys.readouterr()
    assert command("predict", run, tmp_path / "new.txt", "--out", tmp_path / "out.jsonl") == 0
    assert not capsys.readouterr().out
    answers = hf.pipeline("text-classification", run / "model")(texts)
    assert lines(tmp_path / "out.jsonl") == [
        {"text": text, "prediction": answer["label"], "score": pytest.approx(answer["score"], abs=1e-5)}
        for text, answer in zip(texts, answers, strict=True)
    ]


def test_a_table_keeps_every_row_and_runs_no_formula(tmp_path, tuned, capsys):
    texts = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "-1.5", 'one, "two"\nthree', ""]
    rows = [{"text": text, "score": -2, "=x": None, "label": "new" if text == "@a" else None} for text in texts]
    source, out = write(tmp_path / "a.jsonl", rows), tmp_path / "out.csv"
    assert command("predict", tuned("classification"), source, "--out", out) == 0
    with out.open(newline="", encoding="utf-8") as file:
        header, *cells = csv.reader(file)
    assert header == ["text", "'=x", "label", "input_score", "prediction", "score"]
    assert [row[0] for row in cells] == [*(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert [bool(row[4]) for row in cells] == [True] * 8 + [False] and cells[0][3] == "-2"
    printed = capsys.readouterr()
    assert "1 rows have no text" in printed.err and "1 rows have a label that the model lacks" in printed.err
    assert printed.out.endswith("accuracy 0.0000\nmacro_f1 0.0000\n") and "\nloss" not in f"\n{printed.out}"


def test_the_fields_are_those_of_the_run(tmp_path, pretrained):
    rows = [{"q": "the a", "a": row["text"], "gold": row["label"]} for row in records()]
    fields = {"data__text_field": "q", "data__pair_field": "a", "data__label_field": "gold"}
    run = finetune(
        tmp_path, pretrained("bert"), data__train=write(tmp_path / "a.jsonl", rows), train__steps=2, **fields
    )
    answer = hf.pipeline("text-classification", run / "model")({"text": "the a", "text_pair": rows[0]["a"]})
    export = shutil.copytree(run / "model", run / "exports" / "copy")
    for model in (run / "model", export, run / "checkpoints" / "step-00000002"):
        assert command("predict", model, tmp_path / "a.jsonl", "--out", tmp_path / "out.jsonl") == 0
        assert lines(tmp_path / "out.jsonl")[0]["score"] == pytest.approx(answer["score"], abs=1e-5)


def test_a_tagger_answers_in_the_windows_of_its_run(tmp_path, pretrained, capsys):
    run = finetune(tmp_path, pretrained("bert"), train__steps=1, data__max_length=8, **task_files(tmp_path, "tokens"))
    capsys.readouterr()
    assert command("predict", run, tmp_path / "b.jsonl", "--out", tmp_path / "out.jsonl") == 0
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(results(run)["eval/loss"], abs=2e-4)
    assert all(len(row["tokens"]) == len(row["prediction"]) for row in lines(tmp_path / "out.jsonl"))


def test_a_table_has_a_column_for_a_field_that_comes_late(tmp_path, tuned, monkeypatch):
    monkeypatch.setattr(predictions, "CHUNK_ROWS", 1)
    source = write(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "the", "note": "late"}])
    assert command("predict", tuned("classification"), source, "--out", tmp_path / "out.tsv") == 0
    rows = [line.split("\t")[:2] for line in (tmp_path / "out.tsv").read_text().splitlines()]
    assert rows == [["text", "note"], ["a", ""], ["the", "late"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("BASE a.jsonl --out old.csv", "has no head for a task"),
        ("RUN a.jsonl --out old.xlsx", "gives its format"),
        ("RUN old.csv --out old.csv", "is one of the inputs"),
        ("RUN a.jsonl --out bad.jsonl", "not as blocktrain wrote it"),
        ("RUN none.csv --out old.csv", "does not exist"),
        ("RUN a.jsonl --out old.csv --data.label_field=gold", "has no field 'gold'"),
        ("RUN a.jsonl bad.jsonl --out old.csv", "bad.jsonl, line 2"),
    ],
)
def test_a_refusal_leaves_the_output_as_it_was(tmp_path, monkeypatch, tuned, pretrained, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", records(3))
    write(tmp_path / "bad.jsonl", [{"text": "a"}, {"text": 1}])
    with owned.writing_file(tmp_path / "old.csv") as draft:
        draft.write_text("text\nold\n")
    before = files(tmp_path)
    models = {"BASE": pretrained("bert"), "RUN": tuned("classification")}
    assert command("predict", *(models.get(word, word) for word in words.split())) == 2
    assert message in capsys.readouterr().err
    assert files(tmp_path) == before


def test_two_writers_never_mix_and_an_edited_file_is_kept(tmp_path, tuned):
    run, out = tuned("classification"), tmp_path / "out.jsonl"
    first, second = (write(tmp_path / f"{text}.jsonl", [{"text": text}] * 3) for text in ("a", "the"))
    predictor = Predictor(load_config(FinetuneConfig, {"model.name": str(run)}), 2)
    statuses = []
    predictor.scorer.model.register_forward_hook(
        lambda *_: statuses.append(command("predict", run, second, "--out", out))
    )
    predictions.predict(predictor, predictor.kind.reader(LabelledData(), needs_labels=False), [first], out)
    assert statuses == [0, 0] and [row["text"] for row in lines(out)] == ["a"] * 3
    out.write_text(out.read_text().replace('"a"', '"corrected"'))
    assert command("predict", run, first, "--out", out) == 2 and "corrected" in out.read_text()
