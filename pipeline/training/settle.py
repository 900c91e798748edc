"""Settle each `auto` of the train and eval sections. What the user asked for by name is done or refused."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.config import BEST_MODES, EvalConfig, PretrainConfig, RunConfig, TrainConfig
from pipeline.config.phases import phase_configs
from pipeline.config.settled import Execution, Goal, Strategy
from pipeline.data.batches import evened
from pipeline.engines.deepspeed_settings import settle_zero
from pipeline.launch.processes import Processes
from pipeline.model.architecture import layer_configs
from pipeline.model.fast.kernels import choose_kernels
from pipeline.system.hardware import (
    choose_attention_kernel,
    choose_precision,
    has_native_bf16,
    missing_compiler,
    reset_peak_memory,
    total_memory,
)
from pipeline.training.memory import Memory
from pipeline.training.speedups import checked_conditions, first_reason, settle_flex, settle_speedups
from pipeline.training.task import Task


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
    no_compiler = first_reason(processes, missing_compiler(processes.device))
    speedups = processes.on_main(
        lambda: settle_speedups(config, saved, model, widest, steps, processes, precision, no_compiler)
    )
    configs = phase_configs(config) if steps > 0 else [config]
    first = Execution(asked.batch_size, 1, precision, speedups, strategy, tuple(each.optim.groups for each in configs))
    if config.model.attention == "auto" and steps > 0:
        settle_flex(model, widest, first, processes)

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
        log.info(warning)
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
        "checked": processes.on_main(
            lambda: checked_conditions(config, execution.speedups, execution.precision, processes)
        ),
    }
    later = {"later_micro_batch_sizes": [each.micro_batch_size for each in execution.later]} if execution.later else {}
    return choices_of(execution) | later | conditions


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
