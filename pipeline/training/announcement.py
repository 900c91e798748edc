"""What a run says before its first step. None of it needs the model, so `plan` and `submit` say it too."""

from typing import Any

from data_prep.common.notices import log
from pipeline.config import BEST_MODES
from pipeline.config.loader import as_tree
from pipeline.config.phases import phases_of
from pipeline.monitor.diagnosis import repetition
from pipeline.optim.schedule import STABLE_THEN_DECAYING
from pipeline.runs.saved_run import Json, SavedRun
from pipeline.training.phases import schedule_phases, source_of
from pipeline.training.settling.settle import settle_goal
from pipeline.training.task import Phase, Task

FEW_STEPS = 10
FEW_PRETRAINING_STEPS = 100
MUCH_PASSED_OVER = 0.05  # of a corpus


def announce(task: Task, phases: list[Phase], run: SavedRun) -> None:
    """Tell the run's length, phases and data, and warn of settings that do not mean what they seem to."""
    if len(phases) == 1:
        log.info(f"{run.steps:,} steps of {_batches(phases[0])}; warm-up {run.warmup:,} steps")
    else:
        log.info(f"{run.steps:,} steps in {len(phases)} phases; warm-up {run.warmup:,} steps")
    for each in phase_summaries(phases):
        log.info("phase {number}, steps {first_step:,} to {last_step:,}: {summary}".format(**each))
    for phase in phases:
        if not phase.steps and phase.steps.start > phases[0].steps.start:
            log.warning(f"the run is so short that phase {phase.index + 1} has no step.")
    _tell_of_unseen_text(phases)
    _check_schedule(phases[0], run)
    task.announce(source_of(phases), run.steps)


def forecast(task: Task, run: SavedRun) -> None:
    """Announce a run that is not started here, with the diagnosis that would follow its first step."""
    phases = schedule_phases(task, run)
    announce(task, phases, run)
    repeating = repetition(source_of(phases), run.steps, task.model.family)
    if repeating:
        log.warning(repeating)


def phase_summaries(phases: list[Phase]) -> list[Json]:
    """Describe the phases for `plan`, `status` and the report. A run with only one has no such list."""
    return [
        {"number": each.index + 1, "first_step": each.steps[0], "last_step": each.steps[-1], "summary": _summary(each)}
        for each in phases
        if each.steps and len(phases) > 1
    ]


def _batches(phase: Phase) -> str:
    length = f"up to {phase.shape.longest}" if phase.shape.varies else phase.shape.longest
    size = phase.micro_batch_size or phase.config.train.micro_batch_size
    split = "" if size == "auto" else f", in micro-batches of {size}"
    return f"{phase.batch_size} x {length} tokens{split}"


def _summary(phase: Phase) -> str:
    """Describe its batches and sources, and whichever other settings change during the run."""
    source: Any = phase.source
    shares = [f"{source.names[key]} {weight:.0%}" for key, weight in phase.weights.items() if weight]
    parts = [_batches(phase), ", ".join(shares)]
    keys = [key.split(".")[:2] for entry in phases_of(phase.config) for key in entry]
    for section, name in dict.fromkeys((key[0], key[1]) for key in keys if key[0] in ("objective", "optim")):
        parts.append(f"{section}.{name} {as_tree(getattr(getattr(phase.config, section), name))}")
    return "; ".join(parts)


def _tell_of_unseen_text(phases: list[Phase]) -> None:
    """Say where a source runs out of unseen blocks of a new size, although its pass had text left."""
    said = set()
    for phase in (each for each in phases if each.steps and each.block_size):
        source: Any = phase.source
        consumed = source.segment.consumed_by(phase.steps[-1])
        for key, order in source.orders.items():
            runs_out = consumed[key] - order.first_position > order.unseen
            if runs_out and order.passed_over > MUCH_PASSED_OVER and (key, order.first_position) not in said:
                said.add((key, order.first_position))
                log.info(
                    f"{source.names[key]} has {order.unseen:,} unseen blocks of {source.block_size} tokens, and then "
                    f"begins a new pass: {order.passed_over:.0%} of it is unseen but lies in shorter stretches."
                )


def _check_schedule(first: Phase, run: SavedRun) -> None:
    config = first.config
    optim = config.optim
    if run.warmup >= run.steps:
        log.warning("the run ends before its warm-up does, so the rate never reaches optim.lr. Lower optim.warmup.")
    for key in ("warmup", "decay") if optim.schedule in STABLE_THEN_DECAYING else ("warmup",):
        if getattr(optim, key) == 1 and run.steps > 1:
            log.warning(
                f"optim.{key}=1 means one step, not the whole run: only a value under 1 is a share. "
                f"For the whole run, set optim.{key}={run.steps}."
            )
    goal = settle_goal(config.eval)
    usual = BEST_MODES.get(goal.metric.rpartition("/")[2], goal.mode)
    if usual != goal.mode:
        log.warning(f"with eval.best_mode={goal.mode}, the worst {goal.metric} counts as best. Set it to {usual}.")
    if run.steps >= (FEW_PRETRAINING_STEPS if first.block_size else FEW_STEPS):
        return
    if config.train.steps:
        log.info("This run is too short to learn much: good for a trial, not for a model.")
    else:
        length = "train.tokens" if config.train.tokens else "train.epochs"
        log.warning(f"so few steps will teach the model little. Lower train.batch_size, or raise {length}.")
