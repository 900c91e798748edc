"""Attention masks that keep the documents of a block apart."""

from typing import Any

import torch
from torch import Tensor


def isolating_mask(architecture: Any, position_ids: Tensor, causal: bool) -> Tensor | dict[str, Tensor]:
    """A document begins wherever positions restart.

    transformers can infer this for some models, but waits for the device to do so, and drops the mask when a batch
    happens to hold no boundary, which would recompile.
    """
    index = torch.arange(position_ids.shape[1], device=position_ids.device)
    document, distance = index - position_ids, index[:, None] - index
    full = (document[:, :, None] == document[:, None, :])[:, None]
    if causal:
        full = full & (distance >= 0)
    masks = {"full_attention": full}
    if window := getattr(architecture, "sliding_window", None):
        masks["sliding_attention"] = full & (distance < window if causal else distance.abs() <= window)
    if architecture._attn_implementation == "eager":  # adds its mask to the scores
        masks = {kind: torch.where(mask, 0.0, torch.finfo(torch.float32).min) for kind, mask in masks.items()}
    if kinds := getattr(architecture, "layer_types", None):
        return masks if "sliding_attention" in kinds else masks["full_attention"]
    return masks.get("sliding_attention", masks["full_attention"])
