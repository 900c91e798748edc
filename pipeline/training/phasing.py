"""Put an engine into each phase of its run, and try the later ones at the start."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice

import torch

from data_prep.common.errors import OutOfMemoryError
from pipeline.batch import MicroBatch
from pipeline.config import OptimConfig
from pipeline.data.batches import Layout
from pipeline.data.hashing import mix
from pipeline.engines import Engine
from pipeline.system.hardware import choose_attention_kernel
from pipeline.training.memory import explaining_memory
from pipeline.training.phases import Phase, phase_at


class Phasing:
    def __init__(self, phases: list[Phase], engine: Engine, seed: int) -> None:
        """The engine is in the first phase."""
        self.phases = phases
        self.engine = engine
        self.seed = seed
        self.executions = [engine.execution, *engine.execution.later]
        self.layouts = [replace(layout_of(engine), micro_batch_size=each.micro_batch_size) for each in self.executions]

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """They do not depend on the phase that the engine is in, so they can be made ahead, across a boundary."""
        phase = phase_at(self.phases, step)
        return self.layouts[phase.index].micro_batches(phase.source.rows(step), mix(self.seed, step))

    def enter(self, phase: Phase) -> None:
        engine = self.engine
        if phase.index != engine.execution.phase:
            engine.execution = self.executions[phase.index]
            engine.scorer.scoring = phase.task.scoring
            choose_attention_kernel(engine.device, engine.execution.precision, phase.task.shape.longest)

    @contextmanager
    def visiting(self, phase: Phase) -> Iterator[None]:
        present = self.phases[self.engine.execution.phase]
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(present)

    def rehearse_after(self, step: int, optim: OptimConfig) -> None:
        """Take the passes of each phase still to come, and drop their gradients.

        Call it after a real step, so that the optimizer's state is in memory too. A phase that does not fit or does
        not compile then fails now, under any engine, and not days later.
        """
        upcoming = [phase for phase in self.phases if phase.steps and phase.steps.start > step]
        if not upcoming:
            return
        stored = self.engine.model.state_dict().keys()
        buffers = [(buffer, buffer.clone()) for name, buffer in self.engine.model.named_buffers() if name in stored]
        for phase in upcoming:
            try:
                with self.visiting(phase), explaining_memory(self.executions[phase.index], optim):
                    self._take_passes(phase.steps.start)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"Phase {phase.index + 1} was tried ahead, and does not fit. {error}") from error
        for buffer, value in buffers:  # a forward pass may update them, as a batch norm's does
            buffer.copy_(value)

    def _take_passes(self, step: int) -> None:
        engine = self.engine
        engine.clear_gradients()
        batches = list(islice(self.micro_batches(step), 2))  # the second runs beside the first one's gradients
        with torch.random.fork_rng(devices=[]):
            for batch in batches:
                with nullcontext() if batch is batches[-1] else engine.no_sync(engine.module):
                    engine.backward(engine.module(**batch.to(engine.device)).loss_sum / max(1, batch.targets))
        engine.clear_gradients()


def layout_of(engine: Engine) -> Layout:
    processes = engine.processes
    shifts_labels = engine.scorer.scoring.family.shifts_labels
    pin_memory = processes.device.type == "cuda"
    return Layout(engine.execution.micro_batch_size, processes.rank, processes.count, shifts_labels, pin_memory)
