"""Balance experts by their routing biases, as DeepSeek-V3 does. No gradient reaches those, so no optimizer would."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Balancer:
    """Counts each expert's tokens. An update lowers a swamped expert's bias by the rate, and raises an idle one's."""

    def __init__(self, model: nn.Module) -> None:
        self.rate = 0.0
        self.biases: dict[nn.Module, Callable[[], Tensor]] = {}  # looked up each time, since an engine may move them
        self.loads: dict[nn.Module, Tensor] = {}
        for block in model.modules():
            experts = getattr(block, "experts", None)
            if isinstance(experts, nn.Module) and all(each.requires_grad for each in block.parameters()):
                for name in (name for name, _ in block.named_buffers() if "bias" in name):
                    self.biases[experts] = partial(block.get_buffer, name)
                    experts.register_forward_hook(self._count)

    @torch.compiler.disable
    def _count(self, experts: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Count in the backward pass, which leaves out filler rows, evaluation and recomputation."""

        def add(gradient: Tensor) -> None:
            _, chosen, weights = inputs
            is_real = gradient.reshape(len(chosen), -1).any(dim=1, keepdim=True) & (weights != 0)
            self.loads[experts].index_add_(0, chosen.flatten(), is_real.flatten().long())

        if output.requires_grad and self.rate:
            output.register_hook(add)

    def begin_step(self, rate: float) -> None:
        self.rate = rate
        self.loads = {
            experts: torch.zeros_like(bias(), dtype=torch.int64).view(-1) for experts, bias in self.biases.items()
        }

    @torch.no_grad()
    def update(self, *_: object) -> None:
        """Move the biases, once in a step: ZeRO steps an optimizer for each of its groups."""
        for experts, load in self.loads.items() if self.rate else ():
            if dist.is_initialized():
                dist.all_reduce(load)
            load = load[: getattr(experts, "num_experts", None)].float()  # a further entry stands for no expert
            direction = (load.mean() - load).sign()
            self.biases[experts]().view(-1)[: len(load)] += self.rate * (direction - direction.mean())
        self.rate = 0.0
