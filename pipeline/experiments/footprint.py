"""How much memory a phase is expected to take, from a model without weights.

`Memory.row_bytes` errs on the safe side, since it sizes real micro-batches. This aims at the middle.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.batch import Arrays
from pipeline.config.settled import Speedups
from pipeline.engines.fsdp import MEMORY_SHARE_FOR_WHOLE_GRADIENTS
from pipeline.model.adapting.partial_training import restrict_training
from pipeline.model.architecture import layer_configs, skeleton
from pipeline.model.build import ModelSpec
from pipeline.model.fast.fused_loss import LogitTransform, chunk_count, works_in_place
from pipeline.model.scorer import Scorer
from pipeline.system.hardware import DTYPES
from pipeline.system.parameters import parameter_count, transformer_blocks
from pipeline.training.memory import Memory, trained_count

# Fitted to the calibration cases of benchmarks/memory.py.
SLACK = 1.4  # for the gaps that an allocator leaves between temporaries
CPU_PROCESS_BYTES = 0.5e9  # Python, the libraries and a tokenizer
GPU_PROCESS_BYTES = 4e9  # on the host, with CUDA's libraries, NCCL and the compiler; never measured
LOGIT_BYTES = {"in place": 4, "fused": 12, "stock": 16}  # with their softmax and gradient


def weightless_model(spec: ModelSpec) -> PreTrainedModel:
    """With its adapters and frozen weights, but without model.transform, which may need real ones."""
    model = skeleton(spec.architecture, spec.family, spec.config)
    if spec.config.attention == "eager":
        model.set_attn_implementation("eager")
    with nullcontext() if spec.is_stock else suppress(UserError):  # a pattern may name what the transform adds
        restrict_training(model, spec.config)
    return model


@dataclass(frozen=True)
class Footprint:
    memory: Memory
    row: Arrays
    """One of the phase's."""
    saves_in_background: bool

    def device_bytes(self, rows: int) -> int:
        """The tensors of one process during a step, in micro-batches of this many rows."""
        memory = self.memory
        execution = memory.execution
        blocks = max(1, len(transformer_blocks(memory.model)))
        kept: float = rows * self._kept_for_a_row
        block = kept / blocks
        if execution.speedups.gradient_checkpointing:
            kept = block + 4 * blocks * rows * memory.phase.shape.longest * self._hidden_size
        accumulates = rows * memory.processes.count < execution.batch_size
        passing = SLACK * (kept + block + self._head_bytes(rows) + self._gathered_bytes(blocks, accumulates))
        if execution.strategy.name == "ddp" and not accumulates:  # the gradients take the place of what is freed
            passing -= min(kept, 4 * trained_count(memory.model))
        return int(memory.state_bytes() + passing)

    def checkpoint_bytes(self) -> int:
        return 4 * parameter_count(self.memory.model) + self.memory.moment_bytes()

    def host_bytes(self, rows: int) -> int:
        """On the first node, which loads and exports the model, over the whole run."""
        memory = self.memory
        strategy = memory.execution.strategy
        per_node = memory.processes.local_count
        weights = 4 * parameter_count(memory.model)
        own_share = 1.0 if strategy.name == "ddp" else per_node / memory.sharers
        copy = own_share * self.checkpoint_bytes()
        if memory.processes.device.type == "cpu":
            # A save or an export reuses the pages that the step has freed, but for the file that the export maps.
            lasting = copy * (per_node if strategy.name == "ddp" else 1)
            between_steps = lasting + max(copy * self.saves_in_background, weights)
            return int(per_node * CPU_PROCESS_BYTES + max(per_node * self.device_bytes(rows), between_steps) + weights)
        export = 2 * weights  # the checkpoint's, and the model made of them
        loading = weights * (1 + (1 if strategy.shards_weights else per_node))  # the file, and each model
        offloaded = strategy.zero.offloads_optimizer * (8 * trained_count(memory.model) + memory.moment_bytes())
        offloaded += strategy.zero.offloads_parameters * weights
        return int(per_node * GPU_PROCESS_BYTES + own_share * offloaded + max(loading, copy, export))

    @property
    def _hidden_size(self) -> int:
        return layer_configs(self.memory.model.config)[0].hidden_size

    @property
    def _number_bytes(self) -> int:
        return DTYPES[self.memory.execution.precision].itemsize

    def _head_bytes(self, rows: int) -> float:
        memory = self.memory
        weight = (memory.model.get_output_embeddings() or memory.model.get_input_embeddings()).weight
        positions = self.row["labels"].size
        if memory.has_metrics or not memory.execution.speedups.fast_head:
            return LOGIT_BYTES["stock"] * rows * positions * len(weight)
        logits = rows * (memory.phase.scoring.max_targets or positions) * len(weight)
        kind = DTYPES[memory.execution.precision], LogitTransform.of(memory.model.config)
        chunk = logits / chunk_count(logits, *kind, memory.processes.device)
        copies = self._number_bytes + 4 * weight.requires_grad  # a padded one, and this pass's own gradient
        return LOGIT_BYTES["in place" if works_in_place(*kind) else "fused"] * chunk + copies * weight.numel()

    def _gathered_bytes(self, blocks: int, accumulates: bool) -> float:
        """A sharded model is whole in part: the embeddings, the running block and the next, with their gradients."""
        memory = self.memory
        if not memory.execution.strategy.shards_weights:
            return 0
        total = parameter_count(memory.model)
        in_blocks = sum(map(parameter_count, transformer_blocks(memory.model)))
        whole = total - in_blocks + 2 * in_blocks / blocks
        has_room = 4 * total <= MEMORY_SHARE_FOR_WHOLE_GRADIENTS * (memory.room or float("inf"))
        keeps_gradients = accumulates and has_room and memory.execution.strategy.name == "fsdp"
        # Weights and gradients each pass through a flat buffer of the collective's.
        gradients = (2 * whole + total * keeps_gradients) * trained_count(memory.model) / total
        return 2 * self._number_bytes * whole + 4 * gradients

    @cached_property
    def _kept_for_a_row(self) -> int:
        """What autograd keeps for the backward pass, seen in forward passes over tensors that have only shapes."""
        memory = self.memory
        execution = memory.execution
        model = weightless_model(memory.task.model)
        if execution.strategy.name != "ddp":  # these compute with 16-bit copies of the weights
            model.to(DTYPES[execution.precision])
        try:
            with _without_error_logs(), FakeTensorMode(allow_non_fake_inputs=True):
                model.to_empty(device="cpu")  # autocast and fused attention do not exist on the meta device
                scoring = replace(memory.phase.scoring, own_loss=None)
                scorer = Scorer(model, scoring, Speedups(fast_head=True), execution.precision)
                scorer.train(memory.processes.device.type == "cpu")  # only there does dropout keep attention's scores
                return self._kept_by(scorer, 2) - self._kept_by(scorer, 1)  # copies of the weights cancel out
        except Exception:  # whatever a model raises that looks at its values, as a router of experts does
            log.info(f"A {model.config.model_type} model cannot be traced, so its memory is a generous rule of thumb.")
            plain = replace(execution, speedups=Speedups(fast_head=True))
            generous = replace(memory, execution=plain, has_metrics=False).row_bytes()
            return int(generous / SLACK)  # it needs no more slack

    def _kept_by(self, scorer: Scorer, rows: int) -> int:
        storages = set()

        def keep(tensor: Tensor) -> Tensor:
            storages.add(tensor.untyped_storage())
            return tensor

        batch = {name: torch.from_numpy(array.repeat(rows, axis=0)) for name, array in self.row.items()}
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scorer(**batch)
        return sum(storage.nbytes() for storage in storages)


@contextmanager
def _without_error_logs() -> Iterator[None]:
    """torch logs a traceback for each operation that it cannot fake."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
