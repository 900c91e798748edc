"""The output layer and the cross-entropy as one operation, in chunks, so that full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batches import NO_TARGET

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


@dataclass(frozen=True)
class LogitTransform:
    """What some models do to their logits after the output layer."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, architecture: Any) -> "LogitTransform":
        scale = (getattr(architecture, "logit_scale", None) or 1) / (getattr(architecture, "logits_scaling", None) or 1)
        return cls(scale, getattr(architecture, "final_logit_softcapping", None))


def score_chunk(
    products: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitTransform, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss and the number of right guesses. `products` is overwritten with the loss's gradient."""
    logits = products.float() if bias is None else products.float() + bias
    if transform.scale != 1:
        logits = logits * transform.scale
    if transform.soft_cap:
        logits = torch.tanh(logits / transform.soft_cap) * transform.soft_cap
    is_target, index = (labels != NO_TARGET)[:, None], labels.clamp(min=0)[:, None]
    shifted = logits - logits.amax(dim=1, keepdim=True)
    weights = shifted.exp()
    total, at_label = weights.sum(dim=1, keepdim=True), shifted.gather(1, index)
    loss = torch.where(is_target, total.log() - at_label, 0).sum()
    correct = (is_target & (at_label == 0)).sum()
    if with_gradient:
        gradient = weights * (is_target / total)
        if torch.compiler.is_compiling():  # fuses into one pass, where a scatter would not
            gradient = gradient - (torch.arange(logits.shape[1], device=labels.device) == labels[:, None]).float()
        else:
            gradient.scatter_add_(1, index, -is_target.float())
        if transform.soft_cap:
            gradient = gradient * (1 - (logits / transform.soft_cap) ** 2)
        products.copy_(gradient if transform.scale == 1 else gradient * transform.scale)
    return loss, correct


class FusedLoss(torch.autograd.Function):
    """Computes its gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        score: Callable[..., tuple[Tensor, Tensor]],
        transform: LogitTransform,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        chunks = ceil(len(hidden) * len(weight) / CHUNK_LOGITS.get(device, CHUNK_LOGITS["cpu"]))
        loss, correct = hidden.new_zeros((2,), dtype=torch.float32)
        hidden_gradients: list[Tensor] = []
        weight_gradient = bias_gradient = None
        with torch.autocast(device, enabled=False):
            matrix, offsets = weight.to(dtype), None if bias is None else bias.detach().float()
            for rows, row_labels in zip(hidden.to(dtype).chunk(chunks), labels.chunk(chunks), strict=True):
                products = rows @ matrix.T
                chunk_loss, chunk_correct = score(products, offsets, row_labels, transform, with_gradient)
                loss, correct = loss + chunk_loss, correct + chunk_correct
                if with_gradient:
                    hidden_gradients.append(products @ matrix)
                    weight_gradient = _added(weight_gradient, products.T @ rows)
                    if bias is not None:
                        bias_gradient = _added(bias_gradient, rows.new_ones(len(rows)) @ products)
        if with_gradient:
            ctx.gradients = torch.cat(hidden_gradients).float(), weight_gradient, bias_gradient
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # let go, so that autograd can take them without a copy
        return *(None if each is None else each.mul_(loss_gradient) for each in gradients), None, None, None, None


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)
