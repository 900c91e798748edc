"""Words -> pieces, and the windows of them that fit the model. A word's tag goes on its first piece."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil

import numpy as np
from transformers import PreTrainedTokenizerBase

from data_prep.common.errors import UserError

CONTEXT_SHARE = 8  # this part of a window, at each inner edge, is only context: its words are tagged in the next
Pieces = tuple[np.ndarray, np.ndarray]  # a sentence's ids, and the place of each word's first


def split_words(tokenizer: PreTrainedTokenizerBase, sentences: Sequence[Sequence[str]]) -> Iterator[Pieces]:
    """Tokenize each sentence. The ids are those of the running text, as `transformers.pipeline` will tokenize it."""
    if not tokenizer.is_fast:
        yield from (_word_by_word(tokenizer, words) for words in sentences)
        return
    texts = [" ".join(words) for words in sentences]
    tokens = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    for words, ids, offsets in zip(sentences, tokens["input_ids"], tokens["offset_mapping"], strict=True):
        sizes = np.array([len(word) for word in words])
        word_ends = np.cumsum(sizes + 1) - 1
        starts, ends = np.array(offsets, int).reshape(-1, 2).T
        firsts = np.maximum.accumulate(ends).searchsorted(word_ends - sizes, side="right")
        has_own_pieces = firsts[-1] < len(ids) and (starts[firsts] < word_ends).all() and np.diff(firsts).all()
        yield (np.array(ids, np.int32), firsts) if has_own_pieces else _word_by_word(tokenizer, words)


def _word_by_word(tokenizer: PreTrainedTokenizerBase, words: Sequence[str]) -> Pieces:
    """Give every word a piece, if only the unknown token: without offsets, or where words vanish or share one."""
    stand_in = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    spaced = [words[0], *(f" {word}" for word in words[1:])]
    pieces = [ids or [stand_in] for ids in tokenizer(spaced, add_special_tokens=False, verbose=False)["input_ids"]]
    return np.fromiter(chain.from_iterable(pieces), np.int32), np.cumsum([0, *map(len, pieces[:-1])])


def windows(firsts: np.ndarray, length: int, room: int) -> Iterator[tuple[slice, slice]]:
    """Yield the pieces of each window, and the words that are tagged in it. Every word is, once and in order."""
    context = room // CONTEXT_SHARE
    stride = room - 2 * context
    count = 1 + max(0, ceil((length - room) / stride))
    bounds = [0, *firsts.searchsorted(np.arange(1, count) * stride + context), len(firsts)]
    for number in range(count):
        start = max(0, min(number * stride, length - room))  # the last is as full as the others
        if bounds[number] < bounds[number + 1]:
            yield slice(start, start + room), slice(bounds[number], bounds[number + 1])


class Frame:
    """The special tokens that a tokenizer puts around one text, with their token types."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, names: Sequence[str]) -> None:
        framed = tokenizer("a")
        ids = framed["input_ids"]
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.size = len(ids) - len(bare)
        starts = [start for start in range(self.size + 1) if ids[start : start + len(bare)] == bare]
        if not bare or not starts:
            raise UserError(f"It is unclear where a {type(tokenizer).__name__} puts a text. Choose another model.")
        self.before = starts[0]
        self._stop = self.before + len(bare)
        self._columns = {name: framed[name] for name in names if name in framed}

    def around(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        row = {}
        for name, column in self._columns.items():
            inner = ids.tolist() if name == "input_ids" else [column[self.before]] * len(ids)
            row[name] = np.array([*column[: self.before], *inner, *column[self._stop :]], np.int32)
        return row
