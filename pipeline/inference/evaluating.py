"""`pretrain eval`: of a run, of an export, or of any model. It writes nothing."""

from dataclasses import replace
from pathlib import Path

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.config import GivenModel, LogConfig, ModelConfig, RunConfig
from pipeline.launch.processes import Processes
from pipeline.model.build import model_fingerprint
from pipeline.monitor.evaluation import Evaluator
from pipeline.monitor.prompts import Prompts
from pipeline.runs.checkpoint import UNTRANSFORMED_CONFIG, Checkpoint, checkpoints_in, newest_usable
from pipeline.runs.export import load_export
from pipeline.runs.locate import locate
from pipeline.runs.saved_run import Choices, SavedRun
from pipeline.system.hardware import can_compute_in
from pipeline.tasks import make_task
from pipeline.training.assemble import build_engine
from pipeline.training.phasing import layout_of
from pipeline.training.startup import Startup, start_up


def evaluate(config: RunConfig) -> dict[str, float]:
    """The newest checkpoint in `out` or, if that holds no run of this model, the model that the config names."""
    processes = Processes.join(config.train.timeout_minutes)
    out = Path(config.out or "")
    checkpoint = processes.on_main(lambda: newest_usable(out) if config.out and checkpoints_in(out) else None)
    if checkpoint and checkpoint.state.run.is_finetuning:
        raise UserError(f"{out} is a fine-tuning run, which has no corpus to evaluate. See `pretrain status {out}`.")
    if checkpoint and not _began_with(config.model, checkpoint.state.run):
        log.info(f"The run in {out} began with another model, so its checkpoints are left aside.")
        checkpoint = None

    startup = start_up(_idle(config), make_task, processes, out if checkpoint else None)
    task = startup.task
    if checkpoint:
        if (family := checkpoint.state.family) != task.model.family.name:
            raise UserError(f"The run in {out} has the {family} objective. Set objective.name={family}.")
        if checkpoint.state.run.settings["data.tokenizer"] != task.identity["data.tokenizer"]:
            raise UserError(f"The corpus was made with another tokenizer than the run in {out}. Prep it with {out}'s.")
        if checkpoint.state.run.settings.get("model.transform") and not config.model.transform:
            raise UserError(f"The run in {out} has a model.transform. Give the same.")
    return _evaluated(startup, checkpoint, checkpoint.state.run if checkpoint else None)


def evaluate_export(config: RunConfig) -> dict[str, float]:
    """The folder model.name, as it was exported. `out` is the run that it comes from, if that is known."""
    folder = Path(str(config.model.name))
    is_transformed = (folder / UNTRANSFORMED_CONFIG).exists()
    if is_transformed and not config.model.transform:
        raise UserError(f"{folder} was trained with a model.transform. Give the same.")
    startup = start_up(_idle(config), make_task, Processes.join(config.train.timeout_minutes))
    if is_transformed:  # from_pretrained would drop what the transform has added, and has learnt since
        spec = startup.task.model
        given = GivenModel(module=load_export(folder, spec.family.name, config.model))
        startup.task.model = replace(spec, config=given)
    return _evaluated(startup, None, locate(config.out).saved_run() if config.out else None)


def _idle(config: RunConfig) -> RunConfig:
    """Nothing is tracked or trained, so what only that needs may be missing here."""
    return replace(config, log=LogConfig(), hooks=[], train=replace(config.train, loop=None))


def _evaluated(startup: Startup, checkpoint: Checkpoint | None, saved: SavedRun | None) -> dict[str, float]:
    """In the precision of the saved run, if the device has it."""
    config = startup.config
    task = startup.task
    if not task.validation:
        raise UserError("There is no validation block to evaluate. Run prep with a larger --validation.")
    precision = saved.choices.precision if saved else None
    choices = Choices(precision if precision and can_compute_in(precision, startup.processes.device) else None)
    log.info(f"Evaluating {checkpoint.path if checkpoint else config.model.name or 'a new, untrained model'}.")
    engine, phases, _ = build_engine(startup, task.phases, checkpoint, choices, steps=0)
    if config.eval.prompts:
        for prompt, completion in engine.call(Prompts(config.eval.prompts, task.model).completions).items():
            log.info(f"{prompt!r} -> {completion!r}")
    evaluator = Evaluator(task.validation, config.eval.metrics, engine, layout_of(engine, phases[0]))
    return evaluator(checkpoint.step if checkpoint else 0)


def _began_with(model: ModelConfig, saved: SavedRun) -> bool:
    if (fingerprint := model_fingerprint(model)) and fingerprint == saved.model_fingerprint:
        return True
    return all(getattr(model, key) in (None, saved.settings[f"model.{key}"]) for key in ("name", "type"))
