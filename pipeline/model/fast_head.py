"""Run a stock model's forward pass, but its head only on target positions and its output layer as the fused loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batches import NO_TARGET, Tensors
from pipeline.model.fused_loss import FusedLoss, LogitTransform, softmax_pass


class FastHead:
    def __init__(self, model: Any, max_targets: int | None) -> None:
        self.model, self.max_targets = model, max_targets
        self.transform = LogitTransform.of(model.config)
        self.softmax_pass = softmax_pass

    def __call__(self, inputs: Tensors, labels: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The model's output (its logits a placeholder), the summed loss and the number of right guesses."""
        layer = self.model.get_output_embeddings()
        results: list[Tensor] = []

        def fused(hidden: Tensor) -> tuple[Tensor, Tensor]:
            flat = hidden.flatten(0, -2), layer.weight, layer.bias, labels.flatten()
            return FusedLoss.apply(*flat, self.softmax_pass, self.transform, torch.is_grad_enabled())

        def capture(_: Any, __: Any, result: tuple[Tensor, Tensor]) -> Tensor:
            results.extend(result)
            return result[0].new_zeros(len(labels), 1, 1)

        with ExitStack() as undo:
            if self.max_targets:
                # Sorting finds the targets with a fixed shape and without waiting for the device.
                positions = (labels == NO_TARGET).byte().argsort(dim=1, stable=True)[:, : self.max_targets]
                labels = labels.gather(1, positions)
                undo.enter_context(_keeping_only(self.model, positions))
            # Inside the layer's own call, a sharding engine has gathered its weight.
            layer.forward = fused
            undo.callback(delattr, layer, "forward")
            undo.enter_context(layer.register_forward_hook(capture))
            output = self.model(**inputs)
        loss, correct = results
        return output, loss, correct


@contextmanager
def _keeping_only(model: Any, positions: Tensor) -> Iterator[None]:
    def select(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state.take_along_dim(positions[..., None], dim=1)

    with model.base_model.register_forward_hook(select):
        yield
