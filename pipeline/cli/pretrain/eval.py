"""`pretrain eval`"""

import json
from collections.abc import Sequence
from dataclasses import replace

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.pretrain.eval_text import evaluated_text
from pipeline.cli.shared import metric_lines, parse_config
from pipeline.config import PretrainConfig
from pipeline.config.loader import parse_arguments
from pipeline.runs.history import finite
from pipeline.runs.locate import Location, locate
from pipeline.runs.settings import config_from_arguments, config_of
from pipeline.system.notices import report
from pipeline.tasks import in_every_process

DESCRIPTION = (
    "Evaluate the newest checkpoint in out or, if out holds no run of this model, the model that the config names.\n"
    "Takes the arguments of pretrain, and --json to print one object. CONFIG may also be a run folder, or the folder\n"
    "of a model: one that lies in its run, as RUN/model and RUN/exports/NAME do, gets that run's settings.\n"
    "`pretrain eval MODEL --text FILE` evaluates a whole file, with no prep. For its flags, add --help."
)


def main(arguments: Sequence[str]) -> None:
    settings = [word for word in arguments if word != "--json"]
    location = locate(settings[0] if settings else "-")
    if any(word.partition("=")[0] == "--text" for word in arguments):
        metrics = evaluated_text(arguments)
    elif location.kind == "checkpoint":
        raise UserError(f"{location.path} is a checkpoint. Name its run, or make a model of it with `pretrain export`.")
    elif location.kind in ("export", "model"):
        config = _config_for_model(location, settings)
        metrics = in_every_process("pipeline.inference.evaluating:evaluate_export", config)
    else:
        config = _config_of_run(location, settings) if location.kind == "run" else _parsed(settings)
        metrics = in_every_process("pipeline.inference.evaluating:evaluate", config)
    report(json.dumps(finite(metrics)) if "--json" in arguments else "\n".join(metric_lines(metrics)))


def _parsed(settings: Sequence[str]) -> PretrainConfig:
    return parse_config(PretrainConfig, settings, "pretrain eval", DESCRIPTION)


def _config_of_run(location: Location, arguments: Sequence[str]) -> PretrainConfig:
    saved = location.saved_run()
    run = location.run.path if location.run else location.path
    if saved and saved.is_finetuning:
        raise UserError(f"{run} is a fine-tuning run, which has no corpus to evaluate. See `pretrain status {run}`.")
    _, flags = parse_arguments(PretrainConfig, arguments)
    return config_of(PretrainConfig, location, {"out": str(run).replace("$", "$$")} | flags)


def _config_for_model(location: Location, arguments: Sequence[str]) -> PretrainConfig:
    folder = location.path
    config = asked = config_from_arguments(PretrainConfig, arguments[1:])
    if asked.out or asked.model.name or asked.model.type or asked.model.from_scratch:
        raise UserError(f"{folder} is the model to evaluate. Drop out, model.name, model.type and model.from_scratch.")
    saved = location.saved_run()
    if saved and saved.asked and not saved.is_finetuning:
        config = _config_of_run(location, arguments)
        log.info(f"With the data and evaluation settings of {config.out}.")
    # The rest of the run's model section says how the model came about, and is in its weights by now.
    model = replace(asked.model, transform=config.model.transform, trust_remote_code=config.model.trust_remote_code)
    return replace(config, model=replace(model, name=str(folder)))
