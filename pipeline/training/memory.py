"""What a run needs in one process's memory, and so `micro_batch_size: auto`."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch
from transformers import PreTrainedModel

from data_prep.common.errors import OutOfMemoryError, lacks_memory
from data_prep.common.notices import log
from pipeline.batch import Arrays, Tensors
from pipeline.config import OptimConfig
from pipeline.config.settled import Execution
from pipeline.data.batches import evened
from pipeline.launch.processes import Processes
from pipeline.model.architecture import layer_configs
from pipeline.model.fast.attention import needs_mask, uses_flex
from pipeline.model.scorer import Scorer
from pipeline.system.hardware import autocast, free_memory
from pipeline.system.parameters import embedding_weights, full_size, parameter_count, transformer_blocks
from pipeline.training.task import Phase, Task

TRIAL_HEADROOM = 0.1
ESTIMATE_HEADROOM = 0.2
CPU_TOKENS = 4096  # a larger micro-batch is no faster on a CPU
ADAM_BYTES = 8  # a parameter
HIDDEN_MOMENT_BYTES = {"adamw_8bit": 2.06, "muon": 4}  # these leave embeddings, norms and biases to AdamW
DROPOUT_KEYS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")


@dataclass(frozen=True)
class Memory:
    model: PreTrainedModel
    task: Task
    execution: Execution
    optim: OptimConfig
    processes: Processes
    trains: bool = True
    has_metrics: bool = False
    """Whether the user's metrics may read the logits, which the fast head does not make."""
    room: int | None = None
    """The free bytes of a device that is not here."""

    @property
    def phase(self) -> Phase:
        return self.task.phases[self.execution.phase]

    def state_bytes(self) -> int:
        """Weights, gradients and optimizer state. A frozen weight has neither of the last two."""
        strategy = self.execution.strategy
        half = 0 if self.execution.precision == "fp32" else 2
        weights = parameter_count(self.model)
        trained = trained_count(self.model)
        # Bytes that each process holds, and bytes that are split among them.
        if strategy.name == "fsdp":
            whole = 0
            split = 4 * weights + 4 * trained + self._optimizer_bytes
        elif strategy.name == "deepspeed":
            each, shared = {1: (8 + half, 0), 2: (half or 4, 4), 3: (0, 4 + half)}[strategy.zero.stage]
            whole = each * trained + (0 if strategy.shards_weights else 4 * (weights - trained))
            split = shared * trained + (4 * (weights - trained) if strategy.shards_weights else 0)
            split += 0 if strategy.zero.offloads_optimizer else 4 * trained + self._optimizer_bytes
        else:
            whole = (4 + half) * weights + 4 * trained + self._optimizer_bytes + self._bucket_bytes
            split = 0
        return whole + split // self.sharers

    def moment_bytes(self) -> int:
        """The whole optimizer's state. One of the user's own counts as AdamW."""
        name = self.optim.name
        if name == "adafactor" or not self.trains:
            return 0
        embeddings = embedding_weights(self.model)
        trained = [each for each in self.model.parameters() if each.requires_grad and each not in embeddings]
        hidden = sum(each.numel() for each in trained if each.ndim == 2 or (each.ndim > 2 and name != "muon"))
        return int(HIDDEN_MOMENT_BYTES.get(name, ADAM_BYTES) * hidden) + ADAM_BYTES * (
            trained_count(self.model) - hidden
        )

    @property
    def sharers(self) -> int:
        return self.processes.local_count if self.execution.strategy.is_hybrid else self.processes.count

    def row_bytes(self) -> int:
        """A generous estimate of what one row needs for its forward and backward pass."""
        config = layer_configs(self.model.config)[0]
        length = self.phase.shape.longest
        speedups = self.execution.speedups
        width = 4 if self.execution.precision == "fp32" else 3
        layers = max(1, len(transformer_blocks(self.model)), getattr(config, "num_hidden_layers", 0))
        scores = 3 * getattr(config, "num_attention_heads", 0) * length if self._keeps_attention_scores else 0
        is_dense = needs_mask(config, self.phase.scoring.isolate_documents, length) and not uses_flex(config)
        mask = length if is_dense else 0  # each layer keeps its own copy, as numbers
        layer = length * width * (28 * config.hidden_size + scores + mask)
        kept = layer + layers * length * config.hidden_size * 4 if speedups.gradient_checkpointing else layers * layer
        has_logits = (self.has_metrics or not speedups.fast_head) and self.model.get_output_embeddings() is not None
        logits = 12 * length * config.vocab_size if has_logits else 0
        masks = 8 * length * mask
        return kept + logits + masks

    def free_bytes(self) -> int:
        if self.room is not None:
            return self.room
        free = free_memory(self.processes.device)
        if self.processes.device.type != "cpu":  # a trial leaves the weights there
            return free + sum(parameter.nbytes for parameter in self.model.parameters() if not parameter.is_cpu)
        copies = 1 if self.execution.strategy.shards_weights else self.processes.local_count  # are already there
        return (free + copies * 4 * parameter_count(self.model)) // self.processes.local_count

    def warn_if_crowded(self) -> None:
        if self.execution.strategy.name != "ddp" or self.state_bytes() < 0.9 * self.free_bytes():
            return
        mend = "Set train.strategy=fsdp to split them among the processes."
        if self.processes.count == 1:
            mend = (
                "Use several GPUs with train.strategy=fsdp, or optim.name=adamw_8bit, or train.strategy=deepspeed with "
                "train.deepspeed.offload=true."
            )
        log.warning(
            "the model is unlikely to fit. Weights, gradients and optimizer state need "
            f"{self.state_bytes() / 1e9:,.1f} GB in each process, of {self.free_bytes() / 1e9:,.1f} GB free. {mend}"
        )

    def rows_that_fit(self) -> int:
        """The same in every process."""
        # Running out of memory kills a CPU process, and hangs sharded ones.
        by_trial = self.trains and self.processes.device.type != "cpu" and self.execution.strategy.name == "ddp"
        rows = min(self.processes.gather(self._rows_by_trial() if by_trial else self.rows_by_estimate()))
        if rows < 1 and self.trains:
            raise OutOfMemoryError(
                f"Not even one block of {self.phase.shape.longest} tokens fits in memory beside the model's "
                f"{parameter_count(self.model) / 1e6:,.1f}M parameters and their training state. "
                + remedies(self.execution, self.optim)
                + ("" if by_trial else "\nThis is an estimate: to try all the same, set train.micro_batch_size=1.")
            )
        return max(1, rows)

    @property
    def _optimizer_bytes(self) -> int:
        """Unlike fused AdamW, the others update by way of temporaries."""
        temporaries = trained_count(self.model) if self.trains and self.optim.name in HIDDEN_MOMENT_BYTES else 0
        return self.moment_bytes() + temporaries

    @property
    def _bucket_bytes(self) -> int:
        return 4 * trained_count(self.model) if self.processes.count > 1 else 0  # DDP's copy of the gradients

    @property
    def _keeps_attention_scores(self) -> bool:
        """Fused attention keeps no length x length matrix. On a CPU, dropout rules it out."""
        config = layer_configs(self.model.config)[0]
        drops_on_cpu = self.processes.device.type == "cpu" and any(getattr(config, key, 0) for key in DROPOUT_KEYS)
        return config._attn_implementation == "eager" or drops_on_cpu or not torch.backends.cuda.flash_sdp_enabled()

    def rows_by_estimate(self) -> int:
        rows = int(((1 - ESTIMATE_HEADROOM) * self.free_bytes() - self.state_bytes()) // self.row_bytes())
        on_cpu = self.processes.device.type == "cpu"
        return min(rows, max(1, CPU_TOKENS // self.phase.shape.usual)) if on_cpu else rows

    def _rows_by_trial(self) -> int:
        batch_size = self.execution.batch_size
        share = ceil(batch_size / self.processes.count)
        sizes = sorted({evened(size, batch_size, self.processes.count) for size in range(1, share + 1)})
        headroom = int(TRIAL_HEADROOM * free_memory(self.processes.device))

        def overflows(size: int) -> bool:
            try:
                self._try(size, headroom)
            except Exception as error:  # cuBLAS, cuDNN and the user's own loss each report it in their own way
                if not lacks_memory(error):
                    raise
                return True
            else:
                return False
            finally:
                self.model.zero_grad()

        # Upwards, since a size far too large can fail inside a library in ways that leave the device unusable.
        fitting = 0  # so many of the sizes are known to fit
        while fitting < len(sizes):
            doubled = bisect_left(sizes, 2 * sizes[fitting - 1]) if fitting else 0
            index = min(doubled, len(sizes) - 1)
            if overflows(sizes[index]):
                fitting = bisect_left(sizes, True, fitting, index, key=overflows)
                break
            fitting = index + 1
        torch.get_device_module(self.processes.device).empty_cache()  # NCCL allocates outside torch's cache
        return sizes[fitting - 1] if fitting else 0

    def _try(self, size: int, headroom: int) -> None:
        """Train and evaluate on this many rows, beside all that a real step would also hold."""
        device = self.processes.device
        torch.get_device_module(device).empty_cache()  # the last try's blocks are of other sizes
        speedups = replace(self.execution.speedups, compile=False)  # it takes minutes a shape, and no more memory
        scorer = Scorer(self.model, self.phase.scoring, speedups, self.execution.precision).to(device)
        reserved = self._optimizer_bytes + self._bucket_bytes + headroom
        ballast = torch.empty(reserved, dtype=torch.uint8, device=device)

        def repeated(row: Arrays) -> Tensors:
            return {name: torch.from_numpy(array.repeat(size, axis=0)).to(device) for name, array in row.items()}

        for _ in range(2):  # the second pass runs beside the first one's gradients
            scorer.train()(**repeated(self._widest_row())).loss_sum.backward()
        scorer.zero_grad()
        with torch.no_grad(), autocast(device, self.execution.precision):
            for rows in (each.rows for each in self.task.validation if len(each.rows)):
                batch = repeated(rows.arrays([0]))  # the longest comes first
                scorer.eval()(**batch)
                if self.has_metrics:
                    scorer.target_logits(batch).float().log_softmax(dim=-1)
        del ballast

    def _widest_row(self) -> Arrays:
        shape = self.phase.shape
        arrays = self.phase.source.rows(1).arrays([0])
        for name, array in arrays.items():
            if shape.varies and array.ndim == 2 and array.dtype.kind == "i":
                is_target = shape.target and name.startswith(("labels", "decoder_"))
                width = shape.target if is_target else shape.longest - shape.target
                arrays[name] = np.pad(array, ((0, 0), (0, max(0, width - array.shape[1]))), mode="edge")
        return arrays


def trained_count(model: PreTrainedModel) -> int:
    return sum(full_size(parameter) for parameter in model.parameters() if parameter.requires_grad)


def remedies(execution: Execution | None, optim: OptimConfig) -> str:
    """Without `execution`, the model itself did not fit."""
    open_to_try = {
        "a smaller train.micro_batch_size, which leaves the results alone": execution
        and execution.micro_batch_size > 1,
        "gradient checkpointing: --train.gradient_checkpointing=true": (
            execution and not execution.speedups.gradient_checkpointing
        ),
        "8-bit Adam: --optim.name=adamw_8bit": optim.name == "adamw",
        "sharding over several devices: --train.strategy=fsdp": not (execution and execution.strategy.shards_weights),
        "more devices, shorter blocks or a smaller model": True,
    }
    listed = enumerate(filter(open_to_try.get, open_to_try), 1)
    return "Try, in this order:" + "".join(f"\n  {number}. {remedy}" for number, remedy in listed)


@contextmanager
def explaining_memory(execution: Execution | None, optim: OptimConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemoryError) or not lacks_memory(error):
            raise
        raise OutOfMemoryError(f"The device ran out of memory. {remedies(execution, optim)}") from error
