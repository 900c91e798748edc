"""T5's span corruption."""

from typing import Any

import numpy as np

from data_prep.errors import UserError
from pipeline.config import ObjectiveConfig
from pipeline.data.batches import Arrays
from pipeline.data.hashing import uniform
from pipeline.objectives.base import Objective


class SpanCorruption(Objective):
    """Move spans from the input to the target, leaving a sentinel for each.

    Every block loses the same number of tokens in the same number of spans, so both lengths are fixed.
    """

    family = "span"

    def __init__(self, config: ObjectiveConfig, tokenizer: Any, block_size: int) -> None:
        self.corrupted = min(max(1, round(block_size * config.mask_rate)), block_size - 1)
        self.spans = min(max(1, round(self.corrupted / config.mean_span)), block_size - self.corrupted)
        vocabulary, names = tokenizer.get_vocab(), [f"<extra_id_{number}>" for number in range(self.spans)]
        if missing := [name for name in names if name not in vocabulary]:
            raise UserError(
                f"Span corruption of {block_size} tokens needs {self.spans} sentinels, and the corpus's tokenizer has "
                f"no {missing[0]}. Use a T5 tokenizer or one from `prep tokenizer`, or shorter blocks."
            )
        if tokenizer.eos_token_id is None or tokenizer.pad_token_id is None:
            raise UserError("Span corruption needs a tokenizer with an end-of-sequence and a padding token.")
        self.sentinels = np.array([vocabulary[name] for name in names])
        self.eos_id = tokenizer.eos_token_id

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        kept, lost = self._lengths(keys, 0, blocks.shape[1] - self.corrupted), self._lengths(keys, 1, self.corrupted)
        inputs, labels = [], []
        for block, kept_lengths, lost_lengths in zip(blocks, kept, lost, strict=True):
            alternating = np.stack([kept_lengths, lost_lengths], axis=1).ravel()
            is_lost = np.repeat(np.tile([False, True], self.spans), alternating)
            inputs.append(np.insert(block[~is_lost], kept_lengths.cumsum(), self.sentinels))
            labels.append(np.insert(block[is_lost], lost_lengths.cumsum() - lost_lengths, self.sentinels))
        end = np.full((len(blocks), 1), self.eos_id)
        return {"input_ids": np.hstack([np.stack(inputs), end]), "labels": np.hstack([np.stack(labels), end])}

    def _lengths(self, keys: np.ndarray, stream: int, total: int) -> np.ndarray:
        """For each key, `total` cut at random into one positive length per span."""
        cuts = uniform(keys, stream, total - 1).argsort(axis=1, kind="stable")[:, : self.spans - 1] + 1
        return np.diff(np.sort(cuts, axis=1), axis=1, prepend=0, append=total)
