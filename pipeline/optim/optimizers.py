"""Build the optimizer that the config names."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.config import OptimConfig, PretrainConfig
from pipeline.config.loader import load_config
from pipeline.optim.adafactor import Adafactor
from pipeline.optim.balancing import Balancer
from pipeline.optim.eight_bit import adamw_8bit
from pipeline.optim.groups import Rules, fused_parts, parameter_groups, weight_matrices
from pipeline.optim.muon import Muon
from pipeline.optim.whole_tensors import Groups, OnWholeTensors
from pipeline.system.parameters import embedding_weights


def make_optimizer(
    model: PreTrainedModel,
    name: str = "adamw",
    *,
    lr: float = OptimConfig.lr,
    weight_decay: float = OptimConfig.weight_decay,
    betas: tuple[float, float] = OptimConfig.betas,
    eps: float = OptimConfig.eps,
) -> Optimizer:
    """Make the optimizer that `pretrain` would from these `optim` settings, for a loop of your own or `Trainer`."""
    settings = {"name": name, "lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
    return _named_optimizer(model, load_config(PretrainConfig, {"optim": settings}).optim, None, {})


def build_optimizer(
    model: PreTrainedModel, config: OptimConfig, replicas: Any = None, rules: Rules | None = None
) -> Optimizer:
    """Build the optimizer, after FSDP's sharding has replaced the parameters. `replicas` is DDP's process group."""
    optimizer: Any = _named_optimizer(model, config, replicas, rules or {})
    if not getattr(model, "has_legacy_rules", False):
        optimizer.balancer = Balancer(model)  # `Rates` gives it each step's rate
        optimizer.register_step_post_hook(optimizer.balancer.update)
    return optimizer


def _named_optimizer(model: PreTrainedModel, config: OptimConfig, replicas: Any, rules: Rules) -> Optimizer:
    matrices = weight_matrices(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    distributed = any(isinstance(parameter, DTensor) for parameter in trained)

    def grouped(parameters: list[nn.Parameter]) -> Groups:
        return parameter_groups(parameters, matrices, config.weight_decay, rules)

    if config.name in ("adamw", "adamw_8bit", "muon"):
        # Embeddings have rare, large gradients, which suit neither 8 bits nor Muon. AdamW takes them, and the vectors.
        dimensions = {"adamw": range(0), "muon": range(2, 3), "adamw_8bit": range(2, 9)}[config.name]
        taken = {each for each in matrices if each.ndim in dimensions}
        if taken:
            taken -= embedding_weights(model)
        hidden = grouped([each for each in trained if each in taken])
        rest = grouped([each for each in trained if each not in taken])
        parts: list[Optimizer] = []
        if hidden and config.name == "muon":
            parts.append(Muon(hidden, config.lr, config.weight_decay, replicas, fused_parts(model)))
        elif hidden:
            parts.append(adamw_8bit(hidden, config, distributed))
        if rest:
            parts.append(torch.optim.AdamW(rest, lr=config.lr, betas=config.betas, eps=config.eps, fused=True))
        return parts[0] if config.name == "adamw" else Combined(*parts)

    def make(groups: Groups) -> Optimizer:
        if config.name == "adafactor":
            return Adafactor(groups, lr=config.lr)
        function = load_user_code(config.name)
        with blame(config.name):
            optimizer = function(groups, lr=config.lr, **config.args)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"{name_of(config.name)} must return a torch optimizer, not {type(optimizer).__name__}.")
        return optimizer

    return OnWholeTensors(make, grouped(trained)) if distributed else make(grouped(trained))


class Combined(Optimizer):
    """Several optimizers, each with its own parameters, as one."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        self.owners = {id(group): part for part in parts for group in part.param_groups}
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:  # ZeRO shows one group at a time
            part.param_groups = [group for group in self.param_groups if self.owners[id(group)] is part]
            part.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load part by part, since each knows the dtypes of its state. Accelerate calls it even on a new optimizer."""
        owners = [self.owners[id(group)] for group in self.param_groups]
        self.state.clear()
        for part in self.parts:
            groups = [group for group, owner in zip(state_dict["param_groups"], owners, strict=True) if owner is part]
            numbers = [number for group in groups for number in group["params"] if number in state_dict["state"]]
            part.load_state_dict({"param_groups": groups, "state": {n: state_dict["state"][n] for n in numbers}})
            self.state.update(part.state)
            part.state = self.state
        # Loading has replaced the groups.
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        self.owners = {id(group): part for part in self.parts for group in part.param_groups}
