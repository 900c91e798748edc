"""DeepSpeed's JSON, from our config and the user's own file. What the two disagree on is refused by name."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError
from pipeline.config import DeepSpeedConfig, OptimConfig
from pipeline.config.loader import dotted
from pipeline.config.settled import Execution, Zero

PASSED_ON = {
    *("communication_data_type", "prescale_gradients", "gradient_predivide_factor", "comms_logger", "flops_profiler"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
}
ALWAYS_OURS = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
PASSED_ON_TO_ZERO = {
    *("stage", "contiguous_gradients", "overlap_comm", "reduce_scatter", "reduce_bucket_size", "sub_group_size"),
    *("allgather_partitions", "allgather_bucket_size", "round_robin_gradients", "zero_hpz_partition_size"),
    *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_gather_16bit_weights_on_model_save"),
    *("offload_optimizer.device", "offload_optimizer.pin_memory", "offload_param.device", "offload_param.pin_memory"),
}
# DeepSpeed's own defaults take a 2 GB bucket, and keep up to a billion parameters gathered through a step.
ZERO_DEFAULTS = {
    "reduce_bucket_size": 5 * 10**7,
    "stage3_param_persistence_threshold": 10**4,
    "stage3_max_reuse_distance": 0,
}
ZERO = "zero_optimization."
INSTEAD = {
    "scheduler": "optim.schedule and optim.warmup set the rate",
    "fp16": "blocktrain finds the loss scale itself",
    "activation_checkpointing": "set train.gradient_checkpointing",
    "compile": "set train.compile",
    "wandb": "set log.trackers",
    "tensorboard": "set log.trackers",
}


def settle_zero(config: DeepSpeedConfig) -> Zero:
    """Read the user's file, if there is one, and let each `auto` follow it."""
    tree = {}
    if config.config:
        try:
            tree = json.loads(Path(config.config).read_bytes())
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot read train.deepspeed.config, {config.config}, as JSON: {reason}.") from error
    if not isinstance(tree, dict):
        raise UserError(f"train.deepspeed.config, {config.config}, must hold a JSON object.")
    zero = Zero(file=config.config, entries={key: value for key, value in dotted(tree) if value not in ("auto", None)})
    own = {key.removeprefix(ZERO): value for key, value in zero.entries.items() if key.startswith(ZERO)}
    for key, value in own.items():
        if key not in PASSED_ON_TO_ZERO:
            raise _refusal(zero, ZERO + key, "is not supported. Remove it")
        if key.endswith(".device") and value not in ("cpu", "none"):
            raise _refusal(zero, ZERO + key, 'must be "cpu" or "none"')
    stage = own.get("stage", zero.stage if config.stage == "auto" else config.stage)
    if stage not in (1, 2, 3):
        raise _refusal(zero, ZERO + "stage", "must be 1, 2 or 3. For no sharding, use train.strategy=ddp")
    if config.stage not in ("auto", stage):
        raise _conflict(zero, ZERO + "stage", stage, "train.deepspeed.stage", config.stage)

    def offloads(key: str, setting: str) -> bool:
        asked = getattr(config, setting) is True
        if asked and own.get(key) == "none":
            raise _conflict(zero, ZERO + key, "none", f"train.deepspeed.{setting}", True)
        return asked or own.get(key) == "cpu"

    parameters = offloads("offload_param.device", "offload_parameters")
    if parameters and stage != 3:
        raise UserError("train.deepspeed.offload_parameters, or DeepSpeed's offload_param needs stage 3.")
    optimizer = offloads("offload_optimizer.device", "offload")
    return replace(zero, stage=stage, offloads_optimizer=optimizer, offloads_parameters=parameters)


def check_own_settings(zero: Zero, optim: OptimConfig, execution: Execution | None = None, count: int = 1) -> None:
    """Refuse what the user's file says against a run in `count` processes."""
    ours: dict[str, tuple[str, Any]] = {
        "train_batch_size": ("train.batch_size", execution and execution.batch_size),
        "train_micro_batch_size_per_gpu": ("train.micro_batch_size", execution and execution.micro_batch_size),
        "gradient_accumulation_steps": ("what follows from train.batch_size", execution and execution.passes(count)),
        "gradient_clipping": ("optim.clip", optim.clip),
        "optimizer.params.lr": ("optim.lr", optim.lr),
        "optimizer.params.betas": ("optim.betas", list(optim.betas)),
        "optimizer.params.eps": ("optim.eps", optim.eps),
        "optimizer.params.weight_decay": ("optim.weight_decay", optim.weight_decay),
    }
    precision = execution and execution.precision
    for key, value in zero.entries.items():
        section = key.split(".")[0]
        if key in ours:
            if ours[key][1] not in (None, value):
                raise _conflict(zero, key, value, *ours[key])
        elif key == "optimizer.type":
            if str(value).lower() != optim.name:
                raise _conflict(zero, key, value, "optim.name", optim.name)
        elif key in ("bf16.enabled", "fp16.enabled"):
            if precision and value != (precision == section):
                raise _conflict(zero, key, value, "train.precision", precision)
        elif section == "fp16" and precision != "fp16":
            continue  # as in DeepSpeed, it says nothing unless fp16 is on
        elif section not in {*PASSED_ON, *ALWAYS_OURS} and not key.startswith(ZERO):
            why = f"cannot be followed: {INSTEAD[section]}" if section in INSTEAD else "is not supported"
            raise _refusal(zero, key, f"{why}. Remove it")


def engine_settings(execution: Execution, optim: OptimConfig, count: int) -> dict[str, Any]:
    zero = execution.strategy.zero
    precision = execution.precision
    check_own_settings(zero, optim, execution, count)
    section = {key.removeprefix(ZERO): value for key, value in zero.entries.items() if key.startswith(ZERO)}
    section["stage"] = zero.stage
    section["offload_optimizer.device"] = "cpu" if zero.offloads_optimizer else "none"
    if zero.offloads_parameters:
        section["offload_param.device"] = "cpu"
    settings: dict[str, Any] = ALWAYS_OURS | {
        "zero_optimization": ZERO_DEFAULTS | _nested(section),
        "train_micro_batch_size_per_gpu": execution.micro_batch_size,
        "gradient_accumulation_steps": execution.passes(count),  # a phase may have more: the loop says which is last
        "gradient_clipping": 0.0,  # the loop clips, and scales fp16's loss
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "timers": {"throughput": {"enabled": False}},  # it waits for the device
    }
    if zero.offloads_optimizer:  # else such weights, a router's say, would have a copy that a resume leaves rounded
        settings["data_types"]["keep_in_fp32_modules"] = []
    if precision != "fp32" and zero.stage > 1:  # stage 1 accumulates in the weights' own precision
        settings[precision] = {"enabled": True} | ({"loss_scale": 1} if precision == "fp16" else {})
    return settings | _nested({k: v for k, v in zero.entries.items() if k.split(".")[0] in PASSED_ON})


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, inner = key.partition(".")
        tree[section] = tree.get(section, {}) | {inner: value} if inner else value
    return tree


def _refusal(zero: Zero, key: str, problem: str) -> UserError:
    return UserError(f"{zero.file}: {key} {problem}.")


def _conflict(zero: Zero, key: str, value: Any, setting: str, ours: Any) -> UserError:
    problem = f'is {json.dumps(value)}, but {setting} is {json.dumps(ours)}. Make them agree, or write "auto" there'
    return _refusal(zero, key, problem)
