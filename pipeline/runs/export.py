"""From a checkpoint to a stock model."""

import io
import json
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.batch import Tensors
from pipeline.config import GivenModel, LoraConfig, ModelConfig
from pipeline.config.families import FAMILIES, Family
from pipeline.model.adapting.vocabulary import has_own_head
from pipeline.model.architecture import (
    auto_class,
    explained,
    key_that_loads_code,
    load_architecture,
)
from pipeline.model.build import ModelSpec, build_model, stock_model
from pipeline.model.fast.kernels import without_hub_kernels
from pipeline.runs.adapter import ADAPTER, write_adapter
from pipeline.runs.card import model_card
from pipeline.runs.checkpoint import COMPANIONS, GENERATION_CONFIG, UNTRANSFORMED_CONFIG, Checkpoint
from pipeline.runs.weights import ExportedWeights
from pipeline.system.hardware import DTYPES

WEIGHTS_FILE = "model.safetensors"


def base_architecture(folder: Path, config: ModelConfig) -> PreTrainedConfig:
    """That of a checkpoint or an export, from before any model.transform."""
    if isinstance(config, GivenModel):
        return load_architecture(config)
    architecture = _architecture(folder, config)
    if not (file := folder / UNTRANSFORMED_CONFIG).exists():
        return architecture
    return type(architecture).from_dict(_harmless_settings(file), name_or_path=str(folder))


def saved_generation(folder: Path) -> GenerationConfig | None:
    return GenerationConfig.from_pretrained(folder) if (folder / GENERATION_CONFIG).exists() else None


def restricted_as(config: ModelConfig, settings: dict[str, Any]) -> ModelConfig:
    """Give the config the model.freeze and model.lora of a saved run's `settings`."""
    lora = {key.removeprefix("model.lora."): value for key, value in settings.items() if key.startswith("model.lora.")}
    return replace(config, freeze=settings.get("model.freeze", []), lora=LoraConfig(**lora))


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def export(
    checkpoint: Checkpoint,
    to: Path,
    dtype: str = "fp32",
    trust_remote_code: bool = False,
    earlier: Sequence[Checkpoint] = (),
) -> None:
    """With `earlier` checkpoints of the same run, the weights are the mean of them all."""
    checkpoints = [*earlier, checkpoint]
    source = ExportedWeights(checkpoints, dtype)
    weights = source.model()
    carried = source.carried()
    files = checkpoint.constant_files()
    companions = files.pop(COMPANIONS, None)
    draft = durable.unfinished(to)
    shutil.rmtree(draft, ignore_errors=True)
    settings = checkpoint.state.run.settings
    with durable.writing(to):
        if settings.get("model.transform") or settings.get("model.object"):
            _write_as_trained(checkpoint, weights, carried, draft)
        else:
            family = FAMILIES[checkpoint.state.family]
            model = exported_model(checkpoint.path, family, weights, trust_remote_code)
            model.to(DTYPES[dtype]).save_pretrained(draft, state_dict=carried | model.state_dict())
            _declare_own_head(model, draft)
        if (checkpoint.path / GENERATION_CONFIG).exists():
            files[GENERATION_CONFIG] = (checkpoint.path / GENERATION_CONFIG).read_bytes()
        if companions:
            zipfile.ZipFile(io.BytesIO(companions)).extractall(draft)
        write_files(files, draft)
        if source.lora:
            write_adapter(source.lora["settings"], source.adapter(), len(checkpoints), draft)
            write_files(files, draft / ADAPTER)  # its tokenizer may not be the base model's
        averaged = [each.step for each in checkpoints] if earlier else []
        (draft / "README.md").write_text(model_card(checkpoint.state, averaged), "utf-8")
        durable.commit(to)


def exported_model(folder: Path, family: Family, weights: Tensors, trust_remote_code: bool) -> PreTrainedModel:
    config = ModelConfig(
        attention="eager", trust_remote_code=trust_remote_code
    )  # nothing stored decides what code runs
    model = stock_model(_architecture(folder, config), family, config, weights)
    if model.can_generate():
        # The real one is copied as a file: transformers loads settings that it refuses to save.
        model.generation_config = GenerationConfig()
    return model


def _declare_own_head(model: PreTrainedModel, folder: Path) -> None:
    """T5's config class forgets `tie_word_embeddings: false`, without which other programs drop the head."""
    if has_own_head(model):
        settings = json.loads((folder / "config.json").read_bytes()) | {"tie_word_embeddings": False}
        if type(model.config).from_dict(dict(settings)).tie_word_embeddings:
            (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def load_export(folder: Path, family: str, config: ModelConfig) -> PreTrainedModel:
    trust = config.trust_remote_code
    if not (config.transform or isinstance(config, GivenModel)):
        with without_hub_kernels():
            return auto_class(FAMILIES[family]).from_pretrained(folder, trust_remote_code=trust)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    architecture = base_architecture(folder, config)
    merged = restricted_as(config, {})
    spec = ModelSpec(merged, architecture, FAMILIES[family], tokenizer, generation=saved_generation(folder))
    with safe_open(folder / WEIGHTS_FILE, framework="pt") as file:
        carried = json.loads(file.metadata().get("carried", "[]"))
    weights = {name: tensor for name, tensor in load_file(folder / WEIGHTS_FILE).items() if name not in carried}
    return build_model(spec, weights)[0].eval()


def _write_as_trained(checkpoint: Checkpoint, weights: Tensors, carried: Tensors, folder: Path) -> None:
    """The user's code has shaped this model, so a stock class might drop some of its tensors."""
    folder.mkdir(parents=True)
    untrained = json.dumps(sorted(carried.keys() - weights.keys()))
    save_file(carried | weights, folder / WEIGHTS_FILE, {"format": "pt"} | ({"carried": untrained} if carried else {}))
    shutil.copyfile(checkpoint.path / "config.json", folder / "config.json")
    if checkpoint.state.run.settings.get("model.transform"):
        log.info(
            "The export holds every trained tensor, but from_pretrained builds the model without model.transform. "
            "result.load_model() builds it with."
        )


def _architecture(folder: Path, config: ModelConfig) -> PreTrainedConfig:
    _harmless_settings(folder / "config.json")
    with explained(f"load {folder}"):
        return AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)


def _harmless_settings(file: Path) -> dict:
    with explained(f"load {file.parent}"):
        settings = json.loads(file.read_bytes())
    if named := key_that_loads_code(settings):
        raise UserError(f"{file.parent} asks for code to be loaded ({named}), so it is refused.")
    return settings
