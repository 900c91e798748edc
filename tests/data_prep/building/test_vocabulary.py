"""`prep tokenizer`."""

import unicodedata

import pytest
from transformers import AutoTokenizer

from data_prep import UserError, prepare, train_tokenizer
from data_prep.building import vocabulary
from data_prep.building.settings import TextSettings
from data_prep.cli import main
from data_prep.corpus.store import Framing
from tests.data_prep.samples import contents, stories, write_jsonl

MARKED = [unicodedata.normalize("NFC", text) for text in ("हिन्दी किताबें", "ภาษาที่น่ารู้", "Ọjọ́ àìkú ẹ̀kọ́")]


@pytest.fixture
def inputs(tmp_path):
    extra = [f"{text} <mask> [MASK] </s> {number}" for text in MARKED for number in range(30)]
    return write_jsonl(tmp_path / "a.jsonl", stories(100) + extra)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "style", "around", "framing"),
    [
        ("bpe", None, ([2], [3]), Framing(2, 3, 3)),
        ("bpe", "decoder", ([], []), Framing(None, 3, None)),
        ("wordpiece", None, ([2], [3]), Framing(2, 3, 3)),
        ("unigram", None, ([], [3]), Framing(None, 3, None)),
        ("unigram", "encoder", ([2], [3]), Framing(2, 3, 3)),
    ],
)
def test_a_trained_tokenizer_serves_every_kind_of_model(tmp_path, inputs, kind, style, around, framing):
    report = train_tokenizer(inputs, out=tmp_path / "tok", vocab_size=1000, kind=kind, style=style)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tok")
    plain = lambda text: tokenizer.encode(text, add_special_tokens=False)  # noqa: E731
    assert report.vocab_size == len(tokenizer) <= 1000 and report.unknown_rate == 0 and 1 <= report.tokens_per_word < 5
    assert dict(tokenizer("a cat")).keys() == {"input_ids", "attention_mask"}
    assert tokenizer.encode("a cat") == around[0] + plain("a cat") + around[1]
    assert tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(100)]) == list(range(5, 105))
    assert sorted(tokenizer.all_special_ids) == list(range(105))
    for text in MARKED:
        assert tokenizer.decode(plain(text)) == text
    assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(MARKED[0])) == 2  # marks break no word
    assert plain(f"The {tokenizer.mask_token} cat") == [*plain("The"), tokenizer.mask_token_id, *plain(" cat")]
    assert tokenizer.decode([*plain("The"), *plain(" cat"), *plain(" purrs")]) == "The cat purrs"  # as fill-mask does
    corpus = prepare(inputs, tokenizer=tmp_path / "tok", out=tmp_path / "out", validation=0)
    assert corpus.framing == framing
    assert corpus.token_counts()[2:105].sum() == 190  # the separators, and nothing from the text


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_more_characters_than_ids_are_reported_as_unknown(tmp_path, kind):
    texts = [" ".join(chr(0xAC00 + n * 7 + k) * 2 for k in range(7)) + " a b" for n in range(100)]
    report = train_tokenizer(write_jsonl(tmp_path / "a.jsonl", texts), out=tmp_path / "tok", vocab_size=200, kind=kind)
    assert report.vocab_size <= 200 and report.unknown_rate > 0.1


def test_the_sample_is_bounded_and_drawn_from_everywhere(tmp_path):
    texts = stories(1000)
    forward, backward = (
        vocabulary._sample(write_jsonl(tmp_path / "a.jsonl", order), TextSettings(), tmp_path / "out", 30_000)
        for order in (texts, texts[::-1])
    )
    assert forward == backward and 20_000 < sum(map(len, forward)) <= 30_000
    assert {texts.index(text) // 200 for text in forward} == set(range(5))


def test_the_command_reports_and_never_overwrites_unasked(tmp_path, inputs, capsys):
    line = ["tokenizer", str(inputs), "--out", str(tmp_path / "tok"), "--vocab-size", "400"]
    main(line)
    assert "tokens per word, unknown rate 0.000%" in capsys.readouterr().out
    before = contents(tmp_path)
    for options, message in [
        ({}, "--overwrite"),
        ({"out": tmp_path, "overwrite": True}, "something other than a tokenizer"),
        ({"overwrite": True, "vocab_size": 100}, "at least 300"),
        ({"overwrite": True, "min_chars": 9999}, "no text to train on"),
    ]:
        with pytest.raises(UserError, match=message):
            train_tokenizer(inputs, **{"out": tmp_path / "tok", **options})
    main([*line, "--overwrite"])
    assert contents(tmp_path) == before
    (tmp_path / "tok/tokenizer_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"as `prep tokenizer` wrote it: tokenizer_config\.json"):
        train_tokenizer(inputs, out=tmp_path / "tok", overwrite=True)


def test_the_figures_are_held_out_even_for_one_document(tmp_path):
    words = [f"{first}{second}{third}ish" for first in "bcdfg" for second in "aeiou" for third in "klmnprst"]
    (tmp_path / "a.txt").write_text(" ".join(words))
    report = train_tokenizer(tmp_path / "a.txt", out=tmp_path / "tok", vocab_size=2000)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert len(tokenizer.tokenize(" ".join(words[:100]))) == 100  # it learnt each word that it saw by heart
    assert report.tokens_per_word >= 2
    assert report.trained_chars + report.measured_chars == len(" ".join(words))
