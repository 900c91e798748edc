"""From a checkpoint to a stock model, and what must be put by and tried at the start for that."""

import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    modeling_utils,
)
from transformers.dynamic_module_utils import custom_object_save

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.tokenizing.loading import save_tokenizer
from pipeline.batch import Tensors
from pipeline.config import GivenModel, LoraConfig, ModelConfig
from pipeline.config.families import FAMILIES, Family
from pipeline.model.adapting.vocabulary import has_own_head, source_of
from pipeline.model.architecture import (
    auto_class,
    explained,
    first_position,
    key_that_loads_code,
    load_architecture,
    position_limit,
)
from pipeline.model.build import ModelSpec, build_model, stock_model
from pipeline.model.fast.kernels import replaced, without_hub_kernels
from pipeline.model.loading.adapter_folder import lineage
from pipeline.model.loading.pretrained import Origin, card_metadata, companion_files
from pipeline.runs.adapter import ADAPTER, describe_adapter, write_adapter
from pipeline.runs.card import model_card
from pipeline.runs.checkpoint import COMPANIONS, GENERATION_CONFIG, UNTRANSFORMED_CONFIG, Checkpoint
from pipeline.runs.tensors import CARRIED, TensorReader
from pipeline.runs.weights import ExportedWeights
from pipeline.system.hardware import DTYPES
from pipeline.system.parameters import stock_name
from pipeline.training.saver import Carried, write_files
from pipeline.training.task import Task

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


def exportable_model(task: Task, checkpoint: Checkpoint | None, trains: bool) -> tuple[PreTrainedModel, Carried]:
    """The model as the run finds it, and what its checkpoints carry. One that could not be exported is refused."""
    spec = task.model
    if not trains:  # an evaluation's config need not repeat how the model was trained
        settings = checkpoint.state["record"]["settings"] if checkpoint else {}
        spec = replace(spec, config=_restricted_as(spec.config, settings))
    if checkpoint:
        reader = TensorReader(checkpoint.tensor_files)
        architecture = base_architecture(checkpoint.path, spec.config)
        spec = replace(spec, architecture=architecture, generation=saved_generation(checkpoint.path))
        model, _ = build_model(spec, reader.weights())
        return model, Carried(checkpoint.lasting_files(), reader.weights(CARRIED), checkpoint.state.get("origin", {}))

    model, origin = build_model(spec)
    if not trains:
        return model, Carried({}, {}, {})
    if spec.has_corpus_tokenizer and (positions := position_limit(model.config)):
        own = max(origin.tokenizer.model_max_length, task.shape.longest) if spec.is_continued else positions
        origin.tokenizer.model_max_length = min(own, positions - first_position(model))
    with tempfile.TemporaryDirectory() as place, explained(f"export this {model.config.model_type} model"):
        files = _lasting_files(model, spec, origin, Path(place))
        if spec.is_stock:
            _rehearse(model, spec, Path(place))
    source = source_of(spec.config) if spec.is_continued else None
    if source and spec.has_corpus_tokenizer and (companions := companion_files(source)):
        files[COMPANIONS] = _zipped(companions)
    facts = {"metadata": card_metadata(lineage(spec.config.name or source)[-1]) if source else {}}
    if spec.config.lora.rank:
        facts["lora"] = describe_adapter(model, spec, origin.differing)
    return model, Carried(files, origin.tensors, facts)


def _restricted_as(config: ModelConfig, settings: dict[str, Any]) -> ModelConfig:
    """With the model.freeze and model.lora of a record's `settings`."""
    lora = {key.removeprefix("model.lora."): value for key, value in settings.items() if key.startswith("model.lora.")}
    return replace(config, freeze=settings.get("model.freeze", []), lora=LoraConfig(**lora))


def _lasting_files(model: PreTrainedModel, spec: ModelSpec, origin: Origin, folder: Path) -> dict[str, bytes]:
    """Made once, because saving a tokenizer and checking that it loads again can take seconds."""
    model.config.save_pretrained(folder)
    if spec.config.transform:
        origin.untransformed.to_json_file(folder / UNTRANSFORMED_CONFIG)
    for kind in filter(_is_remote_code, type(model).__mro__):
        custom_object_save(kind, folder)
    if _is_remote_code(type(origin.tokenizer)):  # save_tokenizer runs no such code, and so could not check it
        origin.tokenizer.save_pretrained(folder)
    else:
        _save_beside_config(origin.tokenizer, model.config, folder)
    paths = [path for path in folder.rglob("*") if path.is_file() and path != folder / "config.json"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _save_beside_config(tokenizer: PreTrainedTokenizerBase, architecture: PreTrainedConfig, folder: Path) -> None:
    try:
        save_tokenizer(tokenizer, folder)
    except UserError:
        # For a few types, such as qwen2, AutoTokenizer imposes its own class whatever the tokenizer's files say.
        (folder / "config.json").unlink()
        save_tokenizer(tokenizer, folder)
        architecture.save_pretrained(folder)
        log.warning(
            f"beside a {architecture.model_type} config, AutoTokenizer gives other ids than this tokenizer. "
            f"Load the export's with {type(tokenizer).__name__}.from_pretrained, or choose another model type."
        )


def _is_remote_code(kind: type) -> bool:
    return kind.__module__.startswith("transformers_modules")


def _rehearse(model: PreTrainedModel, spec: ModelSpec, folder: Path) -> None:
    """The export, with all but the weights' bytes. Memory that is never written to costs nothing."""
    saved = model.state_dict().keys()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    blank = {name: torch.empty_like(tensor) for name, tensor in tensors if name in saved and tensor.numel()}
    if spec.config.lora.rank:
        blank = {stock: tensor for name, tensor in blank.items() if (stock := stock_name(name))}
    try:
        with torch.random.fork_rng(devices=[]):
            twin = _exported_model(folder, spec.family, blank, spec.config.trust_remote_code)
    except UserError as error:
        kind = model.config.model_type
        raise UserError(f"This {kind} model could not be exported, so it is not trained. {error}") from error
    with replaced(modeling_utils, "safe_save_file", lambda *_, **__: None):
        twin.save_pretrained(folder, state_dict={name: each.to("meta") for name, each in twin.state_dict().items()})


def _zipped(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # undated, so that equal runs write equal files
    return content.getvalue()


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
    files = checkpoint.lasting_files()
    companions = files.pop(COMPANIONS, None)
    draft = durable.unfinished(to)
    shutil.rmtree(draft, ignore_errors=True)
    settings = checkpoint.state["record"]["settings"]
    with durable.writing(to):
        if settings.get("model.transform") or settings.get("model.object"):
            _write_as_trained(checkpoint, weights, carried, draft)
        else:
            family = FAMILIES[checkpoint.state["family"]]
            model = _exported_model(checkpoint.path, family, weights, trust_remote_code)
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


def _exported_model(folder: Path, family: Family, weights: Tensors, trust_remote_code: bool) -> PreTrainedModel:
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
    merged = _restricted_as(config, {})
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
    if checkpoint.state["record"]["settings"].get("model.transform"):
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
