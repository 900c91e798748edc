"""A model's and a torch optimizer's state, under the names that every engine shares."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from data_prep.errors import UserError
from pipeline.checkpoints.tensors import OPTIMIZER, WEIGHTS, Piece, TensorReader


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and persistent buffers. A tied weight comes once, under its first name."""
    persistent = model.state_dict().keys()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in persistent:
            yield name, tensor.detach()


def pieces(model: nn.Module, optimizer: Optimizer, is_main: bool) -> dict[str, Piece]:
    tensors = {WEIGHTS + name: tensor for name, tensor in named_weights(model)}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            if not isinstance(value, Tensor | int | float | None):
                raise UserError(f"The optimizer's state '{key}' is a {type(value).__name__}, which cannot be saved.")
            if value is not None:
                exact = torch.float64 if isinstance(value, float) else None
                tensors[f"{OPTIMIZER}{name}/{key}"] = torch.as_tensor(value, dtype=exact)
    return {name: Piece.whole(tensor) for name, tensor in tensors.items()} if is_main else {}


@torch.no_grad()
def restore_optimizer(model: nn.Module, optimizer: Optimizer, reader: TensorReader) -> None:
    """Call it at a learning rate of 0: a throw-away step makes the optimizer create the state that is then filled."""
    stepped = {name.removeprefix(OPTIMIZER).rpartition("/")[0] for name in reader.shapes if name.startswith(OPTIMIZER)}
    parameters = {name: parameter for name, parameter in model.named_parameters() if name in stepped}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    for name, parameter in parameters.items():
        state: dict[str, Any] = optimizer.state[parameter]
        for key, value in state.items():
            if isinstance(value, Tensor):
                # Not in place: some optimizers share one tensor among parameters.
                state[key] = reader.read(f"{OPTIMIZER}{name}/{key}").to(value.device, value.dtype)
            elif value is not None:
                state[key] = reader.read(f"{OPTIMIZER}{name}/{key}").item()
