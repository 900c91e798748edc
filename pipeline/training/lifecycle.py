"""One start of a run: find where it stands, take its folder, train, and leave it stopped or finished."""

from contextlib import ExitStack, suppress

from data_prep.common.durable import write_text
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import name_of
from data_prep.common.version import VERSION
from pipeline.config import RunConfig
from pipeline.config.files import to_yaml
from pipeline.config.loader import as_tree
from pipeline.finetuning.evaluation import is_within_noise
from pipeline.finetuning.settings import Eval
from pipeline.launch.processes import Processes, check_shared_folder
from pipeline.monitor.console import ConsoleProgress
from pipeline.monitor.digest import Digest
from pipeline.monitor.report import Report
from pipeline.monitor.trackers import Profiler, Tracker
from pipeline.optim.guard import DivergedError
from pipeline.runs.checkpoint import checkpoints_in, find_checkpoint
from pipeline.runs.export import export
from pipeline.runs.export_folder import updating_export
from pipeline.runs.folder import HISTORY_FILE, RunFolder
from pipeline.runs.history import History, read_history
from pipeline.system.hardware import release_memory
from pipeline.system.notices import figure
from pipeline.system.signals import Stop, signals_blocked
from pipeline.training.announcement import announcement, phase_summaries
from pipeline.training.result import Result
from pipeline.training.resuming import Record
from pipeline.training.run import Training
from pipeline.training.startup import start_up

WORTH_RELEASING = 1e6  # parameters; for fewer, it would take longer than the run


def start(config: RunConfig, stop: Stop) -> Result:
    result = _start(config, stop)
    if RunFolder(config.folder).read().get("setup", {}).get("parameters", 0) > WORTH_RELEASING:
        release_memory()  # the caller may go on to another run
    return result


def _start(config: RunConfig, stop: Stop) -> Result:
    folder = RunFolder(config.folder)
    model = folder.model
    processes = Processes.join(config.train.timeout_minutes)
    processes.on_main(folder.check_is_free_or_ours)
    startup = start_up(config, processes, folder.path)
    family = startup.task.scoring.family.name

    status = processes.on_main(folder.read)
    if status.get("state") == "finished" and not processes.on_main(lambda: _must_export_again(folder)):
        saved = Record.from_json(status["record"])
        if startup.request.model_has_changed(saved):
            name = config.model.name or "The model"
            raise UserError(f"{name} has changed since {folder.path} was trained from it. Set a new out.")
        if startup.request.resumed(saved, status["saved_step"]).steps == saved.steps:
            log.info(f"{folder.path} is already finished, at step {status['saved_step']}. Nothing was changed.")
            return Result(True, status["saved_step"], status["results"], model, folder.path, family)

    with ExitStack() as cleanup:
        processes.on_main(folder.lease.acquire)
        if processes.is_main:
            cleanup.callback(folder.lease.release)
        check_shared_folder(processes, folder.path)
        record, checkpoint = processes.on_main(lambda: startup.starting_point(folder))
        run = Training(startup, record, folder, stop, checkpoint)
        for line in announcement(run.config, run.task, record):
            log.info(line)
        if config.train.loop:
            log.info(f"loop {name_of(config.train.loop)}")
        cleanup.callback(run.monitor.close)
        processes.on_main(lambda: _begin(run))
        try:
            if checkpoint and record.run_id != checkpoint.state["record"]["run_id"]:
                run.saver.save(run.step)  # from now on the branch does not need its parent
            run.run_loop()
            run.monitor.results = processes.on_main(lambda: _end(run))
        except Exception as error:
            _fail(run, error)
            raise
    return Result(run.finished, run.step, run.monitor.results, model if run.finished else None, folder.path, family)


def _must_export_again(folder: RunFolder) -> bool:
    if not (missing := folder.missing_from_model()):
        return False
    can_export = bool(checkpoints_in(folder.path))
    outlook = "It is exported again." if can_export else "No checkpoint is left to export it from."
    log.warning(f"{folder.model / missing} is missing or damaged. {outlook}")
    return can_export


def _begin(run: Training) -> None:
    config = run.config
    folder = run.folder
    record = run.record
    own_step = run.step if checkpoints_in(folder.path) else 0  # a new branch has no history
    phases = phase_summaries(run.phases)
    status = {"blocktrain": VERSION, "record": record.to_json(), "facts": run.task.facts, "phases": phases}
    folder.begin(own_step, config.checkpoint.pin, **status, setup=run.setup(), diagnoses={})
    write_text(folder.path / "config.yaml", to_yaml(as_tree(config, escape=True)))

    history = History(folder.path / HISTORY_FILE)
    rows, completions = history.resume_at(own_step)
    digest = Digest(rows, completions, is_branch=bool(record.parent))
    run.monitor.pace.carry_on(digest.latest)
    run.monitor.diagnosis.carry_on(rows)
    listeners = run.monitor.listeners
    listeners += [history, Report(folder, digest, run.monitor.diagnosis.said)]
    with signals_blocked():  # W&B starts a process
        listeners += [Tracker(name, config, record.run_id, own_step) for name in dict.fromkeys(config.log.trackers)]
    if config.log.profile_steps:
        listeners.append(Profiler(folder.path, config.log.profile_steps, run.step, record.steps))
    listeners.append(ConsoleProgress(run.step, record.steps))


def _fail(run: Training, error: Exception) -> None:
    """Mark the run as failed. If it has diverged, go back to the last good checkpoint, and add that to the error."""
    is_met_by_all = run.processes.count == 1 or isinstance(error, DivergedError)
    if is_met_by_all:  # or the others may never join the save
        with suppress(Exception):
            run.saver.wait()
    # Weights that can no longer be saved are another way for a divergence to end.
    has_diverged = isinstance(error, DivergedError) or (type(error) is UserError and run.guard.state.bad_losses)
    if run.processes.is_main and run.folder.lease.is_held():
        with suppress(UserError, OSError):
            run.folder.update(state="failed", diverged=bool(has_diverged))
            if has_diverged:
                run.folder.fall_back_to(run.guard.state.sound_step)
    if has_diverged:
        raise UserError(f"{error} {run.way_back()}") from error


def _end(run: Training) -> dict[str, float]:
    """Returns the evaluation to report."""
    folder = run.folder
    if not run.finished:
        folder.update(state="stopped")
        reason = run.signals.reason or "another process"
        log.info(f"Stopped by {reason} and saved at step {run.step}. Run the same command to resume.")
        return run.monitor.results
    if run.step < run.schedule.steps:
        why = f"{run.best.misses} evaluations without a new best" if run.best.is_out_of_patience else "a hook asked"
        log.info(f"Finished early, at step {run.step}: {why}.")
    try:
        checkpoint = find_checkpoint(folder.path, _step_to_export(run))
    except UserError as error:
        raise UserError(f"{error}\n`pretrain export {folder.path}` exports the newest usable checkpoint.") from error
    with updating_export(folder.model) as place:
        export(checkpoint, place, trust_remote_code=run.config.model.trust_remote_code)
    results = checkpoint.state["monitor"]["results"]
    folder.update(state="finished", results=results)
    _compare_with_earlier(run, checkpoint.step, results)
    return results


def _step_to_export(run: Training) -> int | None:
    """None for the last. On few examples an early epoch often leads by luck, and is then the worse on new text."""
    best = run.best
    if best.step is None or not run.exports_best:
        return None
    prefers_last = isinstance(run.config.eval, Eval) and run.config.eval.prefer_last
    is_sound = not (run.guard.has_diverged or best.is_out_of_patience)
    if prefers_last and is_sound and best.step < run.step and is_within_noise(run.out, best.step, run.step, best.goal):
        log.info(f"The last model is kept: step {best.step} had a better {best.goal.metric}, but within the noise.")
        return run.step
    return best.step


def _compare_with_earlier(run: Training, step: int, results: dict[str, float]) -> None:
    """`step` and `results` are the exported model's."""
    best = run.best
    folder = run.folder
    metric = best.goal.metric
    value = results.get(metric)
    if step < run.step:
        log.info(f"{folder.model} is the model of step {step}, which had the best {metric}.")
    elif run.guard.has_diverged:
        log.warning(f"{folder.model} is the model of a run that has diverged. {run.way_back()}")
    if value is None:
        return
    if best.value is not None and not run.task.exports_best and best.is_clearly_better(best.value, value):
        log.warning(
            f"step {best.step} was clearly better than the last, which is in {folder.model}: {metric} "
            f"{figure(best.value)} against {figure(value)}. To export it: pretrain export {folder.path} --best"
        )
    rows = read_history(folder.path / HISTORY_FILE)
    untrained = rows[0].get(metric) if rows and rows[0]["step"] == 0 else None
    # A new head's score is luck.
    if untrained is not None and not run.task.exports_best and best.is_clearly_better(untrained, value):
        log.warning(
            f"the model was clearly better before training: {metric} {figure(untrained)} against "
            f"{figure(value)}. Try a lower optim.lr."
        )
