"""The user's own objective, which subclasses nothing."""

from typing import Any

import numpy as np

from data_prep.errors import UserError
from data_prep.user_code import blame, load_user_code, name_of
from pipeline.data.batches import Arrays
from pipeline.objectives.base import Objective


class Custom(Objective):
    def __init__(self, reference: Any, family: str, tokenizer: Any) -> None:
        self.reference, self.family = reference, family
        code = load_user_code(reference)
        with blame(reference):
            self.own = code if hasattr(code, "collate") and not isinstance(code, type) else code(tokenizer)
        if hasattr(self.own, "loss"):
            self.loss = blame(reference)(self.own.loss)

    def collate(self, blocks: np.ndarray, keys: np.ndarray) -> Arrays:
        with blame(self.reference):
            arrays = {name: np.asarray(value) for name, value in self.own.collate(blocks, keys).items()}
        if not {"input_ids", "labels"} <= arrays.keys():
            raise UserError(f"{name_of(self.reference)}: collate must return input_ids and labels, not {[*arrays]}.")
        return arrays
