"""Put the parts of a run together."""

from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from data_prep.version import VERSION
from pipeline.checkpoints.best import Best
from pipeline.checkpoints.export import load_model
from pipeline.checkpoints.folder import RunFolder
from pipeline.checkpoints.record import Record
from pipeline.checkpoints.saver import Saver
from pipeline.checkpoints.store import Checkpoint
from pipeline.checkpoints.tensors import TensorReader
from pipeline.choices import settle, to_save
from pipeline.config import RunConfig
from pipeline.data.batches import Layout
from pipeline.engines import Engine, engine_class
from pipeline.engines.processes import Processes
from pipeline.hardware import device_name, tune, unused_gpu_warning
from pipeline.loop import Run
from pipeline.model.cost import parameter_count
from pipeline.model.speedups import Speedups, build_scorer
from pipeline.monitor.evaluation import Evaluator
from pipeline.monitor.hooks import Hooks
from pipeline.monitor.monitor import Monitor
from pipeline.notices import notify
from pipeline.optim.guard import Guard
from pipeline.optim.schedule import Schedule
from pipeline.stopping import Stop
from pipeline.task import Task


def assemble(
    config: RunConfig,
    task: Task,
    record: Record,
    processes: Processes,
    folder: RunFolder,
    stop: Stop,
    checkpoint: Checkpoint | None = None,
) -> Run:
    """A run that is ready for its next step. Nothing is written. What `auto` chose is added to `record`."""
    step = checkpoint.step if checkpoint else 0
    engine = build_engine(config, task, processes, checkpoint, record.choices, record.steps - step)
    record.choices = to_save(engine.config, processes)
    source, layout = task.source(record.phases[-1]), layout_for(engine)
    schedule = Schedule(config.optim, record.steps, record.warmup)
    schedule.factor(record.steps)  # the user's own schedule fails now, not after the warm-up
    guard = Guard(config.train, config.optim.clip, engine.config.precision == "fp16", source.describe)
    best, hooks, setup = Best(config.eval), Hooks(config.hooks, engine, folder.path), setup_of(engine)
    monitor = Monitor(config.log, engine, task, source, layout, schedule)
    stateful: dict[str, Any] = {"guard": guard, "best": best, "monitor": monitor, "hooks": hooks}

    def state() -> dict[str, Any]:
        about = {"family": task.scoring.family, "facts": task.facts, "setup": setup, "record": record.to_json()}
        return {"finished": run.finished} | about | {name: part.state_dict() for name, part in stateful.items()}

    saver = Saver(config.checkpoint, folder, engine, task.tokenizer, state)
    evaluator = Evaluator(config.eval, engine, layout, task)
    config = replace(config, train=engine.config)
    run = Run(config, engine, source, layout, schedule, guard, evaluator, best, monitor, hooks, saver, stop, step)
    if checkpoint:
        engine.restore(TensorReader(checkpoint.tensor_files))
        saved = Record.from_json(checkpoint.state["record"])
        for name, part in stateful.items():
            if part is not best or saved.run_id == record.run_id:  # a branch looks for its own best
                part.load_state_dict(checkpoint.state[name])
        run.finished = checkpoint.state["finished"] and (saved.run_id, saved.steps) == (record.run_id, record.steps)
        if checkpoint.state["finished"] and not run.finished:
            best.misses = 0
    return run


def build_engine(
    config: RunConfig,
    task: Task,
    processes: Processes,
    checkpoint: Checkpoint | None,
    choices: dict[str, Any],
    steps: int,
) -> Engine:
    engine_type = engine_class(config.train.strategy)
    engine_type.check(config.train, config.optim)
    tune(processes.device)
    torch.manual_seed(config.seed)  # every process starts from the same weights
    model = load_model(checkpoint, config.model) if checkpoint else task.make_model()
    parameters = parameter_count(model)
    train = settle(config, choices, model, task, steps, processes)
    speedups = Speedups(bool(train.fast_head), train.gradient_checkpointing, bool(train.compile))
    engine = engine_type(build_scorer(model, task.scoring, speedups).train(), processes, train, config.optim)

    switches = ", ".join(f"{name.replace('_', ' ')} {'on' if on else 'off'}" for name, on in vars(speedups).items())
    purpose = task.facts.get("task", f"objective {task.scoring.family}")
    notify(f"{type(model).__name__}, {parameters / 1e6:,.1f}M parameters, {purpose}")
    notify(
        f"device {device_name(processes.device)}, processes {processes.count} ({engine.name}), "
        f"precision {train.precision}, attention {model.config._attn_implementation}, {switches}"
    )
    if warning := unused_gpu_warning(processes.device):
        notify(warning)
    return engine


def setup_of(engine: Engine) -> dict[str, Any]:
    """For the report and the model card."""
    return {
        "architecture": type(engine.model).__name__,
        "parameters": parameter_count(engine.model),
        "device": device_name(engine.processes.device),
        "processes": engine.processes.count,
        "engine": engine.name,
        "versions": _versions(),
    }


@cache
def _versions() -> dict[str, str]:
    return {"blocktrain": VERSION} | {
        name: version(name) for name in ("torch", "transformers", "accelerate", "tokenizers")
    }


def layout_for(engine: Engine) -> Layout:
    processes, causal = engine.processes, engine.scorer.scoring.family == "causal"
    size = int(engine.config.micro_batch_size)
    return Layout(size, processes.rank, processes.count, causal, pin_memory=processes.device.type == "cuda")
