import random
from collections import Counter
from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep.common.errors import UserError
from pipeline.config.loader import load_config
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.classification import Classification, OneLabel
from pipeline.finetuning.kinds.multi_label import SeveralLabels
from pipeline.finetuning.kinds.regression import OneNumber
from pipeline.finetuning.kinds.tokens import TaggedWords
from pipeline.finetuning.model import KINDS
from pipeline.finetuning.settings import FinetuneConfig, LabelledData
from pipeline.finetuning.splits import held_out, load_splits
from pipeline.training.task import NEW_RUN, Earlier
from tests.pipeline.finetuning.labelled import MAKERS, graded, records, write

STRATA = Classification.classes_in


def read(path, **options):
    return [(*example.texts, example.label) for example in OneLabel(LabelledData(**options)).read(str(path))]


def splits(tmp_path, train, validation=None, task="auto", earlier=NEW_RUN, **data):
    data |= {"train": write(tmp_path / "train.jsonl", train)}
    data |= {"validation": write(tmp_path / "dev.jsonl", validation)} if validation else {}
    return load_splits(
        load_config(FinetuneConfig, {"data": data, "task": task}), KINDS.get(task, Classification), earlier
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'text,label\n"Fine, thanks",NA\nNot at all,007\n'),
        ("a.csv", "Export of May;\r\n\r\nReview;Label\r\nFine, thanks;NA \r\n;\r\nNot at all;007\r\n".encode("utf-16")),
        ("a.txt", b"\xef\xbb\xbfid\tlabel\tsentence\n1\tNA\tFine, thanks\n2\t007\tNot at all"),
        ("a.json", b'[{"Text": "Fine, thanks", "LABEL": "NA"},\n {"Text": "Not at all", "LABEL": " 007"}]'),
    ],
)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [("Fine, thanks", "NA"), ("Not at all", "007")]


def test_a_file_with_two_readings_is_settled_by_finetunes_own_flags(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('text\tlabel\n"\tO\nhi\tO\n"\tO\n')
    with pytest.raises(UserError, match=r"--data.format quoted-tsv.*--data.format unquoted-tsv"):
        read(path)
    assert read(path, format="unquoted-tsv") == [('"', "O"), ("hi", "O"), ('"', "O")]
    assert read(path, format="quoted-tsv") == [("\tO\nhi\tO\n", "O")]
    path.write_text("great film\tpos\nbad film\tneg\nok film\tpos\n")
    with pytest.raises(UserError, match=r"no header row.*--data.text_field"):
        read(path)


def test_labels_of_any_type_become_their_spelling(tmp_path):
    labels = {1: "1", 2.0: "2", 0.5: "0.5", False: "false", "e\u0301": "é", "-1": "-1"}
    write(tmp_path / "a.jsonl", [{"text": "x", "label": label} for label in labels])
    assert [label for _, label in read(tmp_path / "a.jsonl")] == list(labels.values())
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x", "y"], "label": [0.0, 3.0]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("x", "0"), ("y", "3")]


def test_the_text_is_found_beside_a_wordy_label_and_a_pair(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"id": "a1", "q": "Is it so", "a": "It is so", "gold": {"name": "quite true"}}])
    assert read(path, pair_field="a", label_field="gold.name") == [("Is it so", "It is so", "quite true")]
    with pytest.raises(UserError, match=r"any of these fields: id, q, a\. Choose with --data.text_field"):
        read(path, label_field="gold.name")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "secret"}, "the label .* is missing"),
        ({"text": "secret", "label": None}, "the label .* is missing"),
        ({"text": "secret", "label": float("nan")}, "the label .* is missing"),
        ({"text": "secret", "label": " "}, "the label .* is missing"),
        ({"text": "secret", "label": ["a", "b"]}, "holds several values"),
        ({"text": " ", "label": "a"}, "the text is empty"),
        ({"label": "a"}, "has no field 'text'"),
    ],
)
def test_a_faulty_record_is_named_by_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 4: .*{message}") as error:
        read(write(tmp_path / "a.jsonl", [*records(3), record, *records(3)]))
    assert "secret" not in str(error.value)


def test_all_missing_labels_are_reported_at_once(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\none,\ntwo,x\nthree,\n")
    with pytest.raises(UserError, match=r"line 2: the label.*1 more: .*line 4"):
        read(tmp_path / "a.csv")


def test_a_readers_advice_names_the_setting_of_finetune_and_works(tmp_path):
    (tmp_path / "a.csv").write_bytes("text,label\ncafé noir,x\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 2.*--data\.encoding"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", encoding="cp1252") == [("café noir", "x")]


def test_a_label_seen_only_in_validation_is_named_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"dev\.jsonl, line 4: the label 'none' never occurs in .*train\.jsonl"):
        splits(tmp_path, records(), [*records(3, seed=1), {"text": "x", "label": "none"}])


def test_doubtful_classes_may_be_meant(tmp_path, capsys):
    train = [{"text": f"t{n}", "label": label} for n, label in enumerate(["10", "2", "Spam.", "spam", "2.0"])]
    found = splits(tmp_path, train, train[:1], trust_labels=True)
    assert found.classes == ["2", "2.0", "10", "Spam.", "spam"]
    notices = capsys.readouterr().err
    assert "5 of the 5 classes have one example" in notices
    assert "1 of the 1 validation texts are also training texts" in str(found.leaks[0])


@pytest.mark.parametrize(
    ("labels", "message"), [("aaaa", "two labels or more"), (range(30), "holds no classes"), ("ab", "too few examples")]
)
def test_sets_that_cannot_be_classified_are_refused(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        splits(tmp_path, [{"text": f"t{number}", "label": label} for number, label in enumerate(labels)])


@pytest.mark.parametrize("task", ["tokens", "multi-label"])
def test_records_of_another_task_are_refused_with_its_name(tmp_path, task):
    with pytest.raises(UserError, match=f"set task={task}"):
        splits(tmp_path, MAKERS[task]())


@pytest.mark.parametrize(
    ("labels", "task"), [([n / 2 for n in range(8)], "regression"), (["a", "b", "a, b"], "multi-label")]
)
def test_auto_refuses_labels_of_a_likelier_task(tmp_path, labels, task):
    rows = [row | {"label": labels[n % len(labels)]} for n, row in enumerate(graded())]
    with pytest.raises(UserError, match=f"set task={task}.*set task=classification"):
        splits(tmp_path, rows)
    assert len(splits(tmp_path, rows, task="classification").classes) == len(labels)


def test_the_split_is_stratified_and_the_same_in_every_release():
    labels = ["common"] * 200 + ["rare"] * 20 + ["pair"] * 2 + ["lone"]
    _, validation = held_out([Example((f"t{n}",), label, "") for n, label in enumerate(labels)], 0.1, STRATA)
    assert Counter(example.label for example in validation) == {"common": 20, "rare": 2, "pair": 1}
    assert [example.texts[0] for example in validation[-4:]] == ["t183", "t210", "t211", "t221"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("abcd")), min_size=1), st.floats(0.01, 0.99))
def test_a_split_loses_nothing_leaks_nothing_and_ignores_order(pairs, share):
    examples = [Example((str(text),), label, str(line)) for line, (text, label) in enumerate(pairs)]
    train, validation = held_out(examples, share, STRATA)
    assert Counter(train + validation) == Counter(examples)
    assert not {example.texts for example in train} & {example.texts for example in validation}
    assert {example.label for example in train} == {label for _, label in pairs}
    assert set(held_out(random.Random(0).sample(examples, len(examples)), share, STRATA)[1]) == set(validation)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", '{"text": "x", "label": ["b", "a", "a"]}\n{"text": "y", "label": []}', "label"),
        ("a.jsonl", '{"text": "x", "label": {"a": 1, "b": true, "c": 0}}\n{"text": "y", "label": {"a": 0}}', "label"),
        ("a.csv", 'text,label\nx,"a, b"\ny,\n', "label"),
        ("a.csv", "text,label\nx,\"['a', 'b']\"\ny,[]\n", "label"),
        ("a.csv", "text,label\nx,\"('a', 'b')\"\ny,()\n", "label"),
        ("a.csv", "text,label\nx,\"{'b', 'a'}\"\ny,set()\n", "label"),
        ("a.csv", "text,label\nx,\"[np.str_('a'), np.str_('b')]\"\ny,[]\n", "label"),
        ("a.csv", "text,label\nx,b|a\ny,\n", "label"),
        ("a.csv", "text,a,b,c\nx,1,TRUE,0\ny,0,,0.0\n", "a,b,c"),
    ],
)
def test_several_labels_may_be_written_in_the_usual_ways(tmp_path, name, content, field):
    (tmp_path / name).write_text(content)
    examples = SeveralLabels(LabelledData(label_field=field)).read(str(tmp_path / name))
    assert [example.label for example in examples] == [("a", "b"), ()]


@pytest.mark.parametrize(
    ("reader", "label", "message"),
    [
        (SeveralLabels, [0, 1, 0], "a row of flags"),
        (SeveralLabels, "{'a': 1, 'b': 0}", "a row of flags"),
        (SeveralLabels, {"a": 0.7}, "neither 0 nor 1"),
        (SeveralLabels, None, "is missing"),
        (OneNumber, "3,5", "decimal point"),
        (OneNumber, "inf", "no number"),
        (OneNumber, "", "is missing"),
    ],
)
def test_a_label_that_could_be_misread_is_refused(tmp_path, reader, label, message):
    rows = [{"text": "x", "label": "1"}, {"text": "y", "label": label}]
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        reader(LabelledData()).read(write(tmp_path / "a.jsonl", rows))


def test_marked_copies_of_a_sentence_stay_on_one_side(tmp_path):
    rng, rows = random.Random(0), []
    for document in range(40):
        words = [f"w{rng.randrange(999)}" for _ in range(60)]
        for marked in range(4):
            text = " ".join([*words[:marked], f"[[ {words[marked]} ]]", *words[marked + 1 :], "more" * (marked % 2)])
            rows.append({"text": text, "label": "ab"[marked % 2], "meta": {"document": document}})

    for group in (None, "text", "meta.document"):
        found = splits(tmp_path, rows, validation_group=group)
        assert not found.leaks and len(found.validation) == 16
        backwards = splits(tmp_path, rows[::-1], validation_group=group)
        assert {e.texts for e in backwards.validation} == {e.texts for e in found.validation}
    assert not splits(tmp_path, [row | {"id": n // 2} for n, row in enumerate(rows)], validation_group="id").leaks
    with pytest.raises(UserError, match=r"no field 'id'. Give --data.validation_group"):
        splits(tmp_path, rows, validation_group="id")

    released = Earlier(SimpleNamespace(settings={"data.version": 1}))  # a branch of it, too, keeps its split
    (leak,) = splits(tmp_path, rows, earlier=released).leaks
    assert leak.count == leak.size == 16
    assert not splits(tmp_path, rows, earlier=released, validation_group="text").leaks


def test_a_group_of_most_examples_is_trained_on():
    for name in "abcdefgh":
        examples = [Example((f"t{n}",), "x", "", group=name * (n > 3)) for n in range(40)]
        assert len(held_out(examples, 0.25, STRATA)[1]) == 1


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", ["Spam.", "ham", "spam"] * 2, r"'Spam.' \(.*line 1\) and 'spam' \(.*line 3\) differ only"),
        ("multi-label", [["2"], ["3", "2.0"]] * 3, "differ only in spelling"),
        ("regression", [1.5, 2.0, 0.5, 4.0], "line 4 holds the sum"),
        ("regression", [1500, 2000, 500, 700], "Scale the labels"),
    ],
)
def test_labels_that_look_like_mistakes_are_refused_unless_they_are_meant(tmp_path, task, labels, message):
    rows = [{"text": f"t{number}", "label": label} for number, label in enumerate(labels)]
    with pytest.raises(UserError, match=f"{message}.*data.trust_labels=true"):
        splits(tmp_path, rows, task=task)
    meant = splits(tmp_path, rows, task=task, trust_labels=True)
    resumed = Earlier(SimpleNamespace(settings={"data.version": meant.version}), is_resumed=True)
    assert splits(tmp_path, rows, task=task, earlier=resumed) == meant


def test_a_class_label_gives_its_names(tmp_path):
    names = datasets.ClassLabel(names=["O", "B-PER"])
    features = datasets.Features(text=datasets.Value("string"), label=names, tags=datasets.List(names))
    table = datasets.Dataset.from_dict({"text": ["a b"] * 2, "label": [1, -1], "tags": [[1, 0]] * 2}, features=features)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        for names_classes, labels in ((True, ["B-PER", None]), (False, ["1", "-1"])):
            reader = OneLabel(LabelledData(), names_classes=names_classes)
            assert [example.label for _, example in reader.rows(reader.sources(str(path)))] == labels
        assert TaggedWords(LabelledData()).read(str(path))[0].label == ("B-PER", "O")
