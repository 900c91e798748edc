"""Masked language modelling."""

from typing import Any

import numpy as np

from data_prep.errors import UserError
from pipeline.config import ObjectiveConfig
from pipeline.data.batches import NO_TARGET, Arrays
from pipeline.data.hashing import uniform
from pipeline.objectives.base import Objective, special_ids
from pipeline.objectives.words import WordStarts

CHOICE, TREATMENT, REPLACEMENT = range(3)


class MaskedTokens(Objective):
    """Hide a fixed share of each block's ordinary tokens: 80% by the mask token, 10% by a random one, 10% not."""

    family = "mlm"

    def __init__(self, config: ObjectiveConfig, tokenizer: Any, block_size: int) -> None:
        if tokenizer.mask_token_id is None:
            raise UserError(
                "The corpus's tokenizer has no mask token, which the mlm objective needs. "
                "Prep it with an encoder's tokenizer, or one from `prep tokenizer`."
            )
        self.mask_id, self.rate = tokenizer.mask_token_id, config.mask_rate
        self.special = special_ids(tokenizer)
        self.ordinary = np.setdiff1d(list(tokenizer.get_vocab().values()), self.special)
        self.word_starts = WordStarts(tokenizer) if config.whole_word else None
        self.max_targets = int(self._budget(np.array(block_size)))

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        length = blocks.shape[1]
        ordinary = ~np.isin(blocks, self.special)
        budget, draws = self._budget(ordinary.sum(axis=1)), uniform(keys, CHOICE, length)
        if self.word_starts:
            rows = zip(self.word_starts(blocks), ordinary, draws, budget, strict=True)
            chosen = np.stack([_choose_words(*row) for row in rows])
        else:
            order = np.where(ordinary, draws, 2).argsort(axis=1, kind="stable")
            chosen = np.zeros_like(ordinary)
            np.put_along_axis(chosen, order, np.arange(length) < budget[:, None], axis=1)
        chosen &= ordinary

        treatment = uniform(keys, TREATMENT, length)
        random_ids = self.ordinary[(uniform(keys, REPLACEMENT, length) * len(self.ordinary)).astype(np.int64)]
        hidden = np.select([treatment < 0.8, treatment < 0.9], [self.mask_id, random_ids], blocks)
        return {"input_ids": np.where(chosen, hidden, blocks), "labels": np.where(chosen, blocks, NO_TARGET)}

    def _budget(self, ordinary_tokens: np.ndarray) -> np.ndarray:
        return np.maximum(1, np.rint(ordinary_tokens * self.rate))


def _choose_words(starts: np.ndarray, ordinary: np.ndarray, draws: np.ndarray, budget: float) -> np.ndarray:
    """Take words in random order, passing over any that would exceed the budget."""
    words = np.cumsum(starts) - 1
    lengths = np.bincount(words, weights=ordinary).tolist()
    taken = np.zeros(len(lengths), dtype=bool)
    for word in draws[: len(lengths)].argsort(kind="stable").tolist():
        if lengths[word] <= budget:
            taken[word] = True
            budget -= lengths[word]
            if not budget:
                break
    return taken[words]
