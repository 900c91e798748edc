"""`pretrain eval`"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.pretrain.eval_text import evaluated_text
from pipeline.cli.shared import metric_lines, parse_config
from pipeline.config import PretrainConfig
from pipeline.config.loader import config_from_arguments
from pipeline.runs.checkpoint import MANIFEST, STATE
from pipeline.runs.folder import RunFolder
from pipeline.runs.history import finite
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
    place = user_path(settings[0]) if settings else None
    if any(word.partition("=")[0] == "--text" for word in arguments):
        metrics = evaluated_text(arguments)
    elif place and (place / "config.yaml").is_file():
        metrics = in_every_process(
            "pipeline.inference.evaluating:evaluate", _parsed([*_settings_of(place), *settings[1:]])
        )
    elif place and any((place / name).is_file() for name in ("config.json", "adapter_config.json")):
        metrics = in_every_process(
            "pipeline.inference.evaluating:evaluate_export", _config_for_model(place, settings[1:])
        )
    else:
        metrics = in_every_process("pipeline.inference.evaluating:evaluate", _parsed(settings))
    report(json.dumps(finite(metrics)) if "--json" in arguments else "\n".join(metric_lines(metrics)))


def _parsed(settings: Sequence[str]) -> PretrainConfig:
    return parse_config(PretrainConfig, settings, "pretrain eval", DESCRIPTION)


def _settings_of(run: Path) -> list[str]:
    # That file holds what auto chose for training, perhaps on another machine.
    chosen = [f"--train.{key}=auto" for key in ("compile", "fast_head", "precision", "micro_batch_size")]
    return [str(run / "config.yaml"), f"--out={str(run).replace('$', '$$')}", *chosen]


def _config_for_model(folder: Path, flags: Sequence[str]) -> PretrainConfig:
    if (folder / MANIFEST).exists() and (folder / STATE).exists():
        raise UserError(f"{folder} is a checkpoint. Name its run, or make a model of it with `pretrain export`.")
    run = _run_that_exported(folder)
    config = _parsed([*(_settings_of(run) if run else ["--out=null"]), *flags])
    asked = config_from_arguments(PretrainConfig, flags)
    if asked.out or asked.model.name or asked.model.type or asked.model.from_scratch:
        raise UserError(f"{folder} is the model to evaluate. Drop out, model.name, model.type and model.from_scratch.")
    if run:
        log.info(f"With the data and evaluation settings of {run}.")
    # The rest of the run's model section says how the model came about, and is in its weights by now.
    model = replace(asked.model, transform=config.model.transform, trust_remote_code=config.model.trust_remote_code)
    return replace(config, model=replace(model, name=str(folder)))


def _run_that_exported(folder: Path) -> Path | None:
    for run in folder.resolve().parents[:3]:  # as deep as RUN/exports/NAME/adapter
        settings = RunFolder(run).read().get("record", {}).get("settings", {})
        if "objective.name" in settings and (run / "config.yaml").is_file():
            return run
    return None
