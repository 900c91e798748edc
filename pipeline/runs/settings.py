"""The config of a run that may have begun: the command's own settings, over those that the run has stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from data_prep.common.errors import UserError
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
from pipeline.runs.locate import Location, locate
from pipeline.runs.saved_run import Json, SavedRun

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

    earlier = _earlier_run(config)
    saved = earlier.saved_run() if earlier else None
    if saved and not is_of_other_command(saved, config):
        stored = _stored_defaults(saved, config, preset)
        if stored:
            defaults = {key: value for key, value in defaults.items() if not _may_be_stored(schema, key, value)}
            defaults |= {key: value for key, value in stored.items() if _may_be_stored(schema, key, value)}
        config = layered(schema, defaults, own, overrides)

    if earlier and config.train.branch_from and not (config.model.name or config.model.type):
        if not saved or not saved.asked:
            raise UserError(f"No model is given, and {earlier.path} has no settings to take it from. Give a config.")
        if is_of_other_command(saved, config):
            raise UserError(f"{earlier.path} is {other_kind(saved)}.")
        inherited = read_settings(schema, saved.asked) | {"out": None}
        if earlier.path != config.folder:
            inherited["checkpoint.pin"] = []
        config = layered(schema, defaults, inherited, own, overrides)

    config.defaults = Defaults(preset, defaults)
    return config


def config_of(schema: type[Config], location: Location, flags: Mapping[str, Any] | None = None) -> Config:
    """Load the config that the run at `location` was asked for, with `flags` on top."""
    saved = location.saved_run()
    if not saved or not saved.asked:
        raise UserError(f"{location.path} has no stored settings. Name the out of a run that has started.")
    # These suited its training, perhaps on another machine.
    chosen_anew = {f"train.{name}": "auto" for name in ("compile", "fast_head", "precision", "micro_batch_size")}
    return layered(schema, read_settings(schema, saved.asked), chosen_anew, flag_settings(schema, flags))


def is_of_other_command(saved: SavedRun, config: RunConfig) -> bool:
    return saved.is_finetuning == isinstance(config, PretrainConfig)


def other_kind(saved: SavedRun) -> str:
    """Say why a command cannot go on with a run of the other command."""
    kind, command = ("fine-tuning", "finetune") if saved.is_finetuning else ("pretraining", "pretrain")
    return f"a {kind} run, which only `{command}` can resume or branch. To start from its model, set model.name"


def _earlier_run(config: RunConfig) -> Location | None:
    """Find the run itself once it has saved, so that a branch does not need its parent any more. Else the parent."""
    own = locate(config.out) if config.out else None
    if own and own.kind == "run" and own.run and own.run.has_saved():
        return own
    return locate(config.train.branch_from) if config.train.branch_from else None


def _stored_defaults(saved: SavedRun, config: RunConfig, preset: str | None) -> Json:
    """Return what takes the place of the defaults and the preset. Empty if the run began with another preset."""
    if saved.preset == preset:
        return saved.defaults
    if saved.preset or not saved.asked:
        return {}
    # Neither a job script nor version 1 says which preset it came from. The whole config stands in for it.
    asked = read_settings(type(config), saved.asked)
    shape = {
        key: value for key, value in flat_settings(config).items() if is_within(key, ["model.type", "model.config"])
    }
    is_same_model = all(asked.get(key, value) == value for key, value in shape.items())
    return asked if is_same_model else {}


def _may_be_stored(schema: type, key: str, value: object) -> bool:
    if is_within(key, (*NEVER_STORED, *PER_START)):
        return False
    for name, spec in leaves(schema).items():
        if spec.metadata.get("path") and is_within(key, [name]):  # a path, or code
            return value in spec.metadata.get("choices", ())
    return True
