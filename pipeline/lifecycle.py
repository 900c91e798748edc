"""One start of a run: find where it stands, take its folder, train, and leave it stopped or finished."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from data_prep.durable import write_text
from data_prep.errors import UserError
from data_prep.version import VERSION
from pipeline import loop
from pipeline.assembly import assemble, setup_of
from pipeline.checkpoints.export import export, saved_architecture
from pipeline.checkpoints.folder import HISTORY_FILE, RunFolder, required_out
from pipeline.checkpoints.record import Record, Request
from pipeline.checkpoints.store import Checkpoint, checkpoints_in, find_checkpoint
from pipeline.config import RunConfig
from pipeline.config_loader import as_tree
from pipeline.config_text import to_yaml
from pipeline.engines.processes import Processes
from pipeline.launch.visibility import check_same_data, check_shared_folder
from pipeline.micro_batch import remedies
from pipeline.model.build import folder_fingerprint
from pipeline.monitor.console import ConsoleProgress
from pipeline.monitor.history import History
from pipeline.monitor.profiler import Profiler
from pipeline.monitor.report import Report
from pipeline.monitor.trackers import Tracker, check_installed
from pipeline.notices import notify, quieten_libraries
from pipeline.result import Result
from pipeline.stopping import Stop, sheltering_compilers
from pipeline.task import Task

FEW_STEPS = 10


def start(config: RunConfig, make_task: Callable[[Any, Any], Task], stop: Stop) -> Result:
    folder = RunFolder(required_out(config.out))
    quieten_libraries()
    check_installed(config.log)
    processes = Processes(config.train)
    processes.on_main(folder.check_is_free_or_ours)
    architecture = processes.on_main(lambda: saved_architecture(folder.path, config.model))
    task = processes.together(lambda: make_task(config, architecture))
    check_same_data(processes, task.identity)
    request = request_for(config, task)

    status = processes.on_main(folder.read)
    lost_model = not (folder.path / "model").is_dir() and checkpoints_in(folder.path)
    if status.get("state") == "finished" and not processes.gather(bool(lost_model))[0]:
        saved = Record.from_json(status["record"])
        if request.model_has_changed(saved):
            raise UserError(f"{config.model.name} has changed since {folder.path} was trained from it. Set a new out.")
        if request.resumed(saved, status["saved_step"]).steps == saved.steps:
            notify(f"{folder.path} is already finished, at step {status['saved_step']}. Nothing was changed.")
            return Result(True, status["saved_step"], status["results"], folder.path / "model")

    with ExitStack() as cleanup:
        processes.on_main(folder.lease.acquire)
        if processes.is_main:
            cleanup.callback(folder.lease.release)
        check_shared_folder(processes, folder.path)
        record, checkpoint = processes.on_main(lambda: starting_point(request, folder))
        with sheltering_compilers(), explaining_memory(config):
            run = assemble(config, task, record, processes, folder, stop, checkpoint)
        _announce(run, task, record)
        cleanup.callback(run.monitor.close)
        processes.on_main(lambda: _begin(run, task, record, folder))
        try:
            if checkpoint and record.run_id != checkpoint.state["record"]["run_id"]:
                run.saver.save(run.step)  # from now on the branch does not need its parent
            with explaining_memory(run.config):
                loop.train(run)
            processes.on_main(lambda: _end(run, task, folder))
        except Exception:
            if processes.count == 1:  # with more, the others may never join the save
                with suppress(Exception):
                    run.saver.wait()
            if processes.is_main and folder.lease.is_held():
                with suppress(UserError):
                    folder.update(state="failed")
            raise
    return Result(run.finished, run.step, run.monitor.results, folder.path / "model" if run.finished else None)


@contextmanager
def explaining_memory(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The device ran out of memory. {remedies(config.train, config.optim)}") from error


def request_for(config: RunConfig, task: Task) -> Request:
    return Request(config, task.identity, folder_fingerprint(config.model.name), task.weights, task.source)


def starting_point(request: Request, folder: RunFolder) -> tuple[Record, Checkpoint | None]:
    if own := folder.resume_point():
        record = request.resumed(Record.from_json(own.state["record"]), own.step)
        notify(f"Resuming {folder.path} from step {own.step}.")
        return record, own
    if place := request.config.train.branch_from:
        if folder.path.resolve().is_relative_to(Path(place).resolve()):
            raise UserError(f"out is inside {place}, which a branch never touches. Choose an out elsewhere.")
        parent = find_checkpoint(Path(place))
        return request.branched(Record.from_json(parent.state["record"]), parent.step, str(parent.path)), parent
    record = request.new()
    record.run_id = folder.read().get("record", {}).get("run_id", record.run_id)  # killed before its first save
    return record, None


def _announce(run: loop.Run, task: Task, record: Record) -> None:
    train, length = run.config.train, f"up to {task.length}" if task.varying_shapes else task.length
    notify(
        f"{record.steps:,} steps of {train.batch_size} x {length} tokens, in micro-batches of "
        f"{train.micro_batch_size}; warm-up {record.warmup:,} steps"
    )
    if record.warmup >= record.steps:
        notify("Warning: the run ends before its warm-up does, so the rate never reaches optim.lr. Lower optim.warmup.")
    if record.steps < FEW_STEPS and not train.steps:
        notify("Warning: so few steps will teach the model little. Lower train.batch_size, or raise train.epochs.")
    for line in task.describe_data(run.source, record.steps):
        notify(line)


def _begin(run: loop.Run, task: Task, record: Record, folder: RunFolder) -> None:
    config, own_step = run.config, run.step if checkpoints_in(folder.path) else 0
    status = {"blocktrain": VERSION, "record": record.to_json(), "facts": task.facts}
    folder.begin(own_step, config.checkpoint.pin, **status, setup=setup_of(run.engine), diagnoses={})
    write_text(folder.path / "config.yaml", to_yaml(as_tree(config, escape=True)))
    history, listeners = History(folder.path / HISTORY_FILE, own_step), run.monitor.listeners
    run.monitor.pace.carry_on(history.rows[-1] if history.rows else {})
    listeners += [history, Report(folder, history, run.monitor.diagnosis.said)]
    with sheltering_compilers():  # W&B starts a process
        listeners += [Tracker(name, config, record.run_id, own_step) for name in dict.fromkeys(config.log.trackers)]
    if config.log.profile_steps:
        listeners.append(Profiler(folder.path, config.log.profile_steps, run.step, record.steps))
    listeners.append(ConsoleProgress(run.step, record.steps))


def _end(run: loop.Run, task: Task, folder: RunFolder) -> None:
    if not run.finished:
        folder.update(state="stopped")
        reason = run.stop.reason or "another process"
        notify(f"Stopped by {reason} and saved at step {run.step}. Run the same command to resume.")
        return
    if run.step < run.schedule.steps:
        why = f"{run.best.misses} evaluations without a new best" if run.best.is_out_of_patience else "a hook asked"
        notify(f"Finished early, at step {run.step}: {why}.")
    try:
        checkpoint = find_checkpoint(folder.path, run.best.step if task.exports_best else None)
    except UserError as error:
        raise UserError(f"{error}\n`pretrain export {folder.path}` exports the newest usable checkpoint.") from error
    export(checkpoint, folder.path / "model", trust_remote_code=run.config.model.trust_remote_code)
    run.monitor.results = checkpoint.state["monitor"]["results"]
    folder.update(state="finished", results=run.monitor.results)
