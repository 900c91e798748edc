"""The module that engines wrap: a stock model, from a batch to its summed loss."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, masking_utils

from data_prep.errors import UserError
from pipeline.data.batches import NO_TARGET, Tensors
from pipeline.model.fast_head import FastHead
from pipeline.model.isolation import isolating_mask


@dataclass(frozen=True)
class Scoring:
    """How a task's batches are scored."""

    family: str
    max_targets: int | None = None
    isolate_documents: bool = False
    own_loss: Callable[[Any, Tensors], Tensor] | None = None


class Score(NamedTuple):
    loss: Tensor  # summed over targets
    correct: Tensor


class Scorer(nn.Module):
    def __init__(self, model: Any, scoring: Scoring, fast_head: bool) -> None:
        super().__init__()
        self.model, self.scoring = model, scoring
        self.fast_head = FastHead(model, scoring.max_targets) if fast_head else None
        self.balancing_weight = _balancing_weight(model.config) if scoring.family != "classification" else 0.0
        self.takes_cache = "use_cache" in inspect.signature(model.forward).parameters

    def forward(self, batch: Tensors, call: Callable[[Any], Any] | None = None) -> Any:
        """The batch's Score. Or `call(model)`, for other work that needs a sharding engine to gather the weights."""
        if call:
            return call(self.model)
        if self.scoring.own_loss:
            loss = self.scoring.own_loss(self.model, batch)
            return Score(loss, torch.zeros_like(loss))
        inputs, labels = self.inputs(batch), self.aligned_labels(batch)
        with _without_input_checks("position_ids" in inputs):
            output, loss, correct = (self.fast_head or self._stock_head)(inputs, labels)
        if inputs.get("output_router_logits"):
            if getattr(output, "aux_loss", None) is None:
                kind = self.model.config.model_type
                raise UserError(f"{kind} reports no single balancing loss. Give an objective with its own loss.")
            loss = loss + self.balancing_weight * output.aux_loss * (labels != NO_TARGET).sum()
        return Score(loss, correct)

    def _stock_head(self, inputs: Tensors, labels: Tensor) -> tuple[Any, Tensor, Tensor]:
        output = self.model(**inputs)
        logits = output.logits.flatten(0, -2).float()
        loss = functional.cross_entropy(logits, labels.flatten(), ignore_index=NO_TARGET, reduction="sum")
        return output, loss, (logits.argmax(dim=-1) == labels.flatten()).sum()

    def target_logits(self, batch: Tensors) -> Tensor:
        """The stock logits at the batch's targets, in row-major order."""
        return self.model(**self.inputs(batch)).logits[self.aligned_labels(batch) != NO_TARGET]

    def aligned_labels(self, batch: Tensors) -> Tensor:
        """For each position, the token that its logits should predict."""
        labels = batch["labels"]
        return functional.pad(labels[:, 1:], (0, 1), value=NO_TARGET) if self.scoring.family == "causal" else labels

    def inputs(self, batch: Tensors) -> dict[str, Any]:
        inputs: dict[str, Any] = {name: tensor for name, tensor in batch.items() if name != "labels"}
        if self.takes_cache:
            inputs["use_cache"] = False
        if self.balancing_weight and self.training:
            inputs["output_router_logits"] = True
        if self.scoring.family == "span" and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
        if self.scoring.isolate_documents:
            causal = self.scoring.family == "causal"
            inputs["attention_mask"] = isolating_mask(self.model.config, batch["position_ids"], causal)
        return inputs


def _balancing_weight(architecture: Any) -> float:
    return getattr(architecture, "router_aux_loss_coef", None) or getattr(architecture, "aux_loss_coef", None) or 0.0


@contextmanager
def _without_input_checks(has_positions: bool) -> Iterator[None]:
    """Models wait for the device to look for padding, and for restarts in positions that they counted themselves."""
    with ExitStack() as undo:
        undo.enter_context(patch.object(PreTrainedModel, "warn_if_padding_and_no_attention_mask", _skip, create=True))
        if not has_positions:
            undo.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", _skip, create=True))
        yield


def _skip(*_: Any) -> None:
    pass
