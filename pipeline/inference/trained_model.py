"""A language model to use, not to train: from the Hub, a folder, a run or a checkpoint."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.notices import log, only_notices
from data_prep.tokenizing.loading import has_vocabulary
from pipeline.config import ModelConfig, TrainConfig
from pipeline.launch.processes import Processes
from pipeline.launch.ranks import own_place
from pipeline.model.architecture import explained, family_of, load_architecture
from pipeline.model.build import ModelSpec
from pipeline.model.loading.adapter_folder import is_adapter, tokenizer_place
from pipeline.model.loading.adapter_loading import load_adapted
from pipeline.model.loading.pretrained import listed, load_pretrained
from pipeline.runs.checkpoint import UNTRANSFORMED_CONFIG
from pipeline.runs.export import export, load_export
from pipeline.runs.locate import locate
from pipeline.system.hardware import device_name, tune
from pipeline.system.notices import quieten_libraries

CPU_BATCH_TOKENS = 2048
GPU_BATCH_TOKENS = 16384


@dataclass(frozen=True)
class TrainedModel:
    model: PreTrainedModel
    """In fp32 and evaluation mode, on the GPU if there is one."""
    spec: ModelSpec
    settings: dict[str, Any]
    """Those recorded by the run that it comes from, if any."""

    @property
    def batch_tokens(self) -> int:
        return CPU_BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS


def load_trained(config: ModelConfig) -> TrainedModel:
    """A run stands for its exported model or, until it is finished, for its newest checkpoint."""
    if own_place().count > 1:
        raise UserError("This command uses one process. Start it without a launcher, once for each part of the input.")
    quieten_libraries()
    name = str(config.name)
    location = locate(name)
    run = location.run
    saved = location.saved_run()
    with tempfile.TemporaryDirectory() as scratch:
        if location.kind == "run" and run and run.is_finished() and not run.missing_from_model():
            folder = shown = str(run.model)
        elif location.kind in ("run", "checkpoint"):
            checkpoint = location.checkpoint()
            shown = str(checkpoint.path)
            folder = str(Path(scratch, "model"))
            export(checkpoint, Path(folder), trust_remote_code=config.trust_remote_code)
        else:
            folder = shown = str(location.path) if location.path.exists() else name
        model, spec = _load(replace(config, name=folder), shown)

    device = Processes.join(TrainConfig.timeout_minutes).device
    if device.type == "cpu":  # on a GPU it would trade digits for speed
        tune(device)
    log.info(f"{shown}: {type(model).__name__}, device {device_name(device)}, precision fp32")
    return TrainedModel(model.to(device).eval(), spec, saved.settings if saved else {})


def _load(config: ModelConfig, shown: str) -> tuple[PreTrainedModel, ModelSpec]:
    name = str(config.name)
    if Path(name, UNTRANSFORMED_CONFIG).exists() != bool(config.transform):
        state = "without a model.transform. Drop that" if config.transform else "with a model.transform. Give the same"
        raise UserError(f"{shown} was trained {state}.")
    architecture = load_architecture(config)
    family = family_of(architecture, config, None)
    with explained(f"load the tokenizer of '{shown}'"):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_place(name), trust_remote_code=config.trust_remote_code)
    if not has_vocabulary(tokenizer):
        raise UserError(f"'{shown}' holds no tokenizer. Save the model's tokenizer beside it.")
    spec = ModelSpec(config, architecture, family, tokenizer)
    if config.transform:
        return load_export(Path(name), family.name, config), spec
    with only_notices(lambda _: False):  # the notices are about training and exporting
        model, _, untrained = (load_adapted if is_adapter(name) else load_pretrained)(config, architecture, family)
    if untrained:
        raise UserError(
            f"'{shown}' is not a whole language model, so its scores would be random. It lacks {listed(untrained)}. "
            "Give the model from before fine-tuning."
        )
    return model, spec
