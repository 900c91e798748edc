"""Load or create the model, on the host and in fp32, and make every change to it before an engine places it."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.batch import Tensors
from pipeline.config import GivenModel, ModelConfig, Plugin
from pipeline.config.families import Family
from pipeline.model.adapting.partial_training import (
    announce_training,
    check_restrictions,
    digests,
    is_restricted,
    restrict_training,
)
from pipeline.model.architecture import auto_class, explained
from pipeline.model.fast.kernels import forget_hub_kernels
from pipeline.model.inputs import fit_inputs
from pipeline.model.loading.adapter_folder import ADAPTER_CONFIG, is_adapter
from pipeline.model.loading.adapter_loading import load_adapted
from pipeline.model.loading.pretrained import Origin, load_pretrained, loading_options
from pipeline.system.parameters import stock_name


@dataclass(frozen=True)
class ModelSpec:
    """All that a model is built from."""

    config: ModelConfig
    architecture: PreTrainedConfig
    family: Family
    tokenizer: PreTrainedTokenizerBase
    has_corpus_tokenizer: bool = False
    """Whether the tokenizer came with the data, and so may not be the model's."""
    generation: GenerationConfig | None = None
    """In place of the model's own."""

    @property
    def is_stock(self) -> bool:
        """Whether transformers alone can build it."""
        return not (isinstance(self.config, GivenModel) or self.config.transform)

    @property
    def is_continued(self) -> bool:
        return isinstance(self.config, GivenModel) or bool(self.config.name and not self.config.from_scratch)


def build_model(spec: ModelSpec, weights: Tensors | None = None) -> tuple[PreTrainedModel, Origin]:
    """The model to train. `weights` are those of a checkpoint.

    This is the one place where a model is changed. A resume builds it in the same way, from the untransformed config.
    """
    check_restrictions(spec.config)
    if weights is None:
        model, origin, new = _first_model(spec)
        if is_restricted(spec.config):
            announce_training(restrict_training(model, spec.config), spec.config, new)
        return model, origin

    names = {name: stock_name(name) if spec.config.lora.rank else name for name in weights}
    model, origin = _saved_model(spec, {stock: weights[name] for name, stock in names.items() if stock})
    restrict_training(model, spec.config)
    if spec.config.lora.rank:
        _check_fit(model, weights)
        model.load_state_dict({name: weights[name] for name, stock in names.items() if not stock}, strict=False)
    return model, origin


def _first_model(spec: ModelSpec) -> tuple[PreTrainedModel, Origin, set[str]]:
    """The model before step 1, and the names of those of a continued model's weights that it has not learnt."""
    config = spec.config
    unused: Tensors = {}
    new: set[str] = set()
    if spec.is_continued and not isinstance(config, GivenModel):
        load = load_adapted if is_adapter(config.name) else load_pretrained
        model, unused, new = load(config, spec.architecture, spec.family)
    else:
        model = _new_model(spec)
    if config.lora.rank and not spec.is_continued:
        log.warning("model.lora is for a trained model. The random weights of this new one stay as they are.")

    is_watched = spec.is_continued and is_restricted(config)
    loaded = digests(model) if is_watched else {}
    tokenizer = fit_inputs(model, config, spec.tokenizer, spec.has_corpus_tokenizer and spec.is_continued)
    fitted = digests(model) if is_watched else {}
    model, origin = _finished(model, spec, tokenizer)
    final = digests(model) if is_watched and config.transform else fitted

    new |= {name for name, digest in fitted.items() if digest != loaded.get(name)} | (final.keys() - fitted.keys())
    named = dict(model.named_parameters(remove_duplicate=False))
    new &= named.keys()  # a transform may have removed some
    differing = new | {name for name, digest in final.items() if digest != loaded.get(name)}
    to_learn = {name for name in new if named[name].requires_grad}  # not a sinusoidal table, say
    return model, replace(origin, tensors=unused, differing=differing), to_learn


def _saved_model(spec: ModelSpec, weights: Tensors) -> tuple[PreTrainedModel, Origin]:
    if spec.is_stock:
        model = stock_model(spec.architecture, spec.family, spec.config, weights)
        if spec.generation:
            model.generation_config = spec.generation
        return model, Origin(spec.tokenizer, model.config)
    model = _new_model(spec)
    model, origin = _finished(model, spec, fit_inputs(model, spec.config, spec.tokenizer, False))
    _load_weights(model, weights)
    return model, origin


def _finished(
    model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> tuple[PreTrainedModel, Origin]:
    if spec.generation:
        model.generation_config = spec.generation
    origin = Origin(tokenizer, copy.deepcopy(model.config))
    if spec.config.transform:
        model = _transformed(model, Plugin.of(spec.config.transform))
    forget_hub_kernels(model)
    return model, origin


def stock_model(
    architecture: PreTrainedConfig, family: Family, config: ModelConfig, weights: Tensors
) -> PreTrainedModel:
    """Straight from these weights, without the time that random ones would take."""
    options = loading_options(config)
    with explained("load the checkpoint's weights"):
        if type(architecture) in auto_class(family)._model_mapping:
            model_class = auto_class(family)._model_mapping[type(architecture)]
        else:
            model_class = type(auto_class(family).from_config(architecture, **options))
        model, report = model_class.from_pretrained(
            None, config=architecture, state_dict=weights, output_loading_info=True, **options
        )
    own = model.state_dict()
    if missing := [name for name in report["missing_keys"] if own[name].numel()]:  # an empty tensor is not saved
        raise UserError(f"The checkpoint lacks {min(missing)}, which this model needs.")
    return model


def differing_tensors(model: PreTrainedModel, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The names that only one of the two has, or with another shape. A tied weight need come only once."""
    own = model.state_dict(keep_vars=True)
    given = {id(own[name]) for name in shapes if name in own}
    missing = [name for name, tensor in own.items() if id(tensor) not in given and tensor.numel()]
    return sorted(missing + [name for name, shape in shapes.items() if name not in own or own[name].shape != shape])


def _check_fit(model: PreTrainedModel, weights: Tensors) -> None:
    if differing := differing_tensors(model, {name: tensor.shape for name, tensor in weights.items()}):
        raise UserError(
            f"The checkpoint and the model differ in {len(differing)} tensors, such as {differing[0]}. "
            "Give the model, or the model.transform, that the run began with."
        )


def _load_weights(model: PreTrainedModel, weights: Tensors) -> None:
    _check_fit(model, weights)
    seen = set()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in weights and parameter in seen:  # a tied weight is saved once, so this one was not tied
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(parameter.clone(), parameter.requires_grad))
        elif name in weights:
            seen.add(parameter)
    model.load_state_dict(weights, strict=False)


def _transformed(model: PreTrainedModel, transform: Plugin) -> PreTrainedModel:
    function = load_user_code(transform.name)
    with blame(transform.name):
        model = function(model, **transform.args)
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"{name_of(transform.name)} must return the transformers model, not {type(model).__name__}.")
    return model


def _new_model(spec: ModelSpec) -> PreTrainedModel:
    if isinstance(spec.config, GivenModel):
        return copy.deepcopy(spec.config.module).to("cpu", torch.float32)  # the caller's stays as it is
    architecture = copy.deepcopy(spec.architecture)  # the model keeps it, and a transform may change it
    with explained(f"build this {architecture.model_type} model"):
        model = auto_class(spec.family).from_config(architecture, **loading_options(spec.config))
    final_norm = getattr(getattr(model, "decoder", None), "final_layer_norm", None)
    if spec.family.is_encoder_decoder and final_norm is not None and hasattr(architecture, "initializer_factor"):
        # T5's output layer has unit variance, so a stock start is confidently wrong, far above log(vocabulary).
        scaled = getattr(architecture, "scale_decoder_outputs", architecture.tie_word_embeddings)
        final_norm.weight.data.fill_(0.25 if scaled else 0.25 * architecture.d_model**-0.5)
    return model


def model_fingerprint(config: ModelConfig) -> str | None:
    """Recognises a model object, or a folder that has been moved, by samples of its weights."""
    digest = xxhash.xxh3_64()
    if isinstance(config, GivenModel):
        for tensor in config.module.state_dict().values():
            digest.update(tensor.flatten()[:: max(1, tensor.numel() // 64)].float().cpu().numpy().tobytes())
        return digest.hexdigest()
    folder = Path(config.name or "")
    settings = folder / (ADAPTER_CONFIG if is_adapter(config.name) else "config.json")
    if not config.name or not settings.is_file():
        return None
    digest.update(settings.read_bytes())
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(2**16))
    return digest.hexdigest()
