"""Texts -> hashes of their runs of words, with no Python step for each word.

Case, punctuation and spacing are ignored. In a script without spaces, each letter counts as part of a word.
Stored MinHash signatures depend on every choice here.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

BATCH_CHARS = 1 << 18
PIECE_CHARS = 1 << 16  # at a time, so that the arrays stay in the processor's cache
MAX_WORD_LETTERS = 64  # a longer word, such as a protein, is taken for text without spaces
WORD = 4  # the weight of a whole word
_WEIGHTS = {  # of a letter, by the start of its Unicode name
    **dict.fromkeys(["CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "YI"], WORD // 2),
    **dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR", "TAI", "JAVANESE", "BALINESE"], WORD // 4),
}
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 1 << 64)
_entries = np.zeros(0x110000, np.uint32)  # by code point, filled as they are met: the whole table takes a second


class Words:
    """The words of some texts, end to end. Those of text `i` are `bounds[i]` to `bounds[i + 1]`."""

    def __init__(self, texts: Sequence[str]) -> None:
        texts = [unicodedata.normalize("NFKC", text) for text in texts]
        pieces = [_split(piece, offset) for piece, offset in _pieces("\n".join(texts) + "\n")]
        places, hashes, self._weights = map(np.concatenate, zip(*pieces, strict=True))
        self.bounds = places.searchsorted(np.cumsum([0, *(len(text) + 1 for text in texts)]))
        self.hash = _Hasher(hashes)

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The start and stop of every run of `length` words. A shorter text is one run."""
        counts = np.diff(self.bounds)
        marks = np.cumsum(self._weights, dtype=np.int64)
        word_at = np.append(np.repeat(np.arange(len(marks)), self._weights), len(marks))
        stops = word_at.take(marks - self._weights + (length * WORD - 1), mode="clip") + 1
        text_ends = np.repeat(self.bounds[1:], counts)
        is_kept = stops <= text_ends
        is_kept[self.bounds[:-1][counts > 0]] = True
        return np.flatnonzero(is_kept), np.minimum(stops, text_ends)[is_kept]

    def text_at(self, words: np.ndarray) -> np.ndarray:
        return self.bounds.searchsorted(words, side="right") - 1


def batched(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = 0
    size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 50
        if size >= BATCH_CHARS or stop == len(texts):
            yield texts[start:stop]
            start = stop
            size = 0


def mixed(hashes: np.ndarray) -> np.ndarray:
    """Every bit of the result depends on every bit given."""
    hashes = (hashes ^ (hashes >> 32)) * np.uint64(0xD6E8FEB86659FD93)
    return hashes ^ (hashes >> 32)


class _Hasher:
    """Gives a polynomial hash of any stretch of the values, from one running sum."""

    def __init__(self, values: np.ndarray) -> None:
        powers, self._inverses = _piece_powers() if len(values) <= PIECE_CHARS else _powers(len(values))
        self._sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values * powers[: len(values)], out=self._sums[1:])

    def __call__(self, starts: np.ndarray | slice, stops: np.ndarray | slice) -> np.ndarray:
        return (self._sums[stops] - self._sums[starts]) * self._inverses[starts]


def _powers(count: int) -> list[np.ndarray]:
    return [np.cumprod(np.full(count, base, np.uint64)) for base in (_BASE, _INVERSE)]


@cache
def _piece_powers() -> list[np.ndarray]:
    return _powers(PIECE_CHARS)


def _pieces(text: str) -> Iterator[tuple[str, int]]:
    start = 0
    while start < len(text):
        stop = start + PIECE_CHARS
        stop = max(text.rfind(" ", start, stop), text.rfind("\n", start, stop)) + 1 or stop
        yield text[start:stop], start
        start = stop


def _split(text: str, offset: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each word's place, hash and weight."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    entries = _entries.take(codes)
    if not entries.all():
        for code in np.unique(codes[entries == 0]).tolist():
            _entries[code] = _entry(chr(code))
        entries = _entries.take(codes)
    weights = entries.astype(np.uint8) & 7
    starts, stops = _edges(weights)
    too_long = np.flatnonzero(stops - starts > MAX_WORD_LETTERS)
    if too_long.size:
        for word in too_long:
            weights[starts[word] : stops[word]] = 1
        starts, stops = _edges(weights)
    return starts + offset, mixed(_Hasher(entries)(starts, stops)), weights[starts]


def _entry(character: str) -> int:
    """Never 0: the lower-case letter, and its weight in the last three bits. Between words the weight is 0."""
    is_letter = unicodedata.category(character)[0] in "LMN"
    weight = _WEIGHTS.get(unicodedata.name(character, "").partition(" ")[0], WORD) if is_letter else 0
    return (ord(character.casefold()[0]) + 1) << 3 | weight


def _edges(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_letter = weights > 0
    is_spaced = weights == WORD
    is_cut = np.ones(len(weights) + 1, bool)
    is_cut[1:-1] = ~(is_spaced[:-1] & is_spaced[1:])
    return np.flatnonzero(is_letter & is_cut[:-1]), np.flatnonzero(is_letter & is_cut[1:]) + 1
