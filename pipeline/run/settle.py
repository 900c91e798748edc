"""Settle each `auto` of the train and eval sections. What the user asked for by name is done or refused."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from data_prep.errors import UserError
from pipeline.config import BEST_MODES, EvalConfig, PretrainConfig, RunConfig, TrainConfig
from pipeline.config.phases import phase_configs
from pipeline.config.settled import Execution, Goal, Precision, Speedups, Strategy
from pipeline.data.batches import evened
from pipeline.engines.deepspeed_settings import settle_zero
from pipeline.launch.processes import Processes
from pipeline.model.architecture import layer_configs
from pipeline.model.attention import BLOCK, needs_mask, use_flex
from pipeline.model.flex_check import flex_obstacle
from pipeline.model.kernels import choose_kernels
from pipeline.model.self_check import DIFFERS, SelfCheck, head_obstacle
from pipeline.run.memory import Memory
from pipeline.system.hardware import (
    choose_attention_kernel,
    choose_precision,
    device_name,
    has_native_bf16,
    missing_compiler,
    release_memory,
    reset_peak_memory,
    total_memory,
    versions,
)
from pipeline.system.notices import notify
from pipeline.system.parameters import parameter_count
from pipeline.tasks import Task

COMPILE_REPAYS_AFTER_S = 300
NO_FLEX_BACKWARD = {"cpu", "mps"}
ROUGH_FLOPS = {"cuda": 5e13, "cpu": 1e11}


def settle_strategy(asked: TrainConfig) -> Strategy:
    if asked.strategy == "deepspeed":
        return Strategy("deepspeed", zero=settle_zero(asked.deepspeed))
    if asked.strategy == "fsdp":
        return Strategy("fsdp", is_hybrid=asked.fsdp.sharding == "hybrid")
    return Strategy("ddp")


def settle_goal(asked: EvalConfig) -> Goal:
    usual = BEST_MODES.get(asked.best_metric.rpartition("/")[2], "min")
    return Goal(asked.best_metric, usual if asked.best_mode == "auto" else asked.best_mode)


def settle_execution(
    config: RunConfig,
    strategy: Strategy,
    saved: dict[str, Any],
    model: PreTrainedModel,
    task: Task,
    steps: int,
    processes: Processes,
) -> Execution:
    """`saved` is what an earlier start of this run chose, and `steps` how many are left."""
    asked = config.train
    if asked.compile == "cuda_graphs" and (processes.device.type, strategy.name) != ("cuda", "ddp"):
        raise UserError("train.compile=cuda_graphs needs a CUDA device and train.strategy=ddp. Set train.compile=true.")
    wish = saved.get("precision") if asked.precision == "auto" else asked.precision
    is_mixed = len(set(processes.gather(has_native_bf16(processes.device)))) > 1
    if is_mixed and (wish is None or config.optim.name == "muon"):  # each process would choose its own number type
        raise UserError("Only some of these devices have bf16. Set train.precision=fp16 or fp32, and do not use Muon.")
    precision = choose_precision(wish, processes.device, task.scoring.family.overflows_fp16)
    if precision == "fp32" and "flash" in str(model.config._attn_implementation):
        raise UserError("Flash attention cannot run in fp32. Set model.attention=auto, or train.precision=bf16.")
    widest = task.widest if steps > 0 else task
    choose_attention_kernel(processes.device, precision, widest.shape.longest)
    choose_kernels(layer_configs(model.config), processes.device, precision)

    # By the first process alone, since the others' weights may be hollow.
    no_compiler = _first_reason(processes, missing_compiler(processes.device))
    speedups = processes.on_main(
        lambda: _speedups(config, saved, model, widest, steps, processes, precision, no_compiler)
    )
    configs = phase_configs(config) if steps > 0 else [config]
    first = Execution(asked.batch_size, 1, precision, speedups, strategy, tuple(each.optim.groups for each in configs))
    if config.model.attention == "auto" and steps > 0:
        _settle_flex(model, widest, first, processes)

    has_metrics = bool(config.eval.metrics or config.log.metrics)
    is_same_layout = saved.get("layout") == _layout(asked, first, processes)
    may_have_less_room = _may_have_less_room(saved.get("fitted"), _fitted(first, processes))
    saved_sizes: list[int] = [saved.get("micro_batch_size", 1), *saved.get("later_micro_batch_sizes", [])]
    executions = []
    for phase, (settings, own) in enumerate(zip(configs, task.phases, strict=False)):
        execution = replace(first, batch_size=settings.train.batch_size, phase=phase)
        choose_attention_kernel(processes.device, precision, own.shape.longest)
        memory = Memory(model, own, execution, config.optim, processes, trains=steps > 0, has_metrics=has_metrics)
        if settings.train.micro_batch_size != "auto":
            size = settings.train.micro_batch_size
        elif not is_same_layout or phase >= len(saved_sizes):
            size = memory.rows_that_fit()
        else:
            size = min(saved_sizes[phase], memory.rows_that_fit()) if may_have_less_room else saved_sizes[phase]
        executions.append(replace(execution, micro_batch_size=evened(size, execution.batch_size, processes.count)))
    choose_attention_kernel(processes.device, precision, task.shape.longest)
    reset_peak_memory(processes.device)  # the search's peak is not the run's
    if warning := memory.crowding_warning():
        notify(warning)
    return replace(executions[0], later=tuple(executions[1:]))


def with_choices(config: RunConfig, execution: Execution) -> RunConfig:
    """The config with what `auto` chose."""
    config = replace(config, train=replace(config.train, **choices_of(execution)))
    if not isinstance(config, PretrainConfig) or not execution.later:
        return config
    sizes = [{"train.micro_batch_size": each.micro_batch_size} for each in execution.later]
    return replace(config, phases=[entry | size for entry, size in zip(config.phases, sizes, strict=True)])


def choices_of(execution: Execution) -> dict[str, Any]:
    """What `auto` may have chosen, by the names of the train section."""
    return {
        "precision": execution.precision,
        "compile": execution.speedups.compile,
        "fast_head": execution.speedups.fast_head,
        "micro_batch_size": execution.micro_batch_size,
    }


def choices_to_save(config: RunConfig, execution: Execution, processes: Processes) -> dict[str, Any]:
    conditions = {
        "layout": _layout(config.train, execution, processes),
        "fitted": _fitted(execution, processes),
        "checked": processes.on_main(lambda: _checked(config, execution.speedups, execution.precision, processes)),
    }
    later = {"later_micro_batch_sizes": [each.micro_batch_size for each in execution.later]} if execution.later else {}
    return choices_of(execution) | later | conditions


def _checked(config: RunConfig, speedups: Speedups, precision: Precision, processes: Processes) -> dict[str, Any]:
    """What the comparison of the fast paths with the stock model holds for."""
    machine = {"device": device_name(processes.device), "versions": versions()}
    return vars(speedups) | {"precision": precision, "attention": config.model.attention} | machine


def _fitted(execution: Execution, processes: Processes) -> dict[str, Any] | None:
    """The memory of the smallest GPU, and the further settings that decide what fits in it."""
    if processes.device.type == "cpu":
        return None
    zero = execution.strategy.zero
    sharing = [execution.strategy.is_hybrid, zero.stage, zero.offloads_optimizer, zero.offloads_parameters]
    return {
        "memory": min(processes.gather(total_memory(processes.device))),
        "settings": [execution.precision, execution.speedups.fast_head, *sharing],
    }


def _may_have_less_room(then: dict[str, Any] | None, now: dict[str, Any] | None) -> bool:
    if then and now:
        return now["memory"] < then["memory"] or now["settings"] != then["settings"]
    return then != now  # between a CPU and a GPU


def _layout(asked: TrainConfig, execution: Execution, processes: Processes) -> list[Any]:
    """What a chosen micro-batch size was right for."""
    return [execution.batch_size, processes.count, asked.strategy, execution.speedups.gradient_checkpointing]


def _first_reason(processes: Processes, own: str | None) -> str | None:
    """What one process cannot do, none does."""
    return next(filter(None, processes.gather(own)), None)


def _settle_flex(model: PreTrainedModel, task: Task, execution: Execution, processes: Processes) -> None:
    """Flex attention in place of a dense mask."""
    device = processes.device
    length = task.shape.longest
    has_blocks_to_skip = length > BLOCK and needs_mask(model.config, task.scoring.isolate_documents, length)
    if device.type in NO_FLEX_BACKWARD or not has_blocks_to_skip or task.shape.varies or task.scoring.own_loss:
        return
    # The check's small model knows nothing of what the user's code has done.
    reason = missing_compiler(device) if task.model.is_stock else "your own code builds or changes the model"
    reason = reason or flex_obstacle(model, task.scoring, execution.speedups, execution.precision, device, length)
    release_memory()  # or the micro-batch would be sized without what the check has used
    if reason := _first_reason(processes, reason):
        notify(f"Attention has a dense mask, since flex attention is off: {reason}.")
    else:
        use_flex(model)


def _check_model(check: SelfCheck, trains: bool, is_conclusive: bool) -> None:
    """Refuse a model that cannot take a step, or that would learn nothing from it."""
    kind = check.original.config.model_type
    scoring = check.scoring
    failures = {}
    if trains and scoring.family.is_language_model and not scoring.own_loss:
        failures[f"takes a step of the {scoring.family.name} objective"] = check.training()
    if scoring.family.shifts_labels:
        if (reason := check.look_ahead()) == DIFFERS:
            raise UserError(f"This {kind} model sees the tokens that it is to predict. Use a decoder.")
        failures["cannot see the tokens that it is to predict"] = reason
    for claim, reason in failures.items():
        message = f"It is not shown that this {kind} model {claim}: {reason}."
        if reason and is_conclusive:
            raise UserError(f"{message} Check model.config, or choose another model.")
        if reason:
            notify(f"Warning: {message}")


def _speedups(
    config: RunConfig,
    saved: dict[str, Any],
    model: PreTrainedModel,
    task: Task,
    steps: int,
    processes: Processes,
    precision: Precision,
    no_compiler: str | None,
) -> Speedups:
    asked = config.train
    scoring = task.scoring
    check = SelfCheck(model, scoring, task.shape.longest)
    # On the host, a failure proves nothing if the kernels need the GPU or the user's objective gives further inputs.
    has_own_objective = task.identity.get("objective.name", scoring.family.name) != scoring.family.name
    _check_model(check, trains=steps > 0, is_conclusive=processes.device.type == "cpu" and not has_own_objective)
    if scoring.isolate_documents and (reason := check.isolation()):
        raise UserError(f"data.isolate_documents cannot be used with {model.config.model_type}: {reason}. Turn it off.")

    def decide(key: str, is_worthwhile: bool, obstacle: Callable[[], str | None]) -> bool:
        wish = getattr(asked, key)
        if not (saved.get(key, is_worthwhile) if wish == "auto" else wish):
            return False
        reason = obstacle()
        if reason and wish != "auto":
            raise UserError(f"train.{key} cannot be used with this model here: {reason}. Set train.{key}=false.")
        if reason:
            notify(f"train.{key} is off: {reason}.")
        return not reason

    def differs(speedups: Speedups) -> str | None:
        # The run has passed this check, and a resume should not wait for its model to be compiled again.
        if speedups.compile and saved.get("checked") == _checked(config, speedups, precision, processes):
            return None
        return check.speedups(speedups, processes.device, precision)

    has_head = scoring.own_loss is None and model.get_output_embeddings() is not None

    def fast_head_obstacle() -> str | None:
        if not has_head:
            return "the loss is not a language model's cross-entropy"
        # The shrunken copy knows nothing of what the user's code has done to the model.
        reason = None if task.model.is_stock else head_obstacle(model, scoring.family)
        return reason or differs(Speedups(fast_head=True))

    fast_head = decide("fast_head", has_head, fast_head_obstacle)
    checkpointing = decide("gradient_checkpointing", False, lambda: differs(Speedups(fast_head, True)))
    compiled = Speedups(fast_head, checkpointing, True if asked.compile == "auto" else asked.compile)

    flops = 6 * parameter_count(model) * task.shape.usual * asked.batch_size * steps / processes.count
    is_long = flops / ROUGH_FLOPS["cpu" if processes.device.type == "cpu" else "cuda"] > COMPILE_REPAYS_AFTER_S
    routes_tokens = hasattr(model.config, "num_experts_per_tok")  # its shapes change with the data
    is_worthwhile = is_long and not routes_tokens
    compiles = decide("compile", is_worthwhile, lambda: no_compiler or differs(compiled))
    return compiled if compiles else replace(compiled, compile=False)
