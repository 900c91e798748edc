"""What the model predicts: one small class each, from blocks to inputs and labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_prep.errors import UserError
from pipeline.config import ObjectiveConfig
from pipeline.data.batches import NO_TARGET, Arrays
from pipeline.data.blocks import Collate, Sample
from pipeline.objectives.base import Objective
from pipeline.objectives.causal import Causal
from pipeline.objectives.custom import Custom
from pipeline.objectives.mlm import MaskedTokens
from pipeline.objectives.span import SpanCorruption

BUILT_IN = {"mlm": MaskedTokens, "causal": Causal, "span": SpanCorruption}


def build_objective(
    config: ObjectiveConfig, family: str, tokenizer: Any, block_size: int, eval_mask_rate: float | None = None
) -> Objective:
    is_custom = config.name not in ("auto", *BUILT_IN)
    if config.whole_word and (is_custom or family != "mlm"):
        raise UserError("objective.whole_word is for the built-in mlm objective only. Turn it off.")
    if is_custom:
        return Custom(config.name, family, tokenizer)
    if eval_mask_rate:  # the same task for every run, however it was trained
        config = replace(ObjectiveConfig(), mask_rate=eval_mask_rate)
    return BUILT_IN[family](config, tokenizer, block_size)


def collator(objective: Objective, first_position: int | None) -> Collate:
    """With a `first_position`, documents are isolated: each counts its positions from it."""

    def collate(samples: Sequence[Sample]) -> Arrays:
        blocks = np.stack([sample.blocks[sample.index] for sample in samples])
        arrays = objective.collate(blocks, np.array([sample.key for sample in samples], dtype=np.uint64))
        if first_position is not None:
            documents = np.stack([sample.blocks.document_numbers(sample.index) for sample in samples])
            starts = np.diff(documents, axis=1, prepend=-1) != 0
            index = np.arange(blocks.shape[1])
            arrays["position_ids"] = first_position + index - np.maximum.accumulate(starts * index, axis=1)
            if objective.family == "causal":
                arrays["labels"] = np.where(starts, NO_TARGET, arrays["labels"])
        return arrays

    return collate
