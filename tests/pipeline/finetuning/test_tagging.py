"""Reading tagged words, aligning them to pieces, and scoring entities."""

import numpy as np
import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics as seqeval

from data_prep.common.errors import UserError
from pipeline.batch import NO_TARGET
from pipeline.finetuning.encoding import ExampleEncoder
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.alignment import windows
from pipeline.finetuning.kinds.kind import Answer
from pipeline.finetuning.kinds.tokens import TaggedWords, Tokens
from pipeline.finetuning.settings import LabelledData

SENTENCES = [(("#", "Ann", "Lée", '"'), ("O", "B-PER", "I-PER", "O")), (("#tag", "007"), ("O", "B-NUM"))]
CONLL = '#\tO\nAnn\tB-PER\nLée\tI-PER\n"\tO\n\n#tag\tO\n007\tB-NUM\n'
TAGS = ["O", *(f"{role}-{kind}" for role in "BIES" for kind in ("A", "B-c"))]


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return TaggedWords(LabelledData(**options)).read(str(path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", CONLL),
        ("a.tsv", "word\ttag\n" + CONLL.replace("\n\n", "\n\t\n\n").rstrip()),
        ("a.txt", CONLL.replace("\n", " \r\n").encode("utf-16")),
        ("train", "\ufeff-DOCSTART- -X- -X- O\n\n# id = 1\n" + CONLL.replace("\t", " NN  I-NP ")),
        (
            "a.jsonl",
            '{"text": "x", "tokens": ["#", "Ann", "Lée", "\\""], "ner_tags": ["O", "B-PER", "I-PER", "O"]}\n'
            '{"text": "x", "tokens": ["#tag", "007"], "ner_tags": ["O", "B-NUM"]}',
        ),
        ("a.csv", "words,tags\n\"['#' 'Ann' 'Lée' '\"\"']\",\"['O', 'B-PER', 'I-PER', 'O']\"\n#tag 007,O B-NUM\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_sentences(tmp_path, name, content):
    assert [(example.texts, example.label) for example in read(tmp_path / name, content)] == SENTENCES


def test_the_annotators_name_is_not_the_tag(tmp_path):
    (example,) = read(tmp_path / "a.iob2", "# sent_id = 1\n1\tAnna\tB-PER\t-\tmaria\n2\tleft\tO\t-\t-\n")
    assert (example.texts, example.label) == (("Anna", "left"), ("B-PER", "O"))


def test_conllu_has_named_columns_and_lines_that_are_no_words(tmp_path):
    rows = ["1-2 du _ _", "1 de de ADP", "2 le le DET", "2.1 x x X", "3 chat chat NOUN"]
    text = "# newdoc id = a\n# text = du chat\n" + "".join(row.replace(" ", "\t") + "\t_" * 6 + "\n" for row in rows)
    first, second = read(tmp_path / "a.conllu", f"{text}\n{text}", validation_group="document")
    assert (first.texts, first.label, first.lines) == (("de", "le", "chat"), ("ADP", "DET", "NOUN"), (4, 5, 7))
    assert first.group != second.group
    assert read(tmp_path / "a.conllu", text, label_field="ID")[0].label == ("1", "2", "3")
    with pytest.raises(UserError, match="no column 'pos'.*upos, xpos"):  # noqa: RUF043
        read(tmp_path / "a.conllu", text, label_field="pos")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", CONLL + "secret\n", "line 8: the line has 1 columns where the others have 2"),
        ("a.conll", CONLL.encode("cp1252"), "line 3: .*--data.encoding"),
        ("a.conll", CONLL.replace("I-PER", "I_PER"), "line 3: the tag 'I_PER' is neither O nor like B-TYPE"),
        ("a.jsonl", '\n{"tokens": ["secret", "b"], "tags": ["O"]}', "line 2: the sentence has 2 words but 1 tags"),
        ("a.jsonl", '{"tokens": ["secret", "b"], "tags": ["O", null]}', "line 1, word 2: the tag is missing"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}, {message}") as error:
        Tokens.classes_of(read(tmp_path / name, content), "label")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("tags", "line"),
    [
        ("B-A I-A O B-A O I-A", 6),
        ("B-A I-B B-A", 2),
        ("B-A E-A S-A B-A I-A O", 5),
        ("I-A I-A B-A O I-B", None),  # IOB1
        ("B-A I-A B-A O B-B", None),
    ],
)
def test_a_broken_sequence_is_named_with_its_line(tmp_path, capsys, tags, line):
    Tokens(TAGS).check(read(tmp_path / "a.conll", "".join(f"w {tag}\n" for tag in tags.split())), "train")
    notices = capsys.readouterr().err
    assert notices.endswith(f"all the same: {tmp_path / 'a.conll'}, line {line}\n") if line else not notices


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.tuples(*[st.sampled_from(TAGS)] * 2), min_size=1, max_size=6), min_size=1, max_size=3))
def test_entity_scores_are_seqevals(sentences):
    expected, predicted = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    answers = [Answer(tags, targets=len(tags)) for tags in predicted]
    weights = np.arange(len(sentences)) + 1.0
    found = Tokens(TAGS).score([Example((), tags, "") for tags in expected], answers).metrics(weights)
    pair = [[tags for count, tags in enumerate(side, 1) for _ in range(count)] for side in (expected, predicted)]
    for name in ("f1", "precision", "recall"):
        assert found[f"entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(*pair))
    assert found["accuracy"] == pytest.approx(seqeval.accuracy_score(*pair))


def test_plain_tags_get_an_accuracy():
    kind = Tokens(["ADP", "NOUN", "S"])
    found = kind.score([Example((), ("ADP", "NOUN"), "")], [Answer(("ADP", "S"), targets=2)]).metrics()
    assert (kind.headline, found) == ("eval/accuracy", {"loss": 0, "accuracy": 0.5, "macro_f1": 1 / 3})


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 40))
def test_windows_tag_every_word_once_and_with_context(sizes, room):
    firsts, length, tagged = np.cumsum([0, *sizes[:-1]]), sum(sizes), []
    for pieces, words in windows(firsts, length, room):
        inside = range(length)[pieces]
        assert len(inside) == min(room, length)
        for first in firsts[words]:
            assert max(0, first - room // 8) in inside and min(length - 1, first + room // 8) in inside
        tagged += range(len(sizes))[words]
    assert tagged == [*range(len(sizes))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "openai-community/gpt2", "google-t5/t5-small", ""],
)
def test_a_tag_is_on_its_words_first_piece_under_every_kind_of_tokenizer(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name) if name else hf.ByT5Tokenizer()  # which gives no offsets
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    plain = ("Unbelievably", ",", "New York", "isn't", "http://a.b/c", "small")
    odd = ("a", "\u200b", "", "\ufe0f", "😀", "word")
    examples = [Example(words, tuple("abcdef"), "") for words in (plain, odd)]
    whole, split = (Tokens("abcdef").encode(ExampleEncoder(tokenizer, limit, limit), examples) for limit in (128, 8))

    ids, labels = (whole.columns[column][0] for column in ("input_ids", "labels"))
    assert ids.tolist() == tokenizer(" ".join(plain))["input_ids"]
    words = np.split(ids, np.flatnonzero(labels != NO_TARGET))[1:]
    spelt = [tokenizer.decode(word, skip_special_tokens=True) for word in words]
    assert [word.replace(" ", "") for word in spelt] == [word.replace(" ", "") for word in plain]
    assert split.lengths.max() == 8
    firsts = []
    for encoded in (whole, split):
        ids, labels = (np.concatenate(encoded.columns[column]) for column in ("input_ids", "labels"))
        assert labels[labels != NO_TARGET].tolist() == [*range(6)] * 2
        firsts.append(ids[labels != NO_TARGET].tolist())
    assert firsts[0] == firsts[1]


@pytest.mark.parametrize(
    ("content", "tags"),
    [("a b c\nd e\n", None), ("a\nb\nc\n\nd\ne\n", None), ("a O\nb O\nc O\n\nd O\ne O", ("O", "O"))],
)
def test_text_to_tag_may_be_running_or_in_columns(tmp_path, content, tags):
    (tmp_path / "new.txt").write_text(content)
    reader = TaggedWords(LabelledData(), needs_labels=False)
    first, second = (example for _, example in reader.rows(reader.sources(str(tmp_path / "new.txt"))))
    assert (first.texts, second.texts, second.label) == (("a", "b", "c"), ("d", "e"), tags)
