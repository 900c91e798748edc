"""The fast back end for WordPiece and Unigram gives AutoTokenizer's ids, or is not used."""

import random
import unicodedata

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, T5Tokenizer

from data_prep.tokenizing import plain_words, words
from data_prep.tokenizing.encoder import Disagreement, Encoder
from data_prep.tokenizing.segmenting import WordPiece
from tests.data_prep.samples import AWKWARD, stories

SPACES = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\v", "\f", "\x1c", "\x85", "\xa0", "\u2028", "\u3000", "\u200b"]
JOINERS = ["\u0301", "\u0308\u0301", "\u0338", "\u200d", "\u0600", "\u0d4e", "\u0e33", "\uff9e", "\U0001f3fd", "\ufe0f"]
OTHERS = ["▁", "##", "\0", "\x07", "\ufffd", "\u1100", "\u1161", "가", "ㅏ", "漢", "字", "ｶ", "¨", "ﬁ", "İ", "Σ", "😀"]
PLAIN = [*"aaabbcABéÉ-=.,{}1", "ab", "abc", "C++", "ZZ", "<x>", "---", "a" * 60, "-" * 50]


def hard_texts(count, seed, extra=()):
    pick = random.Random(seed)
    kinds = [PLAIN * 3 + SPACES[:7], [*PLAIN, *SPACES, *OTHERS, *extra], [*PLAIN, *SPACES, *OTHERS, *JOINERS, *extra]]
    return ["".join(pick.choices(pick.choice(kinds), k=pick.randrange(30))) for _ in range(count)]


def fast_rows(encoder, texts):
    """From the back end itself, since the encoder would hide one that raises."""
    assert encoder.name == "word tables"
    ids, lengths = encoder._backends.fast(texts)
    return [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]


def made_up(kind, seed=0, normalizer=None, pre_tokenizer=None, added=()):
    pick = random.Random(seed)
    pieces = [*"abc-.e漢", *("".join(pick.choices("aabc-é{", k=pick.randint(1, 4))) for _ in range(80))]
    if kind == "wordpiece":
        tokens = dict.fromkeys(["<unk>", *pieces, *(f"##{piece}" for piece in pick.sample(pieces, 60))])
        model = models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="<unk>")
        usual = pre_tokenizers.BertPreTokenizer()
    else:
        tokens = dict.fromkeys(["<unk>", *pieces, "a▁b", *["▁"] * (seed % 2), *(f"▁{each}" for each in pieces[::3])])
        model = models.Unigram([(token, pick.choice([-1.1, -2.2, -3.3, -9 * pick.random()])) for token in tokens], 0)
        usual = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend = Tokenizer(model)
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer or usual
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    tokenizer.add_tokens(list(added))
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
@pytest.mark.parametrize("seed", range(5))
def test_random_vocabularies_and_hard_texts_get_the_librarys_ids(monkeypatch, kind, seed):
    monkeypatch.setattr(plain_words, "CHUNK_CHARS", 2000)
    monkeypatch.setattr(words, "MAX_REMEMBERED", 200)
    folding = normalizers.Sequence([normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase()])
    normalizer = [None, normalizers.BertNormalizer(), normalizers.NFC(), normalizers.NFKC(), folding][seed]
    added = ["C++", AddedToken("ZZ", single_word=True), AddedToken("<x>", lstrip=True, rstrip=True, normalized=False)]
    tokenizer = made_up(kind, seed, normalizer, added=added)
    encoder = Encoder(tokenizer, parse_special=True)
    for texts in [*(hard_texts(200, seed + n, ["<unk>"]) for n in range(2)), AWKWARD, [""], [" ", ""], ["\u0301"]]:
        assert fast_rows(encoder, texts) == tokenizer(texts, add_special_tokens=False).input_ids
    assert 0 < len(encoder._backends.fast._remembered.words) <= 200


@pytest.mark.parametrize(
    "change",
    [
        {"added": ["a b"]},
        {"added": ["a¨"], "normalizer": normalizers.NFKC()},  # which then has a space in it
        {"normalizer": normalizers.Replace(Regex("c a"), "b")},
        {"normalizer": normalizers.Prepend("c")},
        {"pre_tokenizer": pre_tokenizers.Metaspace(split=False)},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="first")]
            )
        },
    ],
)
def test_a_tokenizer_that_may_look_across_spaces_is_left_to_the_library(capsys, change):
    assert Encoder(made_up("unigram", **change), parse_special=False).name == "tokenizers"
    assert not capsys.readouterr().err  # by its parts, not by the luck of a probe


def test_plain_words_do_not_reach_the_library_and_common_ones_are_encoded_once(monkeypatch):
    encoder = Encoder(made_up("wordpiece", normalizer=normalizers.BertNormalizer()), parse_special=False)
    fast = encoder._backends.fast
    given, library, encode = [], fast._library, fast._encode
    monkeypatch.setattr(fast, "_library", lambda texts: given.extend(texts) or library(texts))
    encoder.encode([*stories(200), "Привет, 漢字! a\u0301"])
    assert given == ["a\u0301"]
    sizes = []
    monkeypatch.setattr(fast, "_encode", lambda new: sizes.append(len(new)) or encode(new))
    encoder.encode([*stories(200), "unheard"])
    assert sizes[0] == 1


def test_the_running_comparison_guards_it(monkeypatch):
    encoder = Encoder(made_up("wordpiece"), parse_special=False)
    assert encoder.name == "word tables"
    right = WordPiece.__call__
    monkeypatch.setattr(WordPiece, "__call__", lambda *given: (right(*given)[0] ^ 1, right(*given)[1]))
    with pytest.raises(Disagreement):
        encoder.encode(["cab bac"])


@pytest.mark.slow
def test_scores_keep_their_last_bit_since_it_decides_between_equal_paths():
    pick = random.Random(0)
    runs = ["-" * length for length in range(1, 60)]
    for _ in range(10):
        pieces = [(piece, float(np.float32(-pick.uniform(8, 12)))) for piece in ("▁", "-", "---")]
        tokenizer = T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces], extra_ids=0)
        expected = tokenizer(runs, add_special_tokens=False).input_ids
        encoder = Encoder(tokenizer, parse_special=False)
        assert fast_rows(encoder, runs) == expected
        encoder.distrust()
        assert encoder.encode(runs)[0].tolist() == [id for row in expected for id in row]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_published_tokenizers_on_hard_texts_and_every_kind_of_character(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["C++", AddedToken("<x>", lstrip=True, rstrip=True)])
    characters = [chr(code) for code in range(0x3400) if code < 0x400 or unicodedata.category(chr(code))[0] in "MZ"]
    texts = [f"{each}a {each}\u0301 b{each} c{each}d" for each in characters]
    texts += [*hard_texts(700, 0, tokenizer.all_special_tokens[:4]), *("-" * length for length in range(200))]
    expected = tokenizer(texts, add_special_tokens=False).input_ids
    assert fast_rows(Encoder(tokenizer, parse_special=True), texts) == expected
