"""Settle each `auto` of the train section. What the user asked for by name is done or refused."""

from dataclasses import replace
from typing import Any

from data_prep.errors import UserError
from pipeline.config import RunConfig, TrainConfig
from pipeline.data.batches import evened
from pipeline.engines.processes import Processes
from pipeline.hardware import choose_attention_kernel, choose_precision
from pipeline.micro_batch import rows_that_fit
from pipeline.model.cost import parameter_count
from pipeline.model.proof import Proof
from pipeline.model.speedups import Speedups, missing_compiler
from pipeline.notices import notify
from pipeline.task import Task

COMPILE_REPAYS_AFTER_S = 300
ROUGH_FLOPS = {"cuda": 5e13, "cpu": 1e11}


def settle(
    config: RunConfig, saved: dict[str, Any], model: Any, task: Task, steps: int, processes: Processes
) -> TrainConfig:
    """`saved` is what an earlier start of this run chose."""
    asked, device, proof = config.train, processes.device, Proof(model, task.scoring)

    def decide(key: str, worthwhile: bool, obstacle: Any) -> bool:
        wish = getattr(asked, key)
        if not (saved.get(key, worthwhile) if wish == "auto" else wish):
            return False
        if (reason := obstacle()) and wish is True:
            raise UserError(f"train.{key} cannot be used with this model here: {reason}. Set train.{key}=false.")
        if reason:
            notify(f"train.{key} is off: {reason}.")
        return not reason

    if task.scoring.family == "causal" and proof.sees_ahead():
        raise UserError(f"This {model.config.model_type} model sees the tokens that it is to predict. Use a decoder.")
    if task.scoring.isolate_documents and (reason := proof.isolation()):
        raise UserError(f"data.isolate_documents cannot be used with {model.config.model_type}: {reason}. Turn it off.")
    has_head = task.scoring.own_loss is None and model.get_output_embeddings() is not None
    no_head = None if has_head else "the loss is not a language model's cross-entropy"
    fast_head = decide("fast_head", has_head, lambda: no_head or proof.speedups(Speedups(fast_head=True)))
    speedups = Speedups(fast_head, gradient_checkpointing=True)
    speedups = Speedups(fast_head, decide("gradient_checkpointing", False, lambda: proof.speedups(speedups)))

    flops = 6 * parameter_count(model) * (task.mean_length or task.length) * asked.batch_size * steps / processes.count
    is_long = flops / ROUGH_FLOPS[device.type] > COMPILE_REPAYS_AFTER_S
    routes_tokens = hasattr(model.config, "num_experts_per_tok")  # its shapes change with the data
    compiled = decide(
        "compile",
        is_long and not routes_tokens,
        lambda: missing_compiler(device) or proof.speedups(replace(speedups, compile=True)),
    )

    wish = saved.get("precision", "auto") if asked.precision == "auto" else asked.precision
    precision: Any = choose_precision(wish, device, overflows_fp16=task.scoring.family == "span")
    choose_attention_kernel(device, precision, task.length)
    train = replace(asked, precision=precision, compile=compiled, fast_head=fast_head)
    size = asked.micro_batch_size
    if size == "auto":
        size = saved.get("micro_batch_size", 0) if saved.get("layout") == _layout(train, processes) else 0
    size = size or rows_that_fit(model, task, train, config.optim, processes, trains=steps > 0)
    return replace(train, micro_batch_size=evened(size, asked.batch_size, processes.count))


def to_save(train: TrainConfig, processes: Processes) -> dict[str, Any]:
    chosen = {key: getattr(train, key) for key in ("precision", "compile", "fast_head", "micro_batch_size")}
    return chosen | {"layout": _layout(train, processes)}


def _layout(train: TrainConfig, processes: Processes) -> list[Any]:
    """What a chosen micro-batch size was right for."""
    return [train.batch_size, processes.count, train.strategy, train.gradient_checkpointing]
