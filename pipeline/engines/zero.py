"""Everything that reaches into DeepSpeed's ZeRO optimizers, which stages 1 and 2 and stage 3 lay out differently."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeline.engines.state import Holdings, Span


class FlatGroups:
    """Stages 1 and 2: each parameter group is one flat tensor, of which each process owns a slice."""

    def __init__(self, zero: Any) -> None:
        self.zero = zero

    def masters(self) -> list[tuple[int, Tensor]]:
        """Return this process's fp32 tensors, each with the number of its parameter group."""
        return list(enumerate(self.zero.single_partition_of_fp32_groups))

    def holdings(self, names: dict[nn.Parameter, str]) -> Holdings:
        holdings: Holdings = {}
        for number, master in self.masters():
            holdings[master] = []
            for parameter in self.zero.bit16_groups[number]:
                mapping = parameter._hp_mapping
                if mapping:
                    own = mapping.lp_fragment_address
                    offset = mapping.hp_fragment_address.start
                    span = Span(names[parameter], tuple(parameter.shape), own.start, own.numel, offset)
                    holdings[master].append(span)
        return holdings

    def gradient_norm(self) -> Tensor:
        """Return the norm of the whole gradient, which is infinite if any element is not finite."""
        return type(self.zero).scaled_global_norm(self.zero)

    def assume_norm(self, norm: Tensor) -> None:
        """Spare the next step measuring the norm again. If it is infinite, that step drops its gradients."""
        self.zero.scaled_global_norm = lambda: norm
        self.zero.check_grad_overflow = True  # else bf16 takes the step anyway
        self.zero.check_overflow = lambda **_: None


class SplitParameters(FlatGroups):
    """Stage 3: each parameter is padded and split evenly, and a process's parts lie one after another."""

    def masters(self) -> list[tuple[int, Tensor]]:
        groups = self.zero.sub_group_to_group_id
        return [(groups[number], master) for number, master in enumerate(self.zero.fp32_partitioned_groups_flat)]

    def holdings(self, names: dict[nn.Parameter, str]) -> Holdings:
        holdings: Holdings = {}
        for (_, master), parameters in zip(self.masters(), self.zero.fp16_groups, strict=True):
            holdings[master] = []
            for parameter in parameters:
                _, offset, size = self.zero.grad_position[self.zero.get_param_id(parameter)]
                start = min(dist.get_rank() * size, parameter.ds_numel)
                length = min(size, parameter.ds_numel - start)
                holdings[master].append(Span(names[parameter], tuple(parameter.ds_shape), start, length, offset))
        return holdings

    def gradient_norm(self) -> Tensor:
        norms = torch.stack(type(self.zero)._get_norm_groups(self.zero))
        return norms.where(norms >= 0, torch.inf).norm()  # it marks a bad one as -1

    def assume_norm(self, norm: Tensor) -> None:
        self.zero._get_norm_groups = lambda: [norm]
        self.zero.check_overflow = lambda: None
