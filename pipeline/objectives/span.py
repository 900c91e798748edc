"""T5's span corruption."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from data_prep.common.errors import UserError
from pipeline.batch import Arrays
from pipeline.data.hashing import lowest, uniform


class SpanCorruption:
    """Move spans from the input to the target, leaving a sentinel for each.

    Every block loses the same number of tokens in the same number of spans, so both lengths are fixed.
    """

    family = "span"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mask_rate: float = 0.15, mean_span: float = 3.0) -> None:
        if tokenizer.eos_token_id is None or tokenizer.pad_token_id is None:
            raise UserError("Span corruption needs a tokenizer with an end-of-sequence and a padding token.")
        self.rate = mask_rate
        self.mean_span = mean_span
        self.eos_id = tokenizer.eos_token_id
        self.sentinels = _sentinels(tokenizer)

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        size = blocks.shape[1]
        corrupted = min(max(1, round(size * self.rate)), size - 1)
        spans = min(max(1, round(corrupted / self.mean_span)), size - corrupted)
        if spans > len(self.sentinels):
            raise UserError(
                f"Span corruption of {size} tokens needs {spans} sentinels, and the corpus's tokenizer has no "
                f"<extra_id_{len(self.sentinels)}>. Use a T5 tokenizer or one from `prep tokenizer`, or shorter blocks."
            )
        sentinels = self.sentinels[:spans]
        kept = random_lengths(keys, 0, size - corrupted, spans)
        lost = random_lengths(keys, 1, corrupted, spans)
        alternating = np.stack([kept, lost], axis=2).ravel()
        is_lost = np.repeat(np.tile([False, True], kept.size), alternating).reshape(blocks.shape)
        return {
            "input_ids": self._marked(blocks[~is_lost], kept.cumsum(axis=1), sentinels),
            "labels": self._marked(blocks[is_lost], lost.cumsum(axis=1) - lost, sentinels),
        }

    def _marked(self, tokens: np.ndarray, places: np.ndarray, sentinels: np.ndarray) -> np.ndarray:
        """`tokens` cut into equal rows, each with the sentinels before its `places` and the end-of-sequence token."""
        count, spans = places.shape
        is_token = np.ones((count, len(tokens) // count + spans + 1), dtype=bool)
        np.put_along_axis(is_token, places + np.arange(spans), False, axis=1)
        is_token[:, -1] = False
        rows = np.empty(is_token.shape, np.int64)
        rows[is_token] = tokens
        rows[~is_token] = np.tile([*sentinels, self.eos_id], count)
        return rows


def _sentinels(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """Those that the tokenizer's models were trained with: the end of its own vocabulary, counting down."""
    vocabulary = tokenizer.get_vocab()
    named = _numbered(vocabulary, "")
    probe = "aé中"
    ids = np.array(tokenizer.encode(probe, add_special_tokens=False))
    offsets = set(ids - list(probe.encode())) if len(ids) == len(probe.encode()) else set()
    if len(offsets) == 1 and offsets.pop() + 255 + len(named) == max(vocabulary.values()):
        # One id for each byte, as in ByT5. It reuses the last bytes, and has never seen its <extra_id_N>.
        last_byte = max(vocabulary.values()) - len(named)
        return last_byte - np.arange(max(100, len(named)))
    pieces = _numbered(vocabulary, "▁")  # mT5's are pieces of its SentencePiece model, each of which starts a word
    return pieces if len(pieces) else named


def _numbered(vocabulary: dict[str, int], prefix: str) -> np.ndarray:
    ids: list[int] = []
    while (name := f"{prefix}<extra_id_{len(ids)}>") in vocabulary:
        ids.append(vocabulary[name])
    return np.array(ids)


def random_lengths(keys: np.ndarray, stream: int, total: int, spans: int) -> np.ndarray:
    """For each key, `total` cut at random into one positive length per span."""
    if spans == 1:
        return np.full((len(keys), 1), total)
    is_cut = lowest(uniform(keys, stream, total - 1), np.full(len(keys), spans - 1))
    cuts = np.flatnonzero(is_cut).reshape(len(keys), spans - 1) % (total - 1) + 1
    return np.diff(cuts, axis=1, prepend=0, append=total)
