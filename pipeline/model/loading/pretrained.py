"""Load a model to continue, and account for all that it comes with: each tensor is used, carried or named."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers
import yaml
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.batch import Tensors
from pipeline.config import ModelConfig
from pipeline.config.families import Family
from pipeline.model.architecture import as_stored, auto_class, explained, skeleton, text_part
from pipeline.model.fast.kernels import replaced
from pipeline.model.loading.adapter_folder import lineage

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
INHERITED_METADATA = ("license", "license_name", "license_link", "language")


@dataclass
class Origin:
    """What the export needs besides the model that is trained."""

    tokenizer: PreTrainedTokenizerBase
    untransformed: PreTrainedConfig
    """The model's config from before model.transform."""
    tensors: Tensors = field(default_factory=dict)
    """Those of model.name that training has no use for, such as a pooler."""
    differing: set[str] = field(default_factory=set)
    """With model.lora: the weights that are not as in model.name, even before training."""


def loading_options(config: ModelConfig) -> dict[str, Any]:
    # fp32 even from a bf16 checkpoint, where small updates would round away.
    attention = None if config.attention == "auto" else config.attention
    return {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": config.trust_remote_code}


def load_pretrained(
    config: ModelConfig, architecture: PreTrainedConfig, family: Family
) -> tuple[PreTrainedModel, Tensors, set[str]]:
    """The model, the tensors to carry to its export, and the names of those that start random."""
    name = str(config.name)
    architecture = as_stored(architecture, config)
    options = loading_options(config) | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    # transformers keeps quiet about some of the tensors that it drops or makes up.
    unfiltered = replaced(PreTrainedModel, "_adjust_missing_and_unexpected_keys", lambda *_: None)
    with explained(f"load the weights of '{name}'"), unfiltered:
        whole = AutoConfig.from_pretrained(name, trust_remote_code=config.trust_remote_code)
        if text_part(whole) is whole:
            model, report = auto_class(family).from_pretrained(name, config=architecture, **options)
        else:
            model, report = _load_text_part(config, whole, skeleton(architecture, family, config), options)
    return model, *account_for(model, report, config, family)


def account_for(
    model: PreTrainedModel, report: dict[str, Any], config: ModelConfig, family: Family
) -> tuple[Tensors, set[str]]:
    """From transformers' loading report, the tensors to carry and the names of those that start random."""
    name = str(config.name)
    new = _check_new_tensors(model, report, config, family)

    # Old checkpoints store buffers that the model now computes.
    computed = {key.rpartition(".")[2] for key, _ in model.named_buffers()}
    unused = {key for key in report["unexpected_keys"] if key.rpartition(".")[2] not in computed}
    carried = _parts_to_carry(name, model, unused) if family.is_language_model else {}
    if config.vocabulary == "transfer":  # another head's rows would be those of the old tokens
        carried = {key: tensor for key, tensor in carried.items() if model.config.vocab_size not in tensor.shape}
    if carried:
        log.info(f"Not trained, and carried to the export as they are: {listed(carried)}.")
    if left := {key for key in unused if not carried.keys() & {key, f"{model.base_model_prefix}.{key}"}}:
        log.info(f"Not used by {type(model).__name__}, and left out of the export: {listed(left)}.")
    return carried, new


def _load_text_part(
    config: ModelConfig, architecture: PreTrainedConfig, text: PreTrainedModel, options: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Through the multimodal class, which alone knows where its text model's tensors are stored."""
    name = config.name
    whole_class = getattr(transformers, (architecture.architectures or [""])[0], transformers.AutoModelForMultimodalLM)
    whole, report = whole_class.from_pretrained(name, **options)
    tensors = whole.state_dict(keep_vars=True)
    random = {id(tensors[key]) for key in (*report["missing_keys"], *(each[0] for each in report["mismatched_keys"]))}
    weights = whole.get_decoder().base_model.state_dict(prefix=f"{text.base_model_prefix}.", keep_vars=True)
    for place, module in text.named_modules():
        if module is text.get_output_embeddings() and whole.get_output_embeddings() is not None:
            weights |= whole.get_output_embeddings().state_dict(prefix=f"{place}.", keep_vars=True)

    taken = {id(tensor) for tensor in weights.values()}
    others = {".".join(key.split(".")[:2]) for key, tensor in tensors.items() if id(tensor) not in taken}
    others |= set(report["unexpected_keys"])
    log.info(f"Only the text model of '{name}' is trained and exported. Left out: {listed(others)}.")
    loaded = {key: tensor.detach() for key, tensor in weights.items() if id(tensor) not in random}
    model, report = type(text).from_pretrained(None, config=text.config, state_dict=loaded, **options)
    if model.can_generate() and whole.can_generate():
        model.generation_config = whole.generation_config
    if not config.config and all(each.get_output_embeddings() is not None for each in (model, whole)):
        ids = torch.arange(10, 18)[None]
        with torch.no_grad():
            ours, theirs = (each(input_ids=ids).logits for each in (model, whole))
        if ours.shape != theirs.shape or (ours - theirs).norm() > 1e-3 * theirs.norm():
            raise UserError(f"On its own, the text model of '{name}' predicts other tokens. Choose another model.")
    return model, report


def _check_new_tensors(model: PreTrainedModel, report: dict[str, Any], config: ModelConfig, family: Family) -> set[str]:
    """Name those that start random, and refuse if that is the model itself."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    in_base = set(model.base_model.parameters()) - set(_own_head(model))
    body = {key for key, each in parameters.items() if each in in_base and "pooler" not in key}
    mismatched = {entry[0] for entry in report["mismatched_keys"]}
    if reshaped := mismatched if family.is_language_model else mismatched & body:  # a new classifier is the point
        raise UserError(
            f"model.config gives {min(reshaped)} another shape than it has in '{config.name}'. "
            "Drop that override, or set model.from_scratch=true."
        )
    new = {key for key in {*report["missing_keys"], *mismatched} if key in parameters and parameters[key].numel()}
    has_new_embeddings = any(parameters[key] is getattr(model.get_input_embeddings(), "weight", None) for key in new)
    most = 0.9 if config.config else 0.5  # an override may add layers
    if has_new_embeddings or len(new & body) > most * len(body):
        wanted = next(key for key in parameters if key in new)
        strays = sorted(report["unexpected_keys"])
        stray = next((key for key in strays if key.endswith(wanted.partition(".")[2])), strays[0] if strays else None)
        raise UserError(
            f"'{config.name}' has no weights for {len(new & body)} of the {len(body)} tensors in the body of "
            f"{type(model).__name__}, so it would start random. It lacks {wanted}"
            + (f", and has {stray}" if stray else "")
            + ". Save the unwrapped, uncompiled model with save_pretrained, or set model.from_scratch=true."
        )
    if new & body or (new and family.is_language_model):
        what = f"weights for {len(new)} tensors" if new & body else "language-model head"
        log.warning(f"'{config.name}' has no {what}. These start untrained: {listed(new)}.")
    elif new:
        log.info(f"These start untrained: {listed(new)}.")
    return new


def _own_head(model: PreTrainedModel) -> list[nn.Parameter]:
    """For a model such as T5, which is its own base model."""
    head = model.get_output_embeddings()
    return list(head.parameters()) if head is not None and model.base_model is model else []


def _parts_to_carry(name: str, model: PreTrainedModel, unused: Collection[str]) -> Tensors:
    """Not what lies within the repeated layers: that is an old buffer, or what model.config has cut away."""
    prefix = f"{model.base_model_prefix}."
    stacks = [place for place, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    within = tuple(f"{spelt}." for place in stacks for spelt in (place, place.removeprefix(prefix)))
    if not (wanted := {key for key in unused if not key.startswith(within)}):
        return {}
    found: Tensors = {}
    names: list[str] = []
    for path in weight_files(name):
        if path.endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                stored = file.keys()
                found |= {key: file.get_tensor(key).clone() for key in wanted.intersection(stored)}
        else:
            stored = load_state_dict(path)
            found |= {key: stored[key].clone() for key in wanted.intersection(stored)}
        names += stored
    # A base model's own checkpoint has no prefix, and the export, which has a head, needs one.
    is_bare = model.base_model is not model and not any(key.startswith(prefix) for key in names)
    return {prefix * is_bare + key: each for key, each in sorted(found.items()) if each.float().isfinite().all()}


def listed(names: Iterable[str]) -> str:
    """Every name, with those that differ only in a layer's number as one: `h.{0-11}.attn.bias`."""
    numbers = defaultdict(list)
    for name in sorted(names):
        match = re.fullmatch(r"(.*?\.)(\d+)(\..*)", name)
        before, number, after = match.groups() if match else (name, "0", "")
        numbers[before, after].append(int(number))
    entries = []
    for (before, after), found in numbers.items():
        found.sort()
        is_run = len(found) > 2 and found[-1] - found[0] == len(found) - 1
        middle = f"{found[0]}-{found[-1]}" if is_run else ",".join(map(str, found))
        entries.append(before + ("" if not after else middle if len(found) == 1 else f"{{{middle}}}") + after)
    return ", ".join(entries)


def weight_files(name: str) -> list[str]:
    """Those that from_pretrained would choose, and no other format's. A Hub model's are fetched."""
    name = lineage(name)[-1]
    for file in WEIGHT_FILES:
        with explained(f"fetch {file} of '{name}'"):
            if found := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
                if not file.endswith(".json"):
                    return [found]
                shards = json.loads(Path(found).read_bytes())["weight_map"].values()
                return [cached_file(name, shard) for shard in sorted({*shards})]
    return []


def companion_files(name: str) -> dict[str, bytes]:
    """What makes the model a sentence-transformers one, by path."""
    if not (modules := _read(name, "modules.json")):
        return {}
    with explained(f"read modules.json of '{name}'"):
        folders = [PurePosixPath(module["path"]) for module in json.loads(modules)]
    inside = [folder for folder in folders if folder.parts and not folder.is_absolute() and ".." not in folder.parts]
    paths = [*SENTENCE_FILES, *(str(folder / file) for folder in inside for file in MODULE_FILES)]
    files = {path: content for path in paths if (content := _read(name, path))}
    log.info(f"Carried to the export as they are: {', '.join(files)}.")
    return files


def card_metadata(name: str) -> dict[str, Any]:
    """The licence and language, where the model's card states them."""
    text = (_read(name, "README.md") or b"").decode("utf-8-sig", errors="replace")
    if not (header := re.match(r"\s*---\r?\n(.*?)\n---", text, re.DOTALL)):
        return {}
    try:
        stated = yaml.load(header[1], yaml.BaseLoader)  # all text, or Norwegian's `no` would be False
    except yaml.YAMLError:
        return {}
    entries = {key: stated.get(key) for key in INHERITED_METADATA} if isinstance(stated, dict) else {}
    return {key: value for key, value in entries.items() if value and all(isinstance(each, str) for each in value)}


def _read(name: str, file: str) -> bytes | None:
    try:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):  # out of reach, and not in the cache
        return None
    return Path(path).read_bytes() if path else None
