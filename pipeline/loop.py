"""The training loop. Pretraining and fine-tuning both run it, under every engine.

A batch and a learning rate are functions of the step, so the loop keeps no state but the step itself.
Every process runs the same lines on the same summed numbers, and so takes the same decisions.
"""

from contextlib import closing
from dataclasses import dataclass

import torch

from pipeline.checkpoints.best import Best
from pipeline.checkpoints.saver import Saver
from pipeline.config import Interval, RunConfig
from pipeline.data.batches import BatchSource, Layout, MicroBatch, prefetched
from pipeline.engines import Engine
from pipeline.monitor.evaluation import Evaluator
from pipeline.monitor.hooks import Hooks
from pipeline.monitor.monitor import Monitor, Outcome
from pipeline.optim.guard import Guard
from pipeline.optim.schedule import Schedule
from pipeline.stopping import Stop, sheltering_compilers


@dataclass
class Run:
    config: RunConfig
    engine: Engine  # the model and the optimizer, on one process or many
    source: BatchSource  # step -> examples
    layout: Layout  # examples -> this process's micro-batches
    schedule: Schedule  # step -> learning rate
    guard: Guard  # clips good steps and skips bad ones
    evaluator: Evaluator
    best: Best
    monitor: Monitor
    hooks: Hooks
    saver: Saver
    stop: Stop  # signals and the time limit
    step: int = 0  # steps done
    finished: bool = False


def train(run: Run) -> None:
    """Go on from `run.step` until the run is finished or must stop. Either way it ends with a checkpoint."""
    config, monitor = run.config, run.monitor
    run.hooks.fire("on_start", run.step, {})
    if run.step == 0:
        monitor.log(0, {}, evaluate(run))

    remaining = range(run.step + 1, run.schedule.steps + 1)
    with closing(prefetched(run.source, run.layout, config.seed, remaining)) as batches:
        stopping = False
        while not (run.finished or stopping):
            with monitor.timing("data"):
                micro_batches = next(batches)
            run.step += 1
            outcome = take_step(run, micro_batches)
            run.hooks.fire("on_step", run.step, {"train/loss": outcome.loss})

            (is_last,) = anyone(run, run.step == run.schedule.steps or run.hooks.wants_to_finish)
            evaluation = evaluate(run) if is_last or is_due(run, config.eval.every) else {}
            is_best = bool(evaluation) and run.best.update(run.step, evaluation)

            run.finished, stopping, saving = anyone(
                run,
                is_last or run.hooks.wants_to_finish or run.best.is_out_of_patience,
                run.stop.is_due(run.saver.seconds),
                run.hooks.take_save_request() or run.saver.is_due(run.step) or is_due(run, config.checkpoint.every),
            )
            monitor.after_step(outcome, evaluation, is_last=run.finished)
            if run.finished or stopping or saving or is_best:
                with monitor.timing("save"):
                    run.saver.save(run.step)
    run.saver.wait()
    run.hooks.fire("on_end", run.step, monitor.results)


def take_step(run: Run, micro_batches: list[MicroBatch]) -> Outcome:
    engine, processes, scale = run.engine, run.engine.processes, run.guard.loss_scale
    # Dividing summed losses by the whole step's targets makes the gradient independent of how the batch is split.
    targets, tokens = processes.sum([sum(m.targets for m in micro_batches), sum(m.tokens for m in micro_batches)])
    divisor = max(1, targets)

    sums = torch.zeros(2, device=processes.device)
    for micro_batch in micro_batches:
        torch.manual_seed(micro_batch.seed)  # dropout, too, is a function of the step
        with engine.accumulating(last=micro_batch is micro_batches[-1]), sheltering_compilers():
            score = engine.score(micro_batch.tensors)
            engine.backward(score.loss * (scale / divisor))
        sums += torch.stack([score.loss.detach(), score.correct])

    # The step's one wait for the device.
    *own_sums, scaled_norm = torch.cat([sums, engine.gradient_norm().view(1)]).tolist()
    loss, accuracy = (total / divisor for total in processes.sum(own_sums))
    norm, rate_factor = scaled_norm / scale, run.schedule.factor(run.step)

    gradient_factor = run.guard.gradient_factor(run.step, loss, norm)
    if gradient_factor is None:
        engine.discard()
    else:
        engine.update(rate_factor, gradient_factor)

    lr, applied = run.config.optim.lr * rate_factor, gradient_factor is not None
    return Outcome(run.step, loss, accuracy, norm, lr, int(tokens), int(targets), applied, micro_batches)


def evaluate(run: Run) -> dict[str, float]:
    with run.monitor.timing("eval"), sheltering_compilers():
        evaluation = run.evaluator(run.step)
    run.best.value_in(evaluation)  # a misspelt eval.best_metric fails at step 0
    if evaluation:
        run.hooks.fire("on_eval", run.step, evaluation)
    return evaluation


def is_due(run: Run, every: Interval) -> bool:
    if every == "epoch":
        return int(run.source.epochs_by(run.step)) > int(run.source.epochs_by(run.step - 1))
    return run.step % every == 0


def anyone(run: Run, *wishes: bool) -> list[bool]:
    """What one process wishes, all do."""
    return [votes > 0 for votes in run.engine.processes.sum(wishes)]
