"""The user's own objective, which subclasses nothing."""

from typing import Any

import numpy as np
from torch import Tensor

from data_prep.errors import UserError
from data_prep.user_code import blame, load_user_code, name_of
from pipeline.data.batches import Arrays, Tensors
from pipeline.objectives.base import Objective


class Custom(Objective):
    def __init__(self, reference: Any, family: str, tokenizer: Any) -> None:
        self.reference, self.family = reference, family
        code = load_user_code(reference)
        with blame(reference):
            self.own = code if hasattr(code, "collate") and not isinstance(code, type) else code(tokenizer)
        if hasattr(self.own, "loss"):
            self.loss = self._own_loss

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        with blame(self.reference):
            arrays = {name: np.asarray(value) for name, value in self.own.collate(blocks, keys).items()}
        if needed := self._lacking(arrays, len(blocks)):
            found = ", ".join(f"{name} {array.shape} {array.dtype}" for name, array in arrays.items())
            raise UserError(f"{name_of(self.reference)}: collate must return {needed}, not: {found}.")
        return arrays

    def _lacking(self, arrays: Arrays, rows: int) -> str | None:
        if not {"input_ids", "labels"} <= arrays.keys():
            return "input_ids and labels"
        inputs, labels = arrays["input_ids"], arrays["labels"]
        if not inputs.shape[:1] == labels.shape[:1] == (rows,):
            return f"a row for each of the {rows} blocks"
        if self.loss:
            return None
        if not inputs.dtype == labels.dtype == np.int64:
            return "input_ids and labels of int64, as the blocks are"
        return "labels of the shape of input_ids" if self.family != "span" and labels.shape != inputs.shape else None

    def _own_loss(self, model: Any, batch: Tensors) -> Tensor:
        with blame(self.reference):
            loss = self.own.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError(f"{name_of(self.reference)}: loss must return a tensor of one number, as .sum() gives.")
        return loss
