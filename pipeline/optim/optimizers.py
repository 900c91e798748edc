"""Build the optimizer that the config names."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from data_prep.errors import UserError
from data_prep.user_code import blame, load_user_code, name_of
from pipeline.config import OptimConfig


def build_optimizer(model: nn.Module, config: OptimConfig) -> Optimizer:
    """Call it after sharding, which replaces the parameters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.name == "adamw":
        return _adamw(trained, config)
    if config.name == "adafactor":
        return torch.optim.Adafactor(decay_groups(trained, config), lr=config.lr)
    if config.name == "muon":
        hidden = _hidden_matrices(model)
        muon = torch.optim.Muon(
            [parameter for parameter in trained if parameter in hidden],
            lr=config.lr,
            weight_decay=config.weight_decay,
            adjust_lr_fn="match_rms_adamw",  # so that one rate serves both optimizers
        )
        return Combined(muon, _adamw([parameter for parameter in trained if parameter not in hidden], config))
    make = load_user_code(config.name)
    with blame(config.name):
        optimizer = make(decay_groups(trained, config), lr=config.lr)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"{name_of(config.name)} must return a torch optimizer, not {type(optimizer).__name__}.")
    return optimizer


def decay_groups(parameters: list[nn.Parameter], config: OptimConfig) -> list[dict[str, Any]]:
    """Norms and biases, the parameters of one dimension, do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def embedding_weights(model: Any) -> set[torch.Tensor]:
    """Embedding tables and the output layer, tied or not."""
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return {module.weight for module in (*modules, model.get_output_embeddings()) if module is not None}


class Combined(Optimizer):
    """Several optimizers, each with its own parameters, as one."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def _adamw(parameters: list[nn.Parameter], config: OptimConfig) -> Optimizer:
    groups = decay_groups(parameters, config)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def _hidden_matrices(model: nn.Module) -> set[torch.Tensor]:
    return {parameter for parameter in model.parameters() if parameter.ndim == 2} - embedding_weights(model)
