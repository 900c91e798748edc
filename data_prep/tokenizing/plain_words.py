"""Encode words without the library, where a table of characters can stand for its normalizer and pre-tokenizer."""

from __future__ import annotations

import unicodedata
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from data_prep.tokenizing import ragged
from data_prep.tokenizing.backends import HIDDEN, Encoded, built_from
from data_prep.tokenizing.segmenting import END, MAX_WORD_CHARS, Trie, Unigram, WordPiece, code_points

if TYPE_CHECKING:
    import pyarrow

CHUNK_CHARS = 1 << 17  # for the model at a time: Unigram takes about 200 bytes a character
_JOINING_LETTERS = "\u0d4e\u0e33\u0eb3\uff9e\uff9f"  # part of a neighbour's grapheme, as marks are
_UNSEEN, _OTHER, _LETTER, _ALONE = range(4)  # what a character is; the last is a word of its own, as punctuation is


class PlainWords:
    """A character is plain if it becomes one character, whatever plain ones stand around it."""

    def __init__(self, definition: dict[str, Any], model: WordPiece | Unigram) -> None:
        self._model = model
        parts = {name: definition[name] for name in ("normalizer", "pre_tokenizer")}
        bare = built_from(parts | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
        self.normalized = bare.normalizer.normalize_str if bare.normalizer else str
        self._pre_tokenizer = bare.pre_tokenizer
        self._kinds = np.full(0x10001, _UNSEEN, np.uint8)  # by code point; the last stands for all above
        self._kinds[[END, -1]] = _OTHER
        self._normal = np.zeros(len(self._kinds), np.int32)
        added = [token["content"] for token in definition["added_tokens"] if HIDDEN not in token["content"]]
        spelt = [self.normalized(token).replace(" ", "") for token in added]  # BERT puts spaces around Chinese
        self._added = Trie(dict.fromkeys(spelt, 0)) if added else None

    def split(self, text: str) -> list[str]:
        """What the library would give to its model."""
        return [word for word, _ in self._pre_tokenizer.pre_tokenize_str(self.normalized(text))]

    def encode(self, words: pyarrow.Array) -> tuple[Encoded, np.ndarray, list[str]]:
        """A row for each word. Then the places of those that are not plain, whose rows are empty, and those words."""
        import pyarrow.compute

        text = ragged.to_flat(words, np.uint8)[0].tobytes().decode()
        sizes = ragged.numbers(pyarrow.compute.utf8_length(words), np.int64)
        ends = np.cumsum(sizes)
        codes, kinds = self._looked_up(text)
        odd = [np.flatnonzero(kinds == _OTHER)]
        if self._added:
            odd += [found for _, found, _ in self._added.matches(np.append(codes, END), np.arange(len(codes)))]
        is_plain = sizes <= MAX_WORD_CHARS
        is_plain[np.searchsorted(ends, np.concatenate(odd), "right")] = False
        ids = np.empty(0, np.uint32)
        lengths = np.zeros(len(sizes), np.int64)
        chosen = np.flatnonzero(is_plain & (sizes > 0))
        if len(chosen):
            is_kept = np.repeat(is_plain, sizes)
            ids, lengths[chosen] = self._in_parts(codes[is_kept], kinds[is_kept] == _ALONE, sizes[chosen])
        places = np.flatnonzero(~is_plain)
        spans = zip((ends - sizes)[places].tolist(), ends[places].tolist(), strict=True)
        return (ids, lengths), places, [text[start:end] for start, end in spans]

    def _looked_up(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Each character's normal form and kind."""
        codes = np.minimum(code_points(text), len(self._kinds) - 1, dtype=np.intp)
        for code in np.unique(codes[self._kinds.take(codes) == _UNSEEN]).tolist():
            self._learn(code)
        return self._normal.take(codes), self._kinds.take(codes)

    def _learn(self, code: int) -> None:
        character = chr(code)
        normal = self.normalized(character).strip(" ")
        kind = _OTHER
        if len(normal) == 1 and _stands_alone(character) and _stands_alone(normal) and normal != self._model.word_start:
            words = self.split(f"a{character}a")
            if words == [f"{self._model.word_start}a{normal}a"]:
                kind = _LETTER
            elif words == ["a", normal, "a"]:
                kind = _ALONE
            self._normal[code] = ord(normal)
        self._kinds[code] = kind  # last, since another thread may be reading

    def _in_parts(self, codes: np.ndarray, is_alone: np.ndarray, sizes: np.ndarray) -> Encoded:
        """Cuts words at their punctuation, as BERT does, and encodes each distinct part once."""
        if not is_alone.any():
            return self._in_chunks(codes, sizes)
        word_starts = np.cumsum(sizes) - sizes
        is_start = is_alone | np.roll(is_alone, 1)
        is_start[word_starts] = True
        starts = np.flatnonzero(is_start)
        parts = ragged.from_rows(codes, np.diff(starts, append=len(codes))).dictionary_encode()
        distinct, bounds = ragged.to_flat(parts.dictionary, np.int32)
        table = ragged.from_rows(*self._in_chunks(distinct, np.diff(bounds)))
        ids, ends = ragged.to_flat(table.take(parts.indices), np.uint32)
        return ids, np.diff(ends[np.searchsorted(starts, word_starts)], append=len(ids))

    def _in_chunks(self, codes: np.ndarray, sizes: np.ndarray) -> Encoded:
        starts = np.concatenate([[0], np.cumsum(sizes)])
        cuts = np.searchsorted(starts, np.linspace(0, len(codes), len(codes) // CHUNK_CHARS + 2))
        chunks = [self._model(codes[starts[a] : starts[b]], sizes[a:b]) for a, b in pairwise(np.unique(cuts))]
        return np.concatenate([ids for ids, _ in chunks]), np.concatenate([lengths for _, lengths in chunks])


def joins_neighbour(word: str) -> bool:
    """Whether it may form one grapheme with a space beside it. A mark only ever joins what is before it."""
    return _is_modifier(word[0]) or (_is_modifier(word[-1]) and unicodedata.category(word[-1])[0] != "M")


def _is_modifier(character: str) -> bool:
    category = unicodedata.category(character)
    is_prefix_or_skin_tone = "\U00011000" <= character < "\U00012000" or "\U0001f3fb" <= character <= "\U0001f3ff"
    return category[0] == "M" or category in ("Cf", "Cn") or character in _JOINING_LETTERS or is_prefix_or_skin_tone


def _stands_alone(character: str) -> bool:
    """False for all that compose with a neighbour, as the letters of Hangul do."""
    name = unicodedata.name(character, "")
    is_jamo = "HANGUL" in name and "SYLLABLE" not in name
    return unicodedata.category(character)[0] in "LNPS" and not _is_modifier(character) and not is_jamo
