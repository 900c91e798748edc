"""Finish a run: choose the step to export, write model/, and say how it compares."""

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.monitor.diagnosis import after_divergence
from pipeline.runs.export import export
from pipeline.runs.export_folder import updating_export
from pipeline.runs.folder import HISTORY_FILE
from pipeline.runs.history import read_history
from pipeline.runs.locate import locate
from pipeline.system.notices import figure
from pipeline.training.assemble import Parts


def finish(parts: Parts) -> dict[str, float]:
    """Export the model, and return its evaluation. For the first process."""
    folder = parts.folder
    best = parts.best
    last_step = parts.progress.step
    if last_step < parts.run.steps:
        why = f"{best.misses} evaluations without a new best" if best.is_out_of_patience else "a hook asked"
        log.info(f"Finished early, at step {last_step}: {why}.")
    try:
        checkpoint = locate(folder.path).checkpoint(_step_to_export(parts))
    except UserError as error:
        raise UserError(f"{error}\n`pretrain export {folder.path}` exports the newest usable checkpoint.") from error
    with updating_export(folder.model) as place:
        export(checkpoint, place, trust_remote_code=parts.config.model.trust_remote_code)
    results = checkpoint.state.results
    folder.update(state="finished", results=results)
    _compare_with_earlier(parts, checkpoint.step, results)
    return results


def _step_to_export(parts: Parts) -> int | None:
    """Return None for the last. On few examples an early epoch often leads by luck, and is the worse on new text."""
    best = parts.best
    last_step = parts.progress.step
    if best.step is None or not parts.exports_best:
        return None
    is_sound = not (parts.guard.has_diverged or best.is_out_of_patience)
    if is_sound and best.step < last_step and parts.task.leads_by_chance(best.step, last_step, best.goal):
        log.info(f"The last model is kept: step {best.step} had a better {best.goal.metric}, but within the noise.")
        return last_step
    return best.step


def _compare_with_earlier(parts: Parts, step: int, results: dict[str, float]) -> None:
    """Compare the exported model, of `step` and with these `results`, with the best step and with the start."""
    best = parts.best
    folder = parts.folder
    metric = best.goal.metric
    value = results.get(metric)
    if step < parts.progress.step:
        log.info(f"{folder.model} is the model of step {step}, which had the best {metric}.")
    elif parts.guard.has_diverged:
        good = folder.pin_last_good(parts.guard.state.sound_step)
        log.warning(f"{folder.model} is the model of a run that has diverged. {after_divergence(good)}")
    if value is None or parts.task.exports_best:  # a new head's first score is luck
        return
    if best.value is not None and best.is_clearly_better(best.value, value):
        log.warning(
            f"step {best.step} was clearly better than the last, which is in {folder.model}: {metric} "
            f"{figure(best.value)} against {figure(value)}. To export it: pretrain export {folder.path} --best"
        )
    rows = read_history(folder.path / HISTORY_FILE)
    untrained = rows[0].get(metric) if rows and rows[0]["step"] == 0 else None
    if untrained is not None and best.is_clearly_better(untrained, value):
        log.warning(
            f"the model was clearly better before training: {metric} {figure(untrained)} against "
            f"{figure(value)}. Try a lower optim.lr."
        )
