"""Run an optimizer that needs whole matrices, such as Adafactor, on parameters that FSDP has split."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

Groups = list[dict[str, Any]]


class OnWholeTensors(Optimizer):
    """Each parameter has one owner among the processes, which keeps its state and computes its update.

    So the state and the work are shared out, and the arithmetic is that of a single process.
    """

    def __init__(self, make: Callable[[Groups], Optimizer], groups: Groups) -> None:
        parameters = [parameter for group in groups for parameter in group["params"]]
        self.group = parameters[0].device_mesh.get_group("shard")
        self.stand_ins = {parameter: nn.Parameter(_placeholder(parameter)) for parameter in parameters}
        self.inner = make([group | {"params": [self.stand_ins[p] for p in group["params"]]} for group in groups])
        originals = {stand_in: parameter for parameter, stand_in in self.stand_ins.items()}
        outer = [_settings(g) | {"params": [originals[p] for p in g["params"]]} for g in self.inner.param_groups]
        super().__init__(outer, {})

        self.owners: dict[Any, int] = {}
        loads = [0] * self.group.size()
        for parameter in sorted(parameters, key=lambda each: -each.numel()):
            self.owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += parameter.numel()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for inner_group, group in zip(self.inner.param_groups, self.param_groups, strict=True):
            inner_group.update(_settings(group))
        stepped = {parameter: owner for parameter, owner in self.owners.items() if parameter.grad is not None}
        for parameter, owner in stepped.items():
            weight = parameter.full_tensor()
            gradient = parameter.grad.full_tensor()
            if owner == self.group.rank():
                self.stand_ins[parameter].data = weight
                self.stand_ins[parameter].grad = gradient
        self.inner.step()
        for parameter, owner in stepped.items():
            stand_in = self.stand_ins[parameter]
            local = parameter.to_local()
            weight = stand_in.data if owner == self.group.rank() else local.new_empty(parameter.shape)
            dist.broadcast(weight, group=self.group, group_src=owner)
            first_row = self.group.rank() * -(-len(weight) // self.group.size())
            local.copy_(weight[first_row : first_row + len(local)])
            stand_in.grad = None
            stand_in.data = _placeholder(parameter)
            if owner == self.group.rank():
                self.state[parameter] = self.inner.state[stand_in]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that change during a run."""
    return {key: group[key] for key in ("lr", "weight_decay") if key in group}


def _placeholder(parameter: Any) -> torch.Tensor:
    """Make a tensor of the parameter's shape without its memory."""
    return parameter.to_local().new_zeros(()).expand(parameter.shape).detach()
