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
from pipeline.engines.processes import Processes
from pipeline.extras import require_extra
from pipeline.hardware import autocast
from pipeline.model.scorer import Score, Scorer
from pipeline.optim.optimizers import build_optimizer, local, scale_gradients


class Engine:
    """Gradients are summed over micro-batches and processes. The engine neither averages, scales nor clips."""

    shards = False
    """Whether the weights are split. Then every forward pass is a collective, and runs through `score` or `call`."""

    def __init__(self, scorer: Scorer, processes: Processes, train: TrainConfig, optim: OptimConfig) -> None:
        """`scorer` is on the host, with the same weights in every process. No setting of `train` is auto any more."""
        self.scorer, self.processes, self.config, self.optim_config = scorer, processes, train, optim
        self.model = scorer.model
        self.writes = processes.is_main  # of the processes that hold the same state, one saves it
        self.module = self.place(scorer)
        self.optimizer: Optimizer = build_optimizer(self.model, optim)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._gradient_factor = 1.0
        # As a hook, since ZeRO hands the optimizer its gradients only inside its own step.
        self.optimizer.register_step_pre_hook(lambda optimizer, *_: scale_gradients(optimizer, self._gradient_factor))

    @classmethod
    def check(cls, train: TrainConfig, optim: OptimConfig) -> None:
        """Refuse, before anything is built, what this engine cannot do."""
        if optim.name == "adamw_8bit":
            require_extra("bitsandbytes", "optim.name=adamw_8bit")

    @property
    def name(self) -> str:
        """What is in force."""
        raise NotImplementedError

    def place(self, scorer: Scorer) -> nn.Module:
        """Move, wrap or shard the scorer."""
        raise NotImplementedError

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch's forward and backward pass. Gradients need reducing only after the last."""
        return nullcontext()

    def score(self, batch: Tensors) -> Score:
        return self.forward(self.to_device(batch))

    def call(self, function: Callable[[Any], Any]) -> Any:
        """`function(model)`, uncompiled and without gradients or dropout. All processes must call it together."""
        was_training = self.module.training
        try:
            self.module.eval()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                return self.forward({}, function)
        finally:
            self.module.train(was_training)

    def forward(self, batch: Tensors, function: Callable[[Any], Any] | None = None) -> Any:
        with self.autocast():
            return self.module(batch, function)

    def backward(self, loss: Tensor) -> None:
        (loss * self.processes.count).backward()  # the reduction averages

    def gradient_norm(self) -> Tensor:
        """Of the whole model, the same in every process, on the device."""
        return self.norm([local(parameter.grad) for parameter in self.model.parameters() if parameter.grad is not None])

    def weight_norm(self) -> Tensor:
        """All processes must ask together."""
        return self.norm([local(parameter.detach()) for parameter in self.model.parameters()])

    def norm(self, tensors: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(tensors).to(self.processes.device)

    def update(self, rate_factor: float, gradient_factor: float) -> None:
        self.set_rate(rate_factor)
        self._gradient_factor = gradient_factor
        self.step()

    def step(self) -> None:
        self.optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.model.zero_grad()

    def set_rate(self, factor: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor

    def weight_holdings(self) -> state.Holdings:
        """Where this process has its fp32 weights. A tied weight comes once, under its first name."""
        return {parameter: [state.Span.whole(name, parameter)] for name, parameter in self.model.named_parameters()}

    def optimizer_holdings(self) -> state.Holdings:
        return self.weight_holdings()

    def pieces(self) -> dict[str, Piece]:
        """This process's part of a checkpoint, found without talking to the others. It may be live memory."""
        if not self.writes:
            return {}
        pieces = state.buffer_pieces(self.model) if self.processes.is_main else {}
        pieces |= state.weight_pieces(self.weight_holdings())
        return pieces | state.optimizer_pieces(self.optimizer, self.optimizer_holdings())

    def restore(self, reader: TensorReader) -> None:
        """Load the optimizer's state. The model was built with the checkpoint's weights."""
        stepped, holdings = state.stepped_names(reader), self.weight_holdings()
        self.set_rate(0.0)
        self.create_state([holder for holder, spans in holdings.items() if any(s.name in stepped for s in spans)])
        state.fill_state(self.optimizer, self.optimizer_holdings(), reader)

    def create_state(self, holders: list[Tensor]) -> None:
        """Optimizers create their state in their first step, so take one, at a rate of 0."""
        for holder in holders:
            holder.grad = torch.zeros_like(holder) if holder.requires_grad else None
        self.step()

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.processes.device, self.config.precision)

    def to_device(self, batch: Tensors) -> Tensors:
        return {name: tensor.to(self.processes.device, non_blocking=True) for name, tensor in batch.items()}
