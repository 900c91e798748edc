"""Build the optimizer that the config names."""

from collections.abc import Container
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from data_prep.errors import UserError
from data_prep.user_code import blame, load_user_code, name_of
from pipeline.config import OptimConfig
from pipeline.model.vocabulary import embedding_weights
from pipeline.optim.eight_bit import adamw_8bit
from pipeline.optim.muon import muon
from pipeline.optim.whole_tensors import MakeOptimizer, OnWholeTensors


def build_optimizer(model: nn.Module, config: OptimConfig) -> Optimizer:
    """Call it after FSDP's sharding, which replaces the parameters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    distributed = any(isinstance(parameter, DTensor) for parameter in trained)

    def on_whole_tensors(make: MakeOptimizer, parameters: list[nn.Parameter]) -> Optimizer:
        return OnWholeTensors(make, parameters) if distributed else make(parameters)

    def beside_adamw(make: MakeOptimizer, dimensions: Container[int]) -> Optimizer:
        embeddings = embedding_weights(model)
        hidden = [p for p in trained if p.ndim in dimensions and p not in embeddings]
        rest = [p for p in trained if p.ndim not in dimensions or p in embeddings]
        parts = (make, hidden), (partial(_adamw, config), rest)
        return Combined(*(make_part(parameters) for make_part, parameters in parts if parameters))

    if config.name == "adamw":
        return _adamw(config, trained)
    if config.name == "adamw_8bit":  # embeddings have rare, large gradients, which 8 bits make unstable
        return beside_adamw(lambda hidden: adamw_8bit(decay_groups(hidden, config), config, distributed), range(2, 9))
    if config.name == "muon":
        return beside_adamw(partial(on_whole_tensors, partial(muon, config)), [2])
    return on_whole_tensors(partial(_adafactor if config.name == "adafactor" else _users_own, config), trained)


def scale_gradients(optimizer: Optimizer, factor: float) -> None:
    """For the step that follows."""
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if not gradients:
        return
    if type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"] and not isinstance(gradients[0], DTensor):
        # The kernel divides as it reads, which saves a pass over the gradients.
        divisor = None if factor == 1 else gradients[0].new_full((), 1 / factor)
        optimizer.grad_scale = divisor  # type: ignore[attr-defined]
    elif factor != 1:
        torch._foreach_mul_([local(gradient) for gradient in gradients], factor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that this process holds."""
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor


def decay_groups(parameters: list[nn.Parameter], config: OptimConfig) -> list[dict[str, Any]]:
    """Norms and biases, the parameters of one dimension, do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class Combined(Optimizer):
    """Several optimizers, each with its own parameters, as one."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = {part: part.param_groups for part in parts}
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        shown = {id(group) for group in self.param_groups}  # ZeRO shows one group at a time
        for part, groups in self.parts.items():
            part.param_groups = [group for group in groups if id(group) in shown]
            part.step()


def _adamw(config: OptimConfig, parameters: list[nn.Parameter]) -> Optimizer:
    groups = decay_groups(parameters, config)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def _adafactor(config: OptimConfig, parameters: list[nn.Parameter]) -> Optimizer:
    return torch.optim.Adafactor(decay_groups(parameters, config), lr=config.lr)


def _users_own(config: OptimConfig, parameters: list[nn.Parameter]) -> Optimizer:
    make = load_user_code(config.name)
    with blame(config.name):
        optimizer = make(decay_groups(parameters, config), lr=config.lr)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"{name_of(config.name)} must return a torch optimizer, not {type(optimizer).__name__}.")
    return optimizer
