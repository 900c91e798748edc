"""What the model predicts: one small class each, from blocks to inputs and labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from data_prep.common.errors import UserError
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.batch import NO_TARGET, Arrays, Tensors
from pipeline.config import ObjectiveConfig, PretrainConfig
from pipeline.config.families import FAMILIES, Family
from pipeline.config.loader import load_config
from pipeline.data.blocks import Sample, read_blocks
from pipeline.objectives.base import Causal, Objective
from pipeline.objectives.denoise import TextInfilling
from pipeline.objectives.mlm import MaskedTokens
from pipeline.objectives.span import SpanCorruption

# Each with the settings of the objective section that it takes.
BUILT_IN: dict[str, tuple[type, tuple[str, ...]]] = {
    "mlm": (MaskedTokens, ("mask_rate", "whole_word")),
    "causal": (Causal, ()),
    "span": (SpanCorruption, ("mask_rate", "mean_span")),
    "denoise": (TextInfilling, ("mask_rate", "mean_span")),
}


def is_built_in(config: ObjectiveConfig) -> bool:
    return config.name in ("auto", *BUILT_IN)


def named_family(config: ObjectiveConfig) -> str | None:
    """The kind of model that the objective needs, if it says."""
    if config.name == "auto":
        return None
    return getattr(BUILT_IN[config.name][0] if is_built_in(config) else load_user_code(config.name), "family", None)


class CheckedObjective:
    """Any objective, with its mistakes named. With a `first_position`, each document counts its positions from it."""

    def __init__(
        self,
        config: ObjectiveConfig,
        family: Family,
        tokenizer: PreTrainedTokenizerBase,
        first_position: int | None = None,
    ) -> None:
        self.family = family
        self.first_position = first_position
        self.code = family.name if config.name == "auto" else config.name
        self.objective = self._created(config, tokenizer)
        self.loss = self._checked_loss if hasattr(self.objective, "loss") else None

    def most_targets(self, block_size: int) -> int | None:
        if self.family.is_framed and hasattr(self.objective, "most_targets"):
            with blame(self.code):
                return self.objective.most_targets(block_size)
        return None

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        with blame(self.code):
            arrays = {name: np.asarray(value) for name, value in self.objective.collate(blocks, keys).items()}
        needed = self._lacking(arrays, blocks)
        if needed:
            found = ", ".join(f"{name} {array.shape} {array.dtype}" for name, array in arrays.items())
            raise UserError(f"{name_of(self.code)}: collate must return {needed}, not: {found}.")
        return arrays

    def collate_samples(self, samples: Sequence[Sample]) -> Arrays:
        blocks = read_blocks(samples)
        arrays = self.collate(blocks, np.array([sample.key for sample in samples], dtype=np.uint64))
        if self.first_position is not None:
            documents = np.stack([sample.blocks.document_numbers(sample.index) for sample in samples])
            starts = np.diff(documents, axis=1, prepend=-1) != 0
            index = np.arange(blocks.shape[1])
            arrays["position_ids"] = self.first_position + index - np.maximum.accumulate(starts * index, axis=1)
            if self.family.shifts_labels:  # or the end of one document would predict the start of the next
                arrays["labels"] = np.where(starts, NO_TARGET, arrays["labels"])
        return arrays

    def _created(self, config: ObjectiveConfig, tokenizer: PreTrainedTokenizerBase) -> Objective:
        code: Any
        if is_built_in(config):
            code, settings = BUILT_IN[self.code]
            args = {name: getattr(config, name) for name in settings}
        else:
            code = load_user_code(config.name)
            args = config.args
        if config.whole_word and code is not MaskedTokens:
            raise UserError("objective.whole_word is for the built-in mlm objective only. Turn it off.")
        is_instance = hasattr(code, "collate") and not isinstance(code, type)
        if config.args and (is_instance or is_built_in(config)):
            raise UserError("objective.args are for a class of your own, which objective.name does not name.")
        with blame(self.code):
            return code if is_instance else code(tokenizer, **args)

    def _lacking(self, arrays: Arrays, blocks: np.ndarray) -> str | None:
        if not {"input_ids", "labels"} <= arrays.keys():
            return "input_ids and labels"
        inputs = arrays["input_ids"]
        labels = arrays["labels"]
        if not inputs.shape[:1] == labels.shape[:1] == (len(blocks),):
            return f"a row for each of the {len(blocks)} blocks"
        if self.loss:
            return None
        if not inputs.dtype == labels.dtype == np.int64:
            return "input_ids and labels of int64, as the blocks are"
        if not self.family.is_encoder_decoder and labels.shape != inputs.shape:
            return "labels of the shape of input_ids"
        most = self.most_targets(blocks.shape[1])
        if most and (labels != NO_TARGET).sum(axis=1).max() > most:  # the head would pass over the rest
            return f"at most the {most} targets a row that most_targets gives"
        return None

    def _checked_loss(self, model: PreTrainedModel, batch: Tensors) -> Tensor:
        with blame(self.code):
            loss = self.objective.loss(model, batch)  # type: ignore[attr-defined]
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError(f"{name_of(self.code)}: loss must return a tensor of one number, as .sum() gives.")
        return loss


class Collator:
    """From items of a `BlockDataset` to the stock model's keyword arguments, for a `DataLoader` or `Trainer`.

    `objective` is mlm, causal, span or denoise, and `settings` are that section's. Masks follow torch's random state.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, objective: str, **settings: Any) -> None:
        if objective not in BUILT_IN:
            raise UserError(f"The objective is '{objective}', not one of {', '.join(BUILT_IN)}.")
        config = load_config(PretrainConfig, {"objective": settings | {"name": objective}}).objective
        self.tokenizer = tokenizer  # Trainer saves it with the model
        self._objective = CheckedObjective(config, FAMILIES[objective], tokenizer)

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> Tensors:
        rows = [np.asarray(item["input_ids"], np.int64) for item in items]
        if len({row.shape for row in rows}) > 1:
            raise UserError("Collator takes blocks of one length, as a BlockDataset gives, and does not pad.")
        keys = torch.randint(2**63 - 1, (len(rows),)).numpy().astype(np.uint64)
        return {name: torch.tensor(array) for name, array in self._objective.collate(np.stack(rows), keys).items()}
