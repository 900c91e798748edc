"""Sentinels and words of tokenizers and scripts that are unlike T5's and English."""

import numpy as np
import pytest
from transformers import ByT5Tokenizer, T5Tokenizer

from data_prep import open_corpus
from pipeline.objectives.mlm import MaskedTokens, WordStarts
from pipeline.objectives.span import SpanCorruption
from tests.helpers import CORPUS

TOKENIZER = open_corpus(CORPUS).load_tokenizer()  # byte-level, so each of these characters takes three tokens
CHINESE = "春眠不觉晓处处闻啼鸟夜来风雨声花落知多少"


def test_sentinels_are_those_that_the_models_were_trained_with():
    assert SpanCorruption(ByT5Tokenizer()).sentinels[:3].tolist() == [258, 257, 256]
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "a", "▁<extra_id_1>", "▁<extra_id_0>")]
    for appended in (0, 100):
        assert SpanCorruption(T5Tokenizer(vocab=pieces, extra_ids=appended)).sentinels.tolist() == [6, 5]
    assert SpanCorruption(TOKENIZER).sentinels[0] == TOKENIZER.convert_tokens_to_ids("<extra_id_0>")


def test_whole_words_without_spaces_are_whole_characters_at_the_rate():
    blocks = np.tile(TOKENIZER.encode(CHINESE * 2, add_special_tokens=False), (50, 1))
    batch = MaskedTokens(TOKENIZER, whole_word=True).collate(blocks, np.arange(50, dtype=np.uint64))
    by_character = (batch["labels"] != -100).reshape(50, 40, 3)
    assert by_character.mean() == pytest.approx(0.15)
    assert (by_character.all(axis=2) == by_character.any(axis=2)).all()


def test_text_that_was_split_into_words_keeps_them():
    words = ["春眠", " 不觉晓", " thrombosis", " 啼鸟"]
    pieces = [TOKENIZER.encode(word, add_special_tokens=False) for word in words]
    starts = WordStarts(TOKENIZER)(np.concatenate(pieces)[None])[0]
    assert np.flatnonzero(starts).tolist() == np.cumsum([0, *map(len, pieces[:-1])]).tolist()
