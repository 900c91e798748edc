"""Give a model other settings in place, so that it is what transformers would build from them.

Modules keep copies of their settings, and buffers computed from them. Two weightless models, one built with the old
settings and one with the new, show which those are in any architecture.
"""

import copy
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import PreTrainedModel

from pipeline.model.architecture import update_config
from pipeline.model.input_settings import vocabulary_sizes


def weightless(model: PreTrainedModel, changes: dict[str, Any]) -> PreTrainedModel:
    """Build a model of the same class, with real buffers but no weights."""
    architecture = copy.deepcopy(model.config)
    update_config(architecture, changes)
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


def vocabulary_tables(model: PreTrainedModel) -> list[tuple[str, Tensor, int]]:
    """Find the saved tensors that have an entry for each token, as `resized_tensors` does."""
    return resized_tensors(model, {key: size + 1 for key, size in vocabulary_sizes(model.config).items()})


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
    update_config(model.config, changes)


def restore_rounded_buffers(model: PreTrainedModel) -> None:
    """Compute anew the buffers that a cast to 16 bits has rounded, such as rotary frequencies."""
    with suppress(Exception):  # a class of the user's may need more than a config
        exact = dict(weightless(model, {}).named_buffers())
        for name, buffer in model.named_buffers():
            if name in exact and any(
                torch.equal(exact[name].to(half), buffer) for half in (torch.bfloat16, torch.half)
            ):
                buffer.copy_(exact[name])
