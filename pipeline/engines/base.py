"""The interface between the loop and an engine, with what plain torch needs to fulfil it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.checkpoints.tensors import Piece, TensorReader
from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.batches import Tensors
from pipeline.engines import state
from pipeline.engines.hardware import DTYPES
from pipeline.engines.processes import Processes
from pipeline.model.scorer import Score, Scorer
from pipeline.optim.optimizers import build_optimizer


class Engine:
    """Gradients are summed over micro-batches and processes. The engine neither averages, scales nor clips."""

    shards = False

    def __init__(self, scorer: Scorer, processes: Processes, train: TrainConfig, optim: OptimConfig) -> None:
        """`scorer` is on the host, with the same weights in every process. No setting of `train` is auto any more."""
        self.scorer, self.processes, self.config = scorer, processes, train
        self.model = scorer.model
        self.module = self.place(scorer)
        self.optimizer: Optimizer = build_optimizer(self.model, optim)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]

    @classmethod
    def check(cls, train: TrainConfig, optim: OptimConfig) -> None:
        """Refuse, before anything is built, what this engine cannot do."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    def place(self, scorer: Scorer) -> nn.Module:
        """Move, wrap or shard the scorer."""
        raise NotImplementedError

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch's forward and backward pass. Gradients need reducing only after the last."""
        return nullcontext()

    def score(self, batch: Tensors) -> Score:
        with self.autocast():
            return self.module(self.to_device(batch))

    def call(self, function: Callable[[Any], Any]) -> Any:
        """`function(model)`, uncompiled and without gradients or dropout. All processes must call it together."""
        was_training = self.module.training
        try:
            with torch.no_grad(), self.autocast(), torch.compiler.set_stance("force_eager"):
                return self.module.eval()({}, function)
        finally:
            self.module.train(was_training)

    def backward(self, loss: Tensor) -> None:
        self.processes.accelerator.backward(loss * self.processes.count)  # the reduction averages

    def gradient_norm(self) -> Tensor:
        """Of the whole model, the same in every process, on the device."""
        return self.norm(self._gradients())

    def weight_norm(self) -> Tensor:
        return self.norm([parameter.detach() for parameter in self.model.parameters()])

    def norm(self, tensors: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(tensors)

    def update(self, rate_factor: float, gradient_factor: float) -> None:
        self.set_rate(rate_factor)
        if gradient_factor != 1:
            torch._foreach_mul_(self._gradients(), gradient_factor)
        self.optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def set_rate(self, factor: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor

    def pieces(self) -> dict[str, Piece]:
        """This process's part of a checkpoint. It may be live memory."""
        return state.pieces(self.model, self.optimizer, self.processes.is_main)

    def restore(self, reader: TensorReader) -> None:
        """Load the optimizer's state. The model was built with the checkpoint's weights."""
        self.set_rate(0.0)
        state.restore_optimizer(self.model, self.optimizer, reader)

    def autocast(self) -> AbstractContextManager[Any]:
        precision = self.config.precision
        return torch.autocast(self.processes.device.type, DTYPES[precision]) if precision != "fp32" else nullcontext()

    def to_device(self, batch: Tensors) -> Tensors:
        return {name: tensor.to(self.processes.device, non_blocking=True) for name, tensor in batch.items()}

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
