"""Muon, with the arithmetic and the state of torch's, but on stacks of matrices that the processes share out."""

from collections import defaultdict
from math import ceil, sqrt
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from pipeline.system.hardware import has_native_bf16
from pipeline.system.parameters import local

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_RMS = 0.2  # of an update; matching it lets one rate serve both optimizers
STACK_ELEMENTS = 2**27  # in one process, which bounds the temporaries


class Muon(torch.optim.Optimizer):
    """`replicas` is the process group of DDP. Parameters that FSDP has sharded bring their own.

    `parts` counts the matrices that a fused one holds, one below the other. Each is updated as if it stood alone.
    """

    def __init__(
        self,
        parameters: list[Any],
        lr: float,
        weight_decay: float,
        replicas: Any = None,
        parts: dict[Tensor, int] | None = None,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.parts = parts or {}
        first = self.param_groups[0]["params"][0]
        self.is_sharded = isinstance(first, DTensor)
        self.group = first.device_mesh.get_group("shard") if isinstance(first, DTensor) else replicas
        self.count = self.group.size() if self.group else 1

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for settings in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in settings["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape, self.parts.get(parameter, 1)].append(parameter)
            for (shape, parts), alike in by_shape.items():
                most = self.count * max(1, STACK_ELEMENTS // shape.numel())
                for start in range(0, len(alike), most):
                    self._update(alike[start : start + most], parts, settings["lr"], settings["weight_decay"])

    def _update(self, parameters: list[Any], parts: int, lr: float, weight_decay: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        weights = [local(parameter) for parameter in parameters]
        gradients = [local(parameter.grad) for parameter in parameters]
        momenta = [local(self.state[parameter]["momentum_buffer"]) for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)

        rows, columns = parameters[0].shape
        if self.count == 1:
            updates = orthogonalised(_directions(gradients, momenta), parts)
        elif self.is_sharded:
            updates = self._from_shards(_directions(gradients, momenta), rows, parts)
        else:
            updates = self._from_replicas(gradients, momenta, parts)
        scale = ADAMW_RMS * sqrt(max(rows // parts, columns))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.to(weights[0].dtype).unbind(), alpha=-lr * scale)

    def _from_replicas(self, gradients: list[Tensor], momenta: list[Tensor], parts: int) -> Tensor:
        """Every process has every matrix, and works on its share of them."""
        share = ceil(len(gradients) / self.count)
        # The last processes repeat a matrix, so that all send equally much.
        own = [min(self.group.rank() * share + number, len(gradients) - 1) for number in range(share)]
        updates = orthogonalised(_directions([gradients[i] for i in own], [momenta[i] for i in own]), parts)
        everyones = updates.new_empty((self.count, *updates.shape))
        dist.all_gather(list(everyones), updates.contiguous(), self.group)
        return everyones.flatten(0, 1)[: len(gradients)]

    def _from_shards(self, directions: Tensor, whole_rows: int, parts: int) -> Tensor:
        """Every process has some rows of every matrix. It trades them for all rows of a few, and back."""
        matrices, own_rows, columns = directions.shape
        share = ceil(matrices / self.count)
        rows = ceil(whole_rows / self.count)
        evened = pad(directions, (0, 0, 0, rows - own_rows, 0, self.count * share - matrices))
        wholes = self._traded(evened.view(self.count, share, rows, columns)).transpose(0, 1).flatten(1, 2)
        updates = pad(orthogonalised(wholes[:, :whole_rows], parts), (0, 0, 0, self.count * rows - whole_rows))
        shards = self._traded(updates.unflatten(1, (self.count, rows)).transpose(0, 1))
        return shards.flatten(0, 1)[:matrices, :own_rows]

    def _traded(self, sent: Tensor) -> Tensor:
        received = sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), group=self.group)
        return received


def _directions(gradients: list[Tensor], momenta: list[Tensor]) -> Tensor:
    """Stack Nesterov's directions. In bf16 only where that is native: emulated, it takes twenty times as long."""
    stack = torch.stack(torch._foreach_lerp(gradients, momenta, MOMENTUM))
    return stack.bfloat16() if has_native_bf16(stack.device) else stack.float()


def orthogonalised(fused: Tensor, parts: int) -> Tensor:
    """Move the singular values of each part of each matrix near 1, by a Newton-Schulz iteration."""
    stack = fused.unflatten(1, (parts, -1)).flatten(0, 1)
    is_tall = stack.shape[1] > stack.shape[2]
    stack = stack.mT if is_tall else stack  # the Gram matrix is then the smaller one
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = torch.bmm(stack, stack.mT)
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), stack, beta=linear)
    return (stack.mT if is_tall else stack).reshape(fused.shape)
