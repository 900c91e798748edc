"""Next-token prediction."""

from typing import Any

import numpy as np

from pipeline.config import ObjectiveConfig
from pipeline.data.batches import Arrays
from pipeline.objectives.base import Objective


class Causal(Objective):
    """Every token after a block's first is a target. As in transformers, labels are shifted when they are scored."""

    family = "causal"

    def __init__(self, config: ObjectiveConfig, tokenizer: Any, block_size: int) -> None:
        pass

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        return {"input_ids": blocks, "labels": blocks}
