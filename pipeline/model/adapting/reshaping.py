"""Give a model other settings in place, so that it is what transformers would build from them.

Modules keep copies of their settings, and buffers computed from them. Two weightless models, one built with the old
settings and one with the new, show which those are in any architecture.
"""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedModel


def weightless(model: PreTrainedModel, changes: dict[str, Any]) -> PreTrainedModel:
    """Build a model of the same class, with real buffers but no weights."""
    architecture = copy.deepcopy(model.config)
    architecture.update(changes)
    architecture._attn_implementation = "eager"
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        return type(model)(architecture)


def resized_tensors(model: PreTrainedModel, changes: dict[str, Any]) -> list[tuple[str, Tensor, int]]:
    """Find the saved tensors to which the changes would give another size, each with its name and that axis."""
    before, after = (weightless(model, each).state_dict() for each in ({}, changes))
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in before and before[name].shape != after[name].shape:
            is_same = [old == new for old, new in zip(before[name].shape, after[name].shape, strict=True)]
            found[id(tensor)] = name, tensor, is_same.index(False)  # a tied one only once
    return list(found.values())


def reconfigure(model: PreTrainedModel, changes: dict[str, Any]) -> None:
    """Apply the changes to all but the saved tensors, which the caller has given their new contents."""
    before, after = (dict(weightless(model, each).named_modules()) for each in ({}, changes))
    for name, module in model.named_modules():
        if name not in after:
            continue
        for key, value in vars(after[name]).items():
            if isinstance(value, int | float | str | None) and value != vars(before[name]).get(key):
                setattr(module, key, value)
        for key in after[name]._non_persistent_buffers_set:
            buffer = getattr(after[name], key)
            if buffer is not None and not torch.equal(getattr(before[name], key), buffer):
                setattr(module, key, buffer)
    model.config.update(changes)
