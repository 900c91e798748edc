"""Settle each `auto` of the train and eval sections. What the user asked for by name is done or refused."""

from dataclasses import replace

from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from pipeline.config import BEST_MODES, EvalConfig, RunConfig, TrainConfig
from pipeline.config.settled import Execution, Goal, Precision, Strategy
from pipeline.data.batches import evened
from pipeline.engines.deepspeed_settings import check_own_settings, settle_zero
from pipeline.launch.processes import Processes
from pipeline.model.architecture import layer_configs
from pipeline.model.fast.kernels import choose_kernels
from pipeline.runs.saved_run import Choices, Json
from pipeline.system.hardware import (
    choose_attention_kernel,
    choose_precision,
    device_name,
    has_native_bf16,
    missing_compiler,
    reset_peak_memory,
    total_memory,
)
from pipeline.training.settling.memory import Machine, Memory
from pipeline.training.settling.speedups import checked_conditions, first_reason, settle_flex, settle_speedups
from pipeline.training.task import Phase, Task


def settle_strategy(asked: TrainConfig) -> Strategy:
    if asked.strategy == "deepspeed":
        return Strategy("deepspeed", zero=settle_zero(asked.deepspeed))
    if asked.strategy == "fsdp":
        return Strategy("fsdp", is_hybrid=asked.fsdp.sharding == "hybrid")
    return Strategy("ddp")


def settle_goal(asked: EvalConfig) -> Goal:
    usual = BEST_MODES.get(asked.best_metric.rpartition("/")[2], "min")
    return Goal(asked.best_metric, usual if asked.best_mode == "auto" else asked.best_mode)


def settle_precision(task: Task, saved: Choices, processes: Processes) -> Precision:
    """Choose the number type, for the run's processes or for a described machine."""
    config = task.config
    device = processes.device
    asked = saved.precision if config.train.precision == "auto" else config.train.precision
    has_bf16 = processes.has_bf16 if isinstance(processes, Machine) else has_native_bf16(device)
    is_mixed = len(set(processes.gather(has_bf16))) > 1
    if is_mixed and (asked is None or config.optim.name == "muon"):  # each process would choose its own number type
        raise UserError("Only some of these devices have bf16. Set train.precision=fp16 or fp32, and do not use Muon.")
    name = processes.name if isinstance(processes, Machine) else device_name(device)
    return choose_precision(asked, device, task.model.family.overflows_fp16, (name, has_bf16))


def settle_micro_batch(memory: Memory, saved: Choices) -> int:
    """Size a phase's micro-batch: as asked, as an earlier start chose if that still fits, or as large as fits."""
    phase = memory.phase
    execution = memory.execution
    processes = memory.processes
    choose_attention_kernel(processes.device, execution.precision, phase.shape.longest, phase.shape.varies)
    size = phase.config.train.micro_batch_size
    if size == "auto":
        earlier = dict(enumerate([saved.micro_batch_size, *saved.later_micro_batch_sizes])).get(phase.index)
        if not earlier or saved.layout != _layout(memory.task.config.train, execution, processes):
            size = memory.rows_that_fit()
        elif _may_have_less_room(saved.fitted, _fitted(execution, processes)):
            size = min(earlier, memory.rows_that_fit())
        else:
            size = earlier
    return evened(size, phase.batch_size, processes.count)


def settle_execution(
    task: Task,
    phases: list[Phase],
    strategy: Strategy,
    saved: Choices,
    model: PreTrainedModel,
    steps: int,
    processes: Processes,
) -> tuple[Execution, list[Phase]]:
    """Decide how the first phase's steps are computed, and each phase's micro-batch size.

    `saved` is what an earlier start of this run chose, and `steps` how many are left. With none, it only evaluates.
    """
    config = task.config
    asked = config.train
    if asked.compile == "cuda_graphs" and (processes.device.type, strategy.name) != ("cuda", "ddp"):
        raise UserError("train.compile=cuda_graphs needs a CUDA device and train.strategy=ddp. Set train.compile=true.")
    precision = settle_precision(task, saved, processes)
    if precision == "fp32" and "flash" in str(model.config._attn_implementation):
        raise UserError("Flash attention cannot run in fp32. Set model.attention=auto, or train.precision=bf16.")
    if not steps:
        phases = phases[:1]
    widest = max(phases, key=lambda phase: phase.shape.longest)
    choose_attention_kernel(processes.device, precision, widest.shape.longest, widest.shape.varies)
    choose_kernels(layer_configs(model.config), processes.device, precision)

    # By the first process alone, since the others' weights may have only shapes.
    no_compiler = first_reason(processes, missing_compiler(processes.device))
    speedups = processes.on_main(
        lambda: settle_speedups(task, widest, saved, model, steps, processes, precision, no_compiler)
    )
    groups = tuple(phase.config.optim.groups for phase in phases)
    first = Execution(asked.batch_size, 1, precision, speedups, strategy, groups)
    if config.model.attention == "auto" and steps > 0:
        settle_flex(model, task, widest, first, processes)

    executions = []
    for phase in phases:
        execution = replace(first, batch_size=phase.batch_size, phase=phase.index)
        memory = Memory(model, task, execution, config.optim, processes, trains=steps > 0)
        executions.append(replace(execution, micro_batch_size=settle_micro_batch(memory, saved)))
    for later in executions[1:]:  # DeepSpeed itself sees only the first phase
        check_own_settings(strategy.zero, config.optim, later, processes.count)
    choose_attention_kernel(processes.device, precision, phases[0].shape.longest, phases[0].shape.varies)
    reset_peak_memory(processes.device)  # the search's peak is not the run's
    memory.warn_if_crowded()
    phases = [replace(phase, micro_batch_size=executions[phase.index].micro_batch_size) for phase in phases]
    return executions[0], phases


def choices_to_save(config: RunConfig, execution: Execution, phases: list[Phase], processes: Processes) -> Choices:
    speedups = execution.speedups
    return Choices(
        precision=execution.precision,
        compile=speedups.compile,
        fast_head=speedups.fast_head,
        micro_batch_size=phases[0].micro_batch_size,
        later_micro_batch_sizes=[phase.micro_batch_size for phase in phases[1:]],
        layout=_layout(config.train, execution, processes),
        fitted=_fitted(execution, processes),
        checked=processes.on_main(lambda: checked_conditions(config, speedups, execution.precision, processes)),
    )


def _fitted(execution: Execution, processes: Processes) -> Json | None:
    """Return the memory of the smallest GPU, and the further settings that decide what fits in it."""
    if processes.device.type == "cpu":
        return None
    zero = execution.strategy.zero
    sharing = [execution.strategy.is_hybrid, zero.stage, zero.offloads_optimizer, zero.offloads_parameters]
    return {
        "memory": min(processes.gather(total_memory(processes.device))),
        "settings": [execution.precision, execution.speedups.fast_head, *sharing],
    }


def _may_have_less_room(then: Json | None, now: Json | None) -> bool:
    if then and now:
        return now["memory"] < then["memory"] or now["settings"] != then["settings"]
    return then != now  # between a CPU and a GPU


def _layout(asked: TrainConfig, execution: Execution, processes: Processes) -> list[int | str]:
    """List what a chosen micro-batch size was right for."""
    return [asked.batch_size, processes.count, asked.strategy, execution.speedups.gradient_checkpointing]
