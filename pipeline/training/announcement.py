"""What a run says before its first step. None of it needs the model, so `plan` and `submit` say it too."""

from collections.abc import Iterator
from typing import Any

from pipeline.config import BEST_MODES, RunConfig
from pipeline.config.loader import as_tree
from pipeline.config.phases import phases_of
from pipeline.monitor.diagnosis import repetition
from pipeline.optim.schedule import STABLE_THEN_DECAYING
from pipeline.training.phases import Phase, source_of
from pipeline.training.resuming import Record
from pipeline.training.settle import settle_goal
from pipeline.training.task import Task

FEW_STEPS = 10
FEW_PRETRAINING_STEPS = 100
MUCH_PASSED_OVER = 0.05  # of a corpus


def announcement(config: RunConfig, task: Task, record: Record) -> Iterator[str]:
    """Its length, phases and data, and the warnings about them."""
    phases = record.run_phases(config, task)
    if len(phases) == 1:
        yield f"{record.steps:,} steps of {_batches(phases[0])}; warm-up {record.warmup:,} steps"
    else:
        yield f"{record.steps:,} steps in {len(phases)} phases; warm-up {record.warmup:,} steps"
        for each in phase_summaries(phases):
            yield "phase {number}, steps {first_step:,} to {last_step:,}: {summary}".format(**each)
        yield from _phase_warnings(phases)
    yield from _unseen_text(phases)
    yield from _schedule_warnings(config, task, record)
    yield from task.describe_data(source_of(phases), record.steps)


def forecast(config: RunConfig, task: Task, record: Record) -> Iterator[str]:
    """For a run that is not started here: also the diagnosis that would follow its first step."""
    yield from announcement(config, task, record)
    source = source_of(record.run_phases(config, task))
    if repeating := repetition(source, record.steps, task.scoring.family):
        yield f"Warning: {repeating}"


def phase_summaries(phases: list[Phase]) -> list[dict[str, Any]]:
    """As JSON, for `plan`, `status` and the report. A run without `phases` has none."""
    return [
        {"number": each.index + 1, "first_step": each.steps[0], "last_step": each.steps[-1], "summary": _summary(each)}
        for each in phases
        if each.steps and len(phases) > 1
    ]


def _batches(phase: Phase) -> str:
    train = phase.config.train
    shape = phase.task.shape
    length = f"up to {shape.longest}" if shape.varies else shape.longest
    split = "" if train.micro_batch_size == "auto" else f", in micro-batches of {train.micro_batch_size}"
    return f"{train.batch_size} x {length} tokens{split}"


def _summary(phase: Phase) -> str:
    """Its batches and sources, and whichever other settings change during the run."""
    source: Any = phase.source
    shares = [f"{source.names[key]} {weight:.0%}" for key, weight in phase.task.weights.items() if weight]
    parts = [_batches(phase), ", ".join(shares)]
    keys = [key.split(".")[:2] for entry in phases_of(phase.config) for key in entry]
    for section, name in dict.fromkeys((key[0], key[1]) for key in keys if key[0] in ("objective", "optim")):
        parts.append(f"{section}.{name} {as_tree(getattr(getattr(phase.config, section), name))}")
    return "; ".join(parts)


def _phase_warnings(phases: list[Phase]) -> Iterator[str]:
    for phase in phases:
        if not phase.steps and phase.steps.start > phases[0].steps.start:
            yield f"Warning: the run is so short that phase {phase.index + 1} has no step."


def _unseen_text(phases: list[Phase]) -> Iterator[str]:
    """Where a source runs out of unseen blocks of a new size, although its pass had text left."""
    said = set()
    for phase in (each for each in phases if each.steps and each.task.block_size):
        source: Any = phase.source
        consumed = source.stretch.consumed_by(phase.steps[-1])
        for key, order in source.orders.items():
            runs_out = consumed[key] - order.first_position > order.unseen
            if runs_out and order.passed_over > MUCH_PASSED_OVER and (key, order.first_position) not in said:
                said.add((key, order.first_position))
                yield (
                    f"{source.names[key]} has {order.unseen:,} unseen blocks of {source.block_size} tokens, and then "
                    f"begins a new pass: {order.passed_over:.0%} of it is unseen but lies in shorter stretches."
                )


def _schedule_warnings(config: RunConfig, task: Task, record: Record) -> Iterator[str]:
    if record.warmup >= record.steps:
        yield "Warning: the run ends before its warm-up does, so the rate never reaches optim.lr. Lower optim.warmup."
    optim = config.optim
    for key in ("warmup", "decay") if optim.schedule in STABLE_THEN_DECAYING else ("warmup",):
        if getattr(optim, key) == 1 and record.steps > 1:
            yield (
                f"Warning: optim.{key}=1 means one step, not the whole run: only a value under 1 is a share. "
                f"For the whole run, set optim.{key}={record.steps}."
            )
    goal = settle_goal(config.eval)
    if (usual := BEST_MODES.get(goal.metric.rpartition("/")[2], goal.mode)) != goal.mode:
        yield f"Warning: with eval.best_mode={goal.mode}, the worst {goal.metric} counts as best. Set it to {usual}."
    if record.steps < (FEW_PRETRAINING_STEPS if task.block_size else FEW_STEPS):
        if config.train.steps:
            yield "This run is too short to learn much: good for a trial, not for a model."
        else:
            length = "train.tokens" if config.train.tokens else "train.epochs"
            yield f"Warning: so few steps will teach the model little. Lower train.batch_size, or raise {length}."
