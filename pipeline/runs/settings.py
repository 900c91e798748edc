"""The config of a run that may have begun: the command's own settings, over those that the run has stored."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.config import Defaults, PretrainConfig, RunConfig
from pipeline.config.files import is_preset
from pipeline.config.loader import (
    Config,
    ConfigSource,
    flag_settings,
    flat_settings,
    is_within,
    layered,
    leaves,
    parse_arguments,
    read_settings,
)
from pipeline.config.settled import CHOSEN
from pipeline.runs.folder import CONFIG_FILE
from pipeline.runs.locate import Location, locate
from pipeline.runs.saved_run import Json, SavedRun
from pipeline.runs.upgrade import UNKNOWN_PRESET

# A run folder may come from a stranger, so it never decides what code runs, what is read or where metrics go.
NEVER_STORED = ("model.trust_remote_code", "data.sources", "eval.pairs", "log.trackers")
# These suit one start, on its machine.
PER_START = (
    *("model.attention", "train.micro_batch_size", "train.compile", "train.fast_head", "train.gradient_checkpointing"),
    *("train.processes", "train.strategy", "train.fsdp", "train.deepspeed", "train.time_limit_minutes"),
    *("checkpoint.pin", "log.profile_steps"),
)


def config_from_arguments(schema: type[Config], arguments: Sequence[str]) -> Config:
    return config_for_run(schema, *parse_arguments(schema, arguments))


def config_for_run(schema: type[Config], source: ConfigSource, flags: Mapping[str, Any] | None = None) -> Config:
    """Load a config. Defaults and presets improve, but a run and its branches go on with those that it began with."""
    preset = str(source) if is_preset(source) else None
    written = read_settings(schema, source)
    overrides = flag_settings(schema, flags)
    config = layered(schema, written, overrides)
    defaults, own = (written, {}) if preset else ({}, written)

    earlier = earlier_run(config, config.folder if config.out else None)
    saved = earlier.saved_run() if earlier else None
    if earlier and saved and not _is_of_other_command(saved, config):
        stored = _stored_defaults(earlier, saved, config, preset)
        if stored:
            defaults = {key: value for key, value in defaults.items() if not _may_be_stored(schema, key, value)}
            defaults |= {key: value for key, value in stored.items() if _may_be_stored(schema, key, value)}
        config = layered(schema, defaults, own, overrides)

    if earlier and config.train.branch_from and not (config.model.name or config.model.type):
        check_same_command(earlier, saved, config)
        inherited = _asked_for(schema, earlier) | {"out": None}
        if earlier.path != config.folder:
            inherited["checkpoint.pin"] = []
        config = layered(schema, defaults, inherited, own, overrides)

    config.defaults = Defaults(preset, defaults)
    return config


def config_of(schema: type[Config], location: Location, flags: Mapping[str, Any] | None = None) -> Config:
    """Load the config that the run at `location` was asked for, with `flags` on top."""
    chosen_anew = {f"train.{name}": "auto" for name in CHOSEN}  # they suited its training, perhaps on another machine
    return layered(schema, _asked_for(schema, location), chosen_anew, flag_settings(schema, flags))


def earlier_run(config: RunConfig, own: Path | None) -> Location | None:
    """Find the run in `own` once it has saved, so that a branch does not need its parent any more. Else the parent."""
    location = locate(own) if own else None
    if location and location.kind == "run" and location.run and location.run.has_saved():
        return location
    return locate(config.train.branch_from) if config.train.branch_from else None


def check_same_command(location: Location, saved: SavedRun | None, config: RunConfig) -> None:
    if saved and _is_of_other_command(saved, config):
        kind, command = ("fine-tuning", "finetune") if saved.is_finetuning else ("pretraining", "pretrain")
        raise UserError(
            f"{location.path} is a {kind} run, which only `{command}` can resume or branch. "
            "To start from its model, set model.name."
        )


def _is_of_other_command(saved: SavedRun, config: RunConfig) -> bool:
    return saved.is_finetuning == isinstance(config, PretrainConfig)


def _asked_for(schema: type, location: Location) -> Json:
    """Read a run's whole config. It may name code to run, so it comes from the file that people read and edit."""
    saved = location.saved_run()
    file = location.run.path / CONFIG_FILE if location.run else None
    if not (saved and saved.asked and file and file.is_file()):
        raise UserError(f"{location.path} has no {CONFIG_FILE} to take the run's settings from. Give a config.")
    return read_settings(schema, saved.asked if saved.preset == UNKNOWN_PRESET else file)  # `upgrade` has read it


def _stored_defaults(location: Location, saved: SavedRun, config: RunConfig, preset: str | None) -> Json:
    """Return what takes the place of the defaults and the preset. Empty if the run began with another preset."""
    if saved.preset == preset or (saved.preset == UNKNOWN_PRESET and not preset):
        return saved.defaults
    is_resumed = bool(config.out) and location.path == config.folder
    is_submitted = saved.preset is None and (location.path / "slurm").is_dir()
    if not (is_resumed and (saved.preset == UNKNOWN_PRESET or is_submitted)):
        return {}

    # Neither version 1 nor a job script says which preset it came from. The run's own settings stand in for it.
    schema = type(config)
    now = json.loads(json.dumps(flat_settings(config)))
    then = {key: value for key, value in saved.settings.items() if is_within(key, leaves(cast(Any, schema)))}
    then["phases"] = saved.asked.get("phases", [])  # with paths, not fingerprints
    differing = [key for key, value in then.items() if now.get(key, value) != value]
    if any(is_within(key, ["model.type", "model.config"]) for key in differing):
        return {}
    written = read_settings(schema, preset)
    kept = [key for key in differing if key in written and _may_be_stored(schema, key, then[key])]
    if kept:
        log.info(f"{location.path} goes on with its own {', '.join(kept)}, not those of the preset {preset}.")
    return then


def _may_be_stored(schema: type, key: str, value: object) -> bool:
    if is_within(key, (*NEVER_STORED, *PER_START)):
        return False
    for name, spec in leaves(schema).items():
        if spec.metadata.get("path") and is_within(key, [name]):  # a path, or code
            return value in spec.metadata.get("choices", ())
    return True
