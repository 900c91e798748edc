"""The module that engines wrap: a stock model, from a batch to its summed loss."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from data_prep.common.errors import UserError
from pipeline.batch import NO_TARGET, Tensors
from pipeline.config.families import Family
from pipeline.config.settled import Precision, Speedups
from pipeline.model.fast.attention import block_masks, isolating_mask
from pipeline.model.fast.fast_head import allow_selection, fused_head
from pipeline.model.fast.fused_loss import softmax_pass
from pipeline.model.fast.kernels import lay_out_position_bias, replaced
from pipeline.model.fast.last_layer import is_watched, narrowable_layers, on_targets_only
from pipeline.system.hardware import allow_recompiles, autocast
from pipeline.system.parameters import transformer_blocks
from pipeline.system.signals import signals_blocked

COMPILE_BACKEND: Any = "inductor"
NO_SPEEDUPS = Speedups()


@dataclass(frozen=True)
class Scoring:
    """How a task's batches are scored."""

    family: Family
    max_targets: int | None = None
    """The most targets in a row, if so few that the head should run on them alone."""
    isolate_documents: bool = False
    own_loss: Callable[[PreTrainedModel, Tensors], Tensor] | None = None
    is_stock: bool = False
    """Whether the model is as transformers built it, so that its layers are known by their names."""


class Score(NamedTuple):
    """A tuple, in which every engine finds the tensors whose gradients it must wait for."""

    loss_sum: Tensor
    correct: Tensor
    targets: Tensor
    stock_logits: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        if self.stock_logits is None:
            raise UserError("There are no logits with the fast head or an objective's loss. Set train.fast_head=false.")
        return self.stock_logits


class Scorer(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        scoring: Scoring,
        speedups: Speedups = NO_SPEEDUPS,
        precision: Precision = "fp32",
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.scoring = scoring
        self.speedups = speedups
        self.precision = precision
        self.balancing_weight = balancing_weight(model.config) if scoring.family.is_language_model else 0.0
        self.takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self.softmax_pass = softmax_pass
        self.calls: list[Any] = []  # a function in, its result out: as arguments, ZeRO-3's hooks would pick them apart
        self.narrowable: dict[nn.Linear, Any] = {}
        if speedups.fast_head and scoring.max_targets:
            allow_selection(model)
            # A checkpointed block runs again outside the pass, and a CUDA graph would keep one batch's positions.
            if scoring.is_stock and not speedups.gradient_checkpointing and speedups.compile != "cuda_graphs":
                self.narrowable = narrowable_layers(model)
        if speedups.gradient_checkpointing:
            _enable_checkpointing(model)
        if speedups.compiles_blocks:
            _compile_blocks(model, backend or COMPILE_BACKEND, speedups.compile == "cuda_graphs")
        if speedups.compile:
            self.softmax_pass = torch.compile(softmax_pass, backend=backend or COMPILE_BACKEND, dynamic=False)

    def forward(self, device: torch.device | None = None, /, **batch: Tensor) -> Score | tuple[()]:
        """The batch's score. Given only a device, it runs the function in `calls`, while the weights are gathered."""
        # Here, because DeepSpeed turns off an autocast that is entered outside it.
        with autocast(device or batch["labels"].device, self.precision), signals_blocked():
            if batch:
                with _keeping_fewer_activations() if self.speedups.compiles_blocks else nullcontext():
                    return self._score(batch)
            self.calls.append(self.calls.pop()(self.model))
            return ()

    def _score(self, batch: Tensors) -> Score:
        if self.scoring.own_loss:
            loss = self.scoring.own_loss(self.model, batch)
            return Score(loss, torch.zeros_like(loss), torch.zeros_like(loss))
        inputs = self.inputs(batch, may_compile=True)
        labels = self.aligned_labels(batch)
        if self.scoring.family.loss != "cross-entropy":
            with _without_input_checks(batch):
                return _row_score(self.scoring.family, self.model(**inputs).logits, labels)
        targets = (labels != NO_TARGET).sum()
        with _without_input_checks(batch):
            if self.speedups.fast_head:
                positions = self._target_positions(labels)
                narrows = self.narrowable and self.training and not is_watched(self.model)
                with (
                    fused_head(self.model, labels, positions, self.softmax_pass) as head,
                    on_targets_only(self.narrowable if narrows else {}, positions, labels.shape[1]),
                ):
                    output = self.model(**inputs)
                score = Score(head.loss_sum, head.correct, targets)
            else:
                output = self.model(**inputs)
                score = _stock_score(output.logits, labels, targets)
        if inputs.get("output_router_logits"):
            if getattr(output, "aux_loss", None) is None:
                kind = self.model.config.model_type
                key = "router_aux_loss_coef" if hasattr(self.model.config, "router_aux_loss_coef") else "aux_loss_coef"
                raise UserError(
                    f"{kind} reports no balancing loss for its experts. "
                    f"Set model.config.{key}=0 to train without one, or give an objective with its own loss."
                )
            return score._replace(loss_sum=score.loss_sum + self.balancing_weight * output.aux_loss * targets)
        return score

    def _target_positions(self, labels: Tensor) -> Tensor | None:
        if not self.scoring.max_targets:
            return None
        # Sorting finds the targets with a fixed shape and without waiting for the device.
        columns = (labels == NO_TARGET).byte().argsort(dim=1, stable=True)[:, : self.scoring.max_targets]
        row_starts = torch.arange(0, labels.numel(), labels.shape[1], device=labels.device)
        return columns + row_starts[:, None]

    def target_logits(self, batch: Tensors) -> Tensor:
        """The stock logits at the batch's targets, in row-major order."""
        return self.model(**self.inputs(batch)).logits[self.aligned_labels(batch) != NO_TARGET]

    def aligned_labels(self, batch: Tensors) -> Tensor:
        """For each position, the token that its logits should predict."""
        return shifted(batch["labels"]) if self.scoring.family.shifts_labels else batch["labels"]

    def inputs(self, batch: Tensors, may_compile: bool = False) -> dict[str, Any]:
        """Flex attention must be compiled, so what runs under `Engine.call` gets the dense mask."""
        family = self.scoring.family
        inputs: dict[str, Any] = {name: tensor for name, tensor in batch.items() if name != "labels"}
        if self.takes_cache:
            inputs["use_cache"] = False
        if self.balancing_weight and self.training:
            inputs["output_router_logits"] = True
        if family.is_encoder_decoder and "decoder_input_ids" not in inputs:
            # mBART starts each row from its last label, and a filler row has none. Any token but padding serves.
            is_filler = (batch["labels"] == NO_TARGET).all(dim=1, keepdim=True)
            labels = batch["labels"].masked_fill(is_filler, int(self.model.config.pad_token_id == 0))
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        isolates = self.scoring.isolate_documents
        if may_compile and (masks := block_masks(self.model.config, batch, family.shifts_labels, isolates)):
            inputs["attention_mask"] = masks
        elif isolates:
            inputs["attention_mask"] = isolating_mask(self.model.config, batch["position_ids"], family.shifts_labels)
        return inputs


def shifted(labels: Tensor) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=NO_TARGET)


def balancing_weight(architecture: PreTrainedConfig) -> float:
    if getattr(architecture, "is_moe", True) is False:  # a dense model, whose config has the weight all the same
        return 0.0
    return getattr(architecture, "router_aux_loss_coef", None) or getattr(architecture, "aux_loss_coef", None) or 0.0


def _stock_score(logits: Tensor, labels: Tensor, targets: Tensor) -> Score:
    flat = logits.flatten(0, -2).float()
    loss = functional.cross_entropy(flat, labels.flatten(), ignore_index=NO_TARGET, reduction="sum")
    return Score(loss, (flat.argmax(dim=-1) == labels.flatten()).sum(), targets, logits)


def row_losses(family: Family, logits: Tensor, labels: Tensor) -> Tensor:
    """Where a row's label is a number for each output: the mean loss over those, as in transformers."""
    loss = functional.mse_loss if family.loss == "squared error" else functional.binary_cross_entropy_with_logits
    return loss(logits.float(), labels.float(), reduction="none").mean(dim=1)


def _row_score(family: Family, logits: Tensor, labels: Tensor) -> Score:
    is_real = ~labels[:, 0].isnan()  # filler has NaN, since NO_TARGET is a number like any other
    loss = (row_losses(family, logits, labels.nan_to_num()) * is_real).sum()
    targets = is_real.sum()
    return Score(loss, torch.zeros_like(targets), targets, logits)


def sample_labels(family: Family, ids: Tensor, outputs: int) -> Tensor:
    """Any that fit these ids, for a model that is no language model."""
    if family.loss != "cross-entropy":
        return torch.ones(len(ids), outputs)
    return ids % 2 if family.labels_tokens else torch.arange(len(ids)) % 2


def _enable_checkpointing(model: PreTrainedModel) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs that, and it costs a graph


def _compile_blocks(model: PreTrainedModel, backend: str, as_cuda_graphs: bool) -> None:
    allow_recompiles()  # or torch would silently fall back to eager
    dynamo: Any = torch._dynamo.config
    # Without this, a checkpointed block is not compiled at all.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    lay_out_position_bias(model)
    # Block by block: one graph serves every layer, and attention keeps its maskless kernel.
    for block in transformer_blocks(model):
        block.compile(backend=backend, dynamic=False, mode="reduce-overhead" if as_cuda_graphs else None)
    if as_cuda_graphs:
        model.register_forward_pre_hook(_begin_replay)


def _keeping_fewer_activations() -> AbstractContextManager[Any]:
    """With any budget under 1, torch first leaves out what is cheap to compute again: activations and norms."""
    functorch: Any = torch._functorch.config
    return functorch.patch(activation_memory_budget=0.99)


def _begin_replay(model: nn.Module, _: Any) -> None:
    """A replay writes over the outputs of the last, which include the gradients that are being accumulated."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
    torch.compiler.cudagraph_mark_step_begin()


def try_compiler() -> None:
    """One kernel, which shows that the compiler is not only installed but works."""
    torch.compile(lambda values: values.sin() + 1, backend=COMPILE_BACKEND)(torch.ones(64))


@contextmanager
def _without_input_checks(batch: Tensors) -> Iterator[None]:
    """Models wait for the device to look for padding, and for restarts in positions that they counted themselves."""
    with ExitStack() as undo:
        undo.enter_context(replaced(PreTrainedModel, "warn_if_padding_and_no_attention_mask", lambda *_: None))
        if "attention_mask" in batch and not batch["attention_mask"].is_cpu:  # it is then used, not looked at first
            undo.enter_context(replaced(masking_utils, "is_tracing", lambda mask=None: mask is not None))
        if "position_ids" not in batch:
            undo.enter_context(replaced(masking_utils, "find_packed_sequence_indices", lambda *_: None))
        yield
