"""Build the optimizer that the config names."""

from collections.abc import Container
from functools import partial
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
from pipeline.optim.eight_bit import adamw_8bit
from pipeline.optim.groups import Rules, parameter_groups
from pipeline.optim.muon import Muon
from pipeline.optim.whole_tensors import Groups, MakeOptimizer, OnWholeTensors
from pipeline.system.notices import require_extra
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
    """The optimizer that `pretrain` would make from these `optim` settings, for a loop of your own or `Trainer`."""
    settings = {"name": name, "lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
    return build_optimizer(model, load_config(PretrainConfig, {"optim": settings}).optim)


def build_optimizer(
    model: PreTrainedModel, config: OptimConfig, replicas: Any = None, rules: Rules | None = None
) -> Optimizer:
    """Call it after FSDP's sharding, which replaces the parameters. `replicas` is DDP's process group."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    distributed = any(isinstance(parameter, DTensor) for parameter in trained)

    def grouped(parameters: list[nn.Parameter]) -> Groups:
        return parameter_groups(parameters, config.weight_decay, rules or {})

    def beside_adamw(make: MakeOptimizer, dimensions: Container[int]) -> Optimizer:
        embeddings = embedding_weights(model)
        hidden = [p for p in trained if p.ndim in dimensions and p not in embeddings]
        rest = [p for p in trained if p.ndim not in dimensions or p in embeddings]
        parts = (make, hidden), (partial(_adamw, config), rest)
        return Combined(*(make_part(grouped(parameters)) for make_part, parameters in parts if parameters))

    if config.name == "adamw":
        return _adamw(config, grouped(trained))
    if config.name == "adamw_8bit":  # embeddings have rare, large gradients, which 8 bits make unstable
        require_extra("torchao" if distributed else "bitsandbytes", "optim.name=adamw_8bit")
        return beside_adamw(lambda hidden: adamw_8bit(hidden, config, distributed), range(2, 9))
    if config.name == "muon":
        return beside_adamw(partial(_muon, config, replicas), [2])
    make = partial(_adafactor if config.name == "adafactor" else _users_own, config)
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
        """Part by part, since each knows the dtypes of its state. Accelerate calls it even on a new optimizer."""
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


def _adamw(config: OptimConfig, groups: Groups) -> Optimizer:
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def _muon(config: OptimConfig, replicas: Any, groups: Groups) -> Optimizer:
    muon = Muon(groups[0]["params"], config.lr, config.weight_decay, replicas)
    for group in groups[1:]:
        muon.add_param_group(group)
    return muon


def _adafactor(config: OptimConfig, groups: Groups) -> Optimizer:
    return torch.optim.Adafactor(groups, lr=config.lr)


def _users_own(config: OptimConfig, groups: Groups) -> Optimizer:
    make = load_user_code(config.name)
    with blame(config.name):
        optimizer = make(groups, lr=config.lr, **config.args)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"{name_of(config.name)} must return a torch optimizer, not {type(optimizer).__name__}.")
    return optimizer
