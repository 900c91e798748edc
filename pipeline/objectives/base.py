"""What an objective provides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.data.batches import Arrays


class Objective:
    family: str
    """The kind of model it needs: mlm, causal or span."""
    max_targets: int | None = None
    """The most targets in a row, if so few that the head should run on them alone."""
    loss: Callable[..., Any] | None = None
    """(model, batch) -> summed loss, if that is not the cross-entropy of the labels."""

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        """The stock model's keyword arguments. A row's randomness comes from its key alone."""
        raise NotImplementedError


def special_ids(tokenizer: Any) -> list[int]:
    added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    return sorted({*tokenizer.all_special_ids, *added})
