"""The parts of a run put together, and all that happens between two steps of the loop.

Every process runs the same lines on the same summed numbers, and so takes the same decisions.
"""

import math
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from data_prep.common.durable import writing
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import load_user_code, name_of
from pipeline import loop
from pipeline.batch import MicroBatch
from pipeline.config import Interval
from pipeline.data.batches import prefetched
from pipeline.engines import Engine, engine_class
from pipeline.engines.base import PreparedOptimizer
from pipeline.interface import Step
from pipeline.model.scorer import Scorer
from pipeline.monitor.diagnosis import Diagnosis
from pipeline.monitor.evaluation import Best, Evaluator
from pipeline.monitor.hooks import Hooks, as_json_data
from pipeline.monitor.monitor import Monitor, Outcome
from pipeline.monitor.prompts import Prompts
from pipeline.optim.guard import DivergedError, Guard
from pipeline.optim.schedule import Schedule
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.export import exportable_model
from pipeline.runs.folder import RunFolder
from pipeline.runs.tensors import TensorReader
from pipeline.system.hardware import device_name, tune, unused_gpu_warning, versions
from pipeline.system.parameters import parameter_count, pickled_hollow
from pipeline.system.signals import Stop, signals_blocked
from pipeline.training.longer_branch import lengthen_as_asked
from pipeline.training.memory import explaining_memory
from pipeline.training.phases import Phase, phase_at, source_of
from pipeline.training.phasing import Phasing, layout_of
from pipeline.training.resuming import Record
from pipeline.training.saver import Carried, Saver
from pipeline.training.settle import choices_to_save, settle_execution, settle_goal, with_choices
from pipeline.training.startup import Startup


class Training:
    """A run that is ready for its next step. The loop sees it as an `interface.Run`. Making one writes nothing."""

    def __init__(
        self, startup: Startup, record: Record, folder: RunFolder, stop: Stop, checkpoint: Checkpoint | None = None
    ) -> None:
        """What `auto` chose is added to `record`."""
        config = startup.config
        task = startup.task
        self.task = task
        self.record = record
        self.signals = stop
        self.processes = startup.processes
        self.step = checkpoint.step if checkpoint else 0  # steps done
        self.finished = False

        engine, carried = build_engine(startup, checkpoint, record.choices, record.steps - self.step)
        choices = choices_to_save(config, engine.execution, self.processes)
        self._is_rehearsed = choices == record.choices and bool(checkpoint) and self.step > record.first_step
        record.choices = choices
        self.config = with_choices(config, engine.execution)
        self.accelerator = engine
        self.model: nn.Module = engine.module
        self.optimizer: Optimizer = PreparedOptimizer(engine)
        self.tokenizer = task.model.tokenizer
        self.out = folder.path
        self.state: dict[str, Any] = {}

        self.phases = record.run_phases(self.config, task)
        self.source = source_of(self.phases)
        self.phasing = Phasing(self.phases, engine, config.seed)
        self.layout = layout_of(engine)  # the first phase's, as is every evaluation
        self.schedule = Schedule(config.optim, record.steps, record.warmup)
        self.schedule.factor(record.steps)  # the user's own schedule fails now, not after the warm-up
        is_fp16 = engine.execution.precision == "fp16"
        self.guard = Guard(is_fp16, config.train.spike_factor, config.train.max_skipped, self.source.describe)
        self.evaluator = Evaluator(task.validation, config.eval.metrics, engine, self.layout)
        self.best = Best(settle_goal(config.eval), config.eval)
        with signals_blocked():  # the user's code may start programs
            self.hooks = Hooks(self.config, engine, self.tokenizer)
        baseline = task.facts.get("unigram_loss")
        diagnosis = Diagnosis(engine, self.source, self.schedule, task.shape, baseline, self.guard, self.way_back)
        self.monitor = Monitor(config.log, engine, self.layout, diagnosis, Prompts(config.eval.prompts, task.model))
        self.folder = folder
        self.saver = Saver(config.checkpoint, self.folder, engine, carried, self._state)
        self._steps = self._all_steps()
        self._outcome: Outcome | None = None
        self._upcoming: Callable[[], list[MicroBatch]] = list
        self._upcoming_counts: list[float] = []  # the next step's targets and tokens, over all processes
        self._votes: list[float] = []  # how many processes have each of the `_wishes`
        if checkpoint:
            self._restore(checkpoint)

    # What the loop calls.

    def steps(self) -> Iterator[Step]:
        return self._steps

    def accepts(self, loss: Tensor, norm: Tensor) -> bool:
        if self._outcome:
            raise UserError("The loop has called run.accepts twice in one step.")
        upcoming = self._upcoming()  # while the device is still busy
        measured = torch.cat([loss.detach().view(1), self.accelerator.hits, norm.view(1)])
        *own, gradient_norm = measured.tolist()  # the step's one wait for the device
        # The step's one sum over the processes. It also settles what follows this step, and the size of the next.
        self.signals.is_due(self.saver.seconds)
        step_loss, correct, scored, *rest = self.processes.sum([*own, *_counts(upcoming), *self._wishes()])
        self._upcoming_counts = rest[:2]
        self._votes = rest[2:]
        is_applied = self.guard.accepts(self.step, step_loss, gradient_norm, self._targets)
        if self.guard.has_diverged:
            self.saver.wait()  # the checkpoint to go back to may be the one that is being written
        self._outcome = Outcome(
            step=self.step,
            loss=step_loss,
            accuracy=correct / max(1, scored),
            gradient_norm=gradient_norm,
            lr=self.config.optim.lr * self._rate_factor,
            tokens=self._tokens,
            targets=self._targets,
            applied=is_applied,
            micro_batches=self._batches,
        )
        return is_applied

    def save(self) -> None:
        self.hooks.view.save()

    def stop(self) -> None:
        self.hooks.view.stop()

    # What the commands call.

    def run_loop(self, steps: Generator[Step, None, None] | None = None) -> None:
        """Go on until the run is finished or must stop, and end with a checkpoint. Or take just these `steps`."""
        self._steps = steps or self._steps
        train = load_user_code(self.config.train.loop or loop.train)
        with closing(self._steps), explaining_memory(self.accelerator.execution, self.config.optim):
            train(self)
            if self._steps.gi_frame:  # type: ignore[attr-defined]
                raise UserError(
                    f"The loop {name_of(self.config.train.loop or train)} returned at step {self.step}, before "
                    "run.steps() had ended. To finish early, call run.stop() and go on to the end of the step."
                )

    def bare_steps(self, numbers: range) -> Generator[Step, None, None]:
        """With nothing in between."""
        self._upcoming_counts = []  # those of an earlier call are of another step
        with closing(prefetched(lambda step: list(self.phasing.micro_batches(step)), numbers)) as batches:

            def fetch() -> list[MicroBatch]:
                with self.monitor.timing("data"):
                    return next(batches, [])

            self._upcoming = cache(fetch)
            for self.step in numbers:
                micro_batches = self._upcoming()
                self._upcoming = cache(fetch)
                yield self.begin_step(micro_batches)

    def begin_step(self, batches: list[MicroBatch]) -> Step:
        engine = self.accelerator
        if (phase := phase_at(self.phases, self.step)).index != engine.execution.phase:
            self._begin_phase(phase)
        self._targets, self._tokens = map(int, self._upcoming_counts or self.processes.sum(_counts(batches)))
        self._batches = batches
        self._rate_factor = self.schedule.factor(self.step)
        self._outcome = None
        engine.set_rate(self._rate_factor)
        engine.loss_scale = self.guard.loss_scale
        engine.hits.zero_()
        return Step(self.step, [batch.to(self.processes.device) for batch in batches], max(1, self._targets))

    @property
    def outcome(self) -> Outcome:
        if not self._outcome:
            raise UserError(
                "The loop must call run.accepts(loss, norm) in every step: that is what logs and guards it."
            )
        return self._outcome

    @property
    def exports_best(self) -> bool:
        return self.best.step is not None and (self.task.exports_best or self.best.is_out_of_patience)

    def way_back(self) -> str:
        """What to do about a run that has diverged. The checkpoint that it names is pinned."""
        if good := self.folder.newest_up_to(self.guard.state.sound_step):
            self.folder.pin(good.step)
            return (
                f"The last good checkpoint is that of step {good.step}. To go on from it with other settings, give a "
                f"new out and --train.branch_from={good.path}."
            )
        return "No checkpoint is from before that, so the last good state is step 0: start again with other settings."

    def setup(self) -> dict[str, Any]:
        """For the report and the model card."""
        engine = self.accelerator
        return {
            "architecture": type(engine.model).__name__,
            "parameters": parameter_count(engine.model),
            "device": device_name(self.processes.device),
            "processes": self.processes.count,
            "engine": engine.name,
            "versions": versions(),
        }

    def _all_steps(self) -> Generator[Step, None, None]:
        self.hooks.fire("on_start", self.step, {})
        if self.step == 0:
            evaluation = self.saver.carried.origin["evaluation"] = self._evaluate()
            self.task.check_first_loss(evaluation.get("eval/loss"))
            self.monitor.log(0, {}, evaluation)
        remaining = range(0) if self.finished else range(self.step + 1, self.schedule.steps + 1)
        with closing(self.bare_steps(remaining)) as steps:
            for step in steps:
                yield step
                if not self._end_step():
                    break
        self.saver.wait()
        self.hooks.fire("on_end", self.step, self.monitor.results)
        if self.monitor.logged.values:
            log.warning("what on_end logged is dropped, since the last step's row is written. Use on_eval.")

    def _begin_phase(self, phase: Phase) -> None:
        self.phasing.enter(phase)
        self.monitor.layout = layout_of(self.accelerator)
        self.monitor.diagnosis.begin_phase(phase.task.shape)
        if self.step == phase.steps.start and not self.guard.has_diverged:
            self.guard.forget_losses(self.guard.state.sound_step)  # harder text or more masks are no divergence

    def _end_step(self) -> bool:
        """Whether to go on."""
        outcome = self.outcome
        if self.step == 1 and "eval/loss" not in self.saver.carried.origin["evaluation"]:
            self.task.check_first_loss(outcome.loss)
        self.hooks.fire("on_step", self.step, {"train/loss": outcome.loss})
        if self.monitor.pace.steps == 0:
            self._own_state()  # what cannot be saved fails now, not at the first checkpoint
            if not self._is_rehearsed:
                with self.monitor.timing("startup"):
                    self.phasing.rehearse_after(self.step, self.config.optim)

        if self.config.hooks or self.config.train.loop:  # the user's code has run since the step's vote
            self._vote_again()
        is_last = self.step == self.schedule.steps or self._votes[0] > 0
        evaluation = {}
        if is_last or self._is_due(self.config.eval.every):
            evaluation = self._evaluate()
            self._vote_again()
        is_best = bool(evaluation) and self.best.update(self.step, evaluation)

        is_finishing, is_stopping, is_saving = (votes > 0 for votes in self._votes)
        is_saving = is_saving or self._is_due(self.config.checkpoint.every)
        self.finished = is_last or is_finishing or self.best.is_out_of_patience
        self.monitor.after_step(outcome, evaluation, is_last=self.finished)
        if self.finished and not self.exports_best:
            self._refuse_broken_weights(outcome, evaluation)
        self._drop_fallback()
        if self.finished or is_stopping or is_saving or is_best:
            with self.monitor.timing("save"):
                self._save(goes_on=not (self.finished or is_stopping))
        return not (self.finished or is_stopping)

    def _refuse_broken_weights(self, outcome: Outcome, evaluation: dict[str, float]) -> None:
        if self.guard.state.bad_losses and not math.isfinite(evaluation.get("eval/loss", outcome.loss)):
            raise DivergedError(
                f"The run has diverged: at its last step, {self.step}, the loss is not finite, so nothing is exported. "
                "Try a lower optim.lr or a longer optim.warmup."
            )

    def _save(self, goes_on: bool) -> None:
        """Only the next step's loss shows whether these weights are sound. Until then, an older checkpoint stays."""
        self.saver.wait()
        is_in_doubt = goes_on or self.guard.state.bad_losses
        good = self.folder.newest_up_to(self.guard.state.sound_step) if is_in_doubt and self.processes.is_main else None
        self.folder.fallback = good.step if good else None
        self.saver.save(self.step)

    def _drop_fallback(self) -> None:
        fallback = self.folder.fallback
        if fallback is not None and fallback < self.folder.status["saved_step"] <= self.guard.state.sound_step:
            self.saver.wait()  # it has committed, so this is brief
            self.folder.fallback = None
            with writing(self.folder.path):
                self.saver.prune()

    def _wishes(self) -> list[bool]:
        """Whether this process wants to finish, to stop and to save."""
        wants_to_save = self.hooks.take_save_request() or self.saver.is_due(self.step)
        return [self.hooks.wants_to_finish, self.signals.reason is not None, wants_to_save]

    def _vote_again(self) -> None:
        self._votes = [sum(pair) for pair in zip(self._votes, self.processes.sum(self._wishes()), strict=True)]

    def _evaluate(self) -> dict[str, float]:
        with self.monitor.timing("eval"), signals_blocked(), self.phasing.visiting(self.phases[0]):
            evaluation = self.evaluator(self.step)
            self.monitor.complete_prompts(self.step)
        self.best.value_in(evaluation)  # a misspelt eval.best_metric fails at step 0
        if evaluation:
            self.hooks.fire("on_eval", self.step, evaluation)
        return evaluation

    def _is_due(self, every: Interval) -> bool:
        if every == "epoch":
            return int(self.source.epochs_by(self.step)) > int(self.source.epochs_by(self.step - 1))
        return self.step % every == 0

    def _stateful_parts(self) -> dict[str, Any]:
        return {"guard": self.guard, "best": self.best, "monitor": self.monitor, "hooks": self.hooks}

    def _own_state(self) -> dict[str, Any]:
        return as_json_data(self.state, "run.state must hold")

    def _state(self) -> dict[str, Any]:
        return {
            "finished": self.finished,
            "family": self.task.scoring.family.name,
            "facts": self.task.facts,
            "setup": self.setup(),
            "record": self.record.to_json(),
            "loop": self._own_state(),
        } | {name: part.state_dict() for name, part in self._stateful_parts().items()}

    def _restore(self, checkpoint: Checkpoint) -> None:
        with signals_blocked(), explaining_memory(None, self.config.optim):
            self.accelerator.restore(TensorReader(checkpoint.tensor_files))
        saved = Record.from_json(checkpoint.state["record"])
        is_own = saved.run_id == self.record.run_id
        for name, part in self._stateful_parts().items():
            if is_own or part is not self.best:  # a branch looks for its own best
                part.load_state_dict(checkpoint.state[name])
        if not is_own or "sound_step" not in checkpoint.state["guard"]:
            self.guard.forget_losses(checkpoint.step)
        self.state = checkpoint.state.get("loop", {})
        self.finished = checkpoint.state["finished"] and is_own and saved.steps == self.record.steps
        if checkpoint.state["finished"] and not self.finished:
            self.best.misses = 0


def build_engine(
    startup: Startup, checkpoint: Checkpoint | None, choices: dict[str, Any], steps: int
) -> tuple[Engine, Carried]:
    """The process's one accelerator, and what the run's checkpoints carry besides its state."""
    config = startup.config
    task = startup.task
    processes = startup.processes
    tune(processes.device)
    torch.manual_seed(config.seed)  # every process starts from the same weights
    with signals_blocked(), explaining_memory(None, config.optim):
        model, carried = _model_to_place(startup, checkpoint, trains=steps > 0)
        execution = settle_execution(config, startup.strategy, choices, model, task, steps, processes)
        scorer = Scorer(model, task.scoring, execution.speedups, execution.precision).train()
        engine = engine_class(startup.strategy.name)(scorer, processes, execution, config.optim)

    words = {True: "on", False: "off"}
    switches = [f"{name.replace('_', ' ')} {words.get(how, how)}" for name, how in vars(execution.speedups).items()]
    purpose = task.facts.get("task", f"objective {task.scoring.family.name}")
    log.info(f"{type(model).__name__}, {parameter_count(model) / 1e6:,.1f}M parameters, {purpose}")
    log.info(
        f"device {device_name(processes.device)}, processes {processes.count} ({engine.name}), "
        f"precision {execution.precision}, attention {model.config._attn_implementation}, {', '.join(switches)}"
    )
    if warning := unused_gpu_warning(processes.device):
        log.info(warning)
    return engine, carried


def _counts(batches: list[MicroBatch]) -> list[int]:
    return [sum(batch.targets for batch in batches), sum(batch.tokens for batch in batches)]


def _model_to_place(startup: Startup, checkpoint: Checkpoint | None, trains: bool) -> tuple[PreTrainedModel, Carried]:
    """A sharded model is whole in the first process alone, which hands it out piece by piece."""
    processes = startup.processes
    spec = startup.task.model

    @cache
    def build() -> tuple[PreTrainedModel, Carried]:
        model, carried = exportable_model(startup.task.widest, checkpoint, trains)
        if checkpoint:
            lengthen_as_asked(model, carried, spec)
        return model, carried

    has_own_code = not spec.is_stock or spec.config.trust_remote_code  # it may not survive pickling, and must run
    if processes.count == 1 or not startup.strategy.shards_weights or has_own_code:
        return build()
    # Unpickling runs no __init__. The skeleton that the task has built has registered the class with transformers.
    hollow, origin = processes.on_main(lambda: (pickled_hollow(build()[0]), build()[1].origin))
    return build() if processes.is_main else (pickle.loads(hollow), Carried({}, {}, origin))
