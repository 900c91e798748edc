"""A run's phases: at which step each begins, and the batches across them. A run without `phases` has one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from data_prep.common.errors import UserError
from pipeline.batch import BatchSource, Rows
from pipeline.config import RunConfig
from pipeline.config.phases import phase_configs, phases_of
from pipeline.data.order import Stretch, continued
from pipeline.optim.schedule import absolute
from pipeline.training.task import Task


@dataclass(frozen=True)
class Phase:
    index: int
    steps: range
    """Those that this run takes in it, counted from 1. Empty if a branch begins after it."""
    config: RunConfig
    task: Task
    source: BatchSource


def run_phases(config: RunConfig, task: Task, history: list[Stretch], edges: list[int]) -> list[Phase]:
    """`history` and `edges` are as `lay_out` gives them."""
    phases = []
    for index, (settings, own) in enumerate(zip(phase_configs(config), task.phases, strict=True)):
        steps = range(edges[index] + 1, edges[index + 1] + 1)
        reading = begun_before(history, steps.start)[-1] if steps else Stretch(settings.train.batch_size, own.weights)
        phases.append(Phase(index, steps, settings, own, own.source(reading)))
    return phases


def begun_before(history: list[Stretch], step: int) -> list[Stretch]:
    return [stretch for stretch in history if stretch.start_step < step]


def lay_out(config: RunConfig, task: Task, history: list[Stretch], step: int) -> tuple[list[Stretch], list[int]]:
    """Plan a run that goes on from `step`, up to which the data was read as in `history`.

    Returns how the data is read from step 0 to the end, and the edges: the step after which each phase begins, then
    the last step. A share in `at` is of the steps if the length is in steps, and else of the tokens.
    """
    train = config.train
    entries = phases_of(config)
    tokens = train.tokens
    if entries and not tokens:  # an epoch is one of the first phase's data
        first: Any = task.source(Stretch(1, task.weights))
        tokens = (train.epochs or 1) * first.epoch_tokens
    edges = [step]
    for settings, own, following in zip_longest(phase_configs(config), task.phases, entries):
        longer = continued(history, edges[-1], settings.train.batch_size, own.weights, own.block_size)
        source = own.source(longer[-1])
        end = train.steps or source.steps_for(tokens=tokens, epochs=train.epochs)
        if following and (following["at"] >= 1 or train.steps):
            end = min(end, absolute(following["at"], end))
        elif following:
            end = source.steps_for(tokens=following["at"] * tokens, epochs=None)
        if end > edges[-1]:
            history = longer
        edges.append(max(end, edges[-1]) if entries else end)
    _check_each_has_steps([entry["at"] for entry in entries], edges)
    return history, edges


def _check_each_has_steps(ats: list[float], edges: list[int]) -> None:
    """Shares that fall on one step of a short trial are only warned of, at the start."""
    for index, at in enumerate(ats, 1):
        is_past = edges[0] > 0 and edges[index + 1] == edges[0]  # the parent of a branch has been through it
        if edges[index] == edges[index + 1] and not is_past and max(ats[index - 1 : index + 1]) >= 1:
            raise UserError(
                f"phases: phase {index + 1}, at {at:g}, would have no step, since it begins after step "
                f"{edges[index]:,}, and so does {'the next' if edges[index] < edges[-1] else 'the end of the run'}. "
                "Move or remove it, or make the run longer."
            )


def phase_at(phases: Sequence[Phase], step: int) -> Phase:
    """Before the run's first step, it is the phase of that step."""
    taken = [phase for phase in phases if phase.steps] or phases
    return next((phase for phase in taken if step < phase.steps.stop), taken[-1])


def source_of(phases: list[Phase]) -> BatchSource:
    return phases[0].source if len(phases) == 1 else PhasedSource(phases)


@dataclass(frozen=True)
class PhasedSource:
    """The blocks of a whole run. An epoch is as many tokens as the first phase's data has."""

    phases: list[Phase]

    def rows(self, step: int) -> Rows:
        return self._at(step).rows(step)

    def epochs_by(self, step: int) -> float:
        first: Any = self.phases[0].source
        return self._at(step).tokens_by(step) / first.epoch_tokens

    def steps_for(self, *, tokens: float | None, epochs: float | None) -> int:
        """At the first phase's pace."""
        return self.phases[0].source.steps_for(tokens=tokens, epochs=epochs)

    def passes_by(self, step: int) -> dict[str, float]:
        return self._at(step).passes_by(step)

    def describe(self, step: int) -> str:
        return self._at(step).describe(step)

    def _at(self, step: int) -> Any:
        return phase_at(self.phases, step).source
