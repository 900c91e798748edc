"""Load or create the model, on the host and in fp32, and make every change to it before an engine places it."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from data_prep.common.errors import UserError
from data_prep.common.user_code import blame, load_user_code, name_of
from data_prep.tokenizing.special import id_count
from pipeline.batch import Tensors
from pipeline.config import GivenModel, ModelConfig, Plugin
from pipeline.config.families import Family
from pipeline.model.adapting.partial_training import (
    announce_training,
    check_restrictions,
    digests,
    is_restricted,
    joint_digest,
    restrict_training,
)
from pipeline.model.adapting.positions import lengthen
from pipeline.model.adapting.reshaping import restore_rounded_buffers
from pipeline.model.adapting.transfer import take_vocabulary, transfer
from pipeline.model.adapting.vocabulary import check_tokenizer, follow_end_token, grow_embeddings, own_tokenizer
from pipeline.model.architecture import auto_class, explained, is_continued
from pipeline.model.family import set_direction
from pipeline.model.fast.kernels import forget_hub_kernels
from pipeline.model.fast.self_check import SelfCheck
from pipeline.model.heads import MakeHeads, add_heads, is_head
from pipeline.model.loading.adapter_folder import ADAPTER_CONFIG, is_adapter
from pipeline.model.loading.adapter_loading import load_adapted
from pipeline.model.loading.pretrained import NewWeights, Origin, load_pretrained, loading_options
from pipeline.model.scorer import Scoring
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
    has_legacy_rules: bool = False
    """Whether the run goes on as release 0.1.0 began it: all weights of two dimensions decay, routing biases stand
    still, Muon takes fused matrices whole, and the loss has no term of the model's own but a balancing loss whose
    weight is in its config."""
    has_new_mask: bool = False
    """Whether the tokenizer was given a mask token, as its last."""
    make_heads: MakeHeads | None = None
    """The objective's, if it trains modules of its own."""

    @property
    def is_stock(self) -> bool:
        """Whether transformers alone can build it."""
        return not (isinstance(self.config, GivenModel) or self.config.transform)

    @property
    def is_continued(self) -> bool:
        return is_continued(self.config)


def build_model(spec: ModelSpec, weights: Tensors | None = None) -> tuple[PreTrainedModel, Origin]:
    """Build the model to train, as it is before step 1 or with a checkpoint's `weights`.

    This is the one place where a model is changed. A resume builds it in the same way, from the untransformed config.
    """
    config = spec.config
    check_restrictions(config)
    if weights is None:
        return _first_model(spec)

    names = {name: stock_name(name) if config.lora.rank else name for name in weights}
    names |= dict.fromkeys(filter(is_head, weights))
    stock_weights = {stock: weights[name] for name, stock in names.items() if stock}
    if spec.is_stock:
        model = stock_model(spec.architecture, spec.family, config, stock_weights)
        model, origin = _transformed(model, spec, spec.tokenizer)
    else:
        model = _new_model(spec)
        model, origin = _transformed(model, spec, fit_inputs(model, config, spec.tokenizer, may_be_foreign=False))
        _check_fit(model, stock_weights)
        seen = set()
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if name in stock_weights and parameter in seen:  # a tied weight is saved once, so this one was not tied
                owner, _, key = name.rpartition(".")
                setattr(model.get_submodule(owner), key, nn.Parameter(parameter.clone(), parameter.requires_grad))
            elif name in stock_weights:
                seen.add(parameter)
        model.load_state_dict(stock_weights, strict=False)
    restrict_training(model, config)
    add_heads(model, spec.make_heads)
    if config.lora.rank or spec.make_heads:
        _check_fit(model, weights)
        model.load_state_dict({name: weights[name] for name, stock in names.items() if not stock}, strict=False)
    return model, origin


def load_start(
    config: ModelConfig, architecture: PreTrainedConfig, family: Family
) -> tuple[PreTrainedModel, Tensors, set[str]]:
    """Load model.name. Also return the tensors that only its export needs, and the names of those that are random."""
    load = load_adapted if is_adapter(config.name) else load_pretrained
    return load(config, architecture, family)


def _first_model(spec: ModelSpec) -> tuple[PreTrainedModel, Origin]:
    config = spec.config
    untrained: Tensors = {}
    random: set[str] = set()
    if spec.is_continued and not isinstance(config, GivenModel):
        model, untrained, random = load_start(config, spec.architecture, spec.family)
    else:
        model = _new_model(spec)
    if config.lora.rank and not spec.is_continued:
        raise UserError("model.lora is for a trained model, and would leave this new one's weights random. Drop it.")

    is_as_published = config.vocabulary == "same" and not config.positions
    lacks_only_mask = spec.has_new_mask and is_as_published and len(spec.tokenizer) <= model.config.vocab_size + 1

    # In a continued model, it matters which weights are new or changed.
    loaded = digests(model) if spec.is_continued else {}
    tokenizer = fit_inputs(model, config, spec.tokenizer, spec.has_corpus_tokenizer and spec.is_continued)
    fitted = digests(model) if spec.is_continued else {}
    model, origin = _transformed(model, spec, tokenizer)
    final = digests(model) if spec.is_continued and config.transform else fitted

    changed = {name for name, digest in fitted.items() if digest != loaded.get(name)}
    named = dict(model.named_parameters(remove_duplicate=False))
    new = (random | changed | (final.keys() - fitted.keys())) & named.keys()  # a transform may have removed some
    differing = new | {name for name, digest in final.items() if digest != loaded.get(name)}
    if is_restricted(config):
        to_learn = {name for name in new if named[name].requires_grad}  # not a sinusoidal table, say
        announce_training(restrict_training(model, config), config, to_learn)
    trained = {name for name in new if named[name].requires_grad}
    if lacks_only_mask:  # one row is not worth holding the body still, which must learn to see both ways
        changed = set()
    heads = add_heads(model, spec.make_heads)
    # Heads are fitted first too, but at the run's own rate, since one may be a whole transformer.
    to_fit = NewWeights(sorted(random & trained), sorted((changed - random) & trained | heads))
    return model, replace(
        origin, tensors=untrained, differing=differing, new=to_fit, digest=joint_digest(loaded, random)
    )


def _new_model(spec: ModelSpec) -> PreTrainedModel:
    if isinstance(spec.config, GivenModel):
        model = copy.deepcopy(spec.config.module).to("cpu", torch.float32)  # the caller's stays as it is
        if not spec.has_legacy_rules:
            restore_rounded_buffers(model)
        return model
    architecture = copy.deepcopy(spec.architecture)  # the model keeps it, and a transform may change it
    with explained(f"build this {architecture.model_type} model"):
        model = auto_class(spec.family).from_config(architecture, **loading_options(spec.config))
    final_norm = getattr(getattr(model, "decoder", None), "final_layer_norm", None)
    if spec.family.is_encoder_decoder and final_norm is not None and hasattr(architecture, "initializer_factor"):
        # T5's output layer has unit variance, so a stock start is confidently wrong, far above log(vocabulary).
        scaled = getattr(architecture, "scale_decoder_outputs", architecture.tie_word_embeddings)
        final_norm.weight.data.fill_(0.25 if scaled else 0.25 * architecture.d_model**-0.5)
    return model


def fit_inputs(
    model: PreTrainedModel, config: ModelConfig, tokenizer: PreTrainedTokenizerBase, may_be_foreign: bool
) -> PreTrainedTokenizerBase:
    """Fit the model, in place, to the ids that it is to get and to how many. Return the tokenizer to export."""
    kind = model.config.model_type
    exported = tokenizer
    added: dict[int, list[int]] = {}
    if may_be_foreign:
        exported, added = check_tokenizer(config, tokenizer, model.config.vocab_size)
    if config.positions:
        with explained(f"lengthen this {kind} model to model.positions"):
            lengthen(model, config)
        if may_be_foreign:
            exported.model_max_length = config.positions
    with explained(f"fit the embeddings of this {kind} model to the tokenizer"):
        if config.vocabulary == "same":
            grow_embeddings(model, id_count(tokenizer), added)
            if may_be_foreign:
                follow_end_token(model, tokenizer.eos_token_id, tokenizer.eos_token_id in added)
        elif may_be_foreign:
            transfer(model, own_tokenizer(config), tokenizer)
        else:
            take_vocabulary(model, tokenizer, None)
    return exported


def _transformed(
    model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase
) -> tuple[PreTrainedModel, Origin]:
    """Apply the generation settings and model.transform, and note how the model is to be trained."""
    if spec.generation:
        model.generation_config = spec.generation
    set_direction(model.config, spec.family)
    origin = Origin(tokenizer, copy.deepcopy(model.config))
    if spec.config.transform:
        plugin = Plugin.of(spec.config.transform)
        function = load_user_code(plugin.name)
        with blame(plugin.name):
            model = function(model, **plugin.args)
        if not isinstance(model, PreTrainedModel):
            raise UserError(f"{name_of(plugin.name)} must return the transformers model, not {type(model).__name__}.")
    forget_hub_kernels(model)
    for module in model.modules():  # as buffers, which no engine shards, routing biases can be balanced in place
        for name in {"e_score_correction_bias", "expert_bias"} & module._parameters.keys():
            module.register_buffer(name, module._parameters.pop(name).detach())
    model.has_legacy_rules = spec.has_legacy_rules
    is_asked = spec.family.is_language_model and not spec.has_legacy_rules
    model.has_own_loss = is_asked and SelfCheck(model, Scoring(spec.family)).has_own_loss()
    return model, origin


def stock_model(
    architecture: PreTrainedConfig, family: Family, config: ModelConfig, weights: Tensors
) -> PreTrainedModel:
    """Build a model straight from these weights, without the time that random ones would take."""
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
    missing = [name for name in report["missing_keys"] if own[name].numel()]  # an empty tensor is not saved
    if missing:
        raise UserError(f"The checkpoint lacks {min(missing)}, which this model needs.")
    return model


def _check_fit(model: PreTrainedModel, weights: Tensors) -> None:
    """Refuse weights of other names or shapes than the model's. A tied weight need come only once."""
    own = model.state_dict(keep_vars=True)
    given = {own[name] for name in weights if name in own}
    differing = [name for name, tensor in own.items() if tensor not in given and tensor.numel()]
    differing += [name for name, tensor in weights.items() if name not in own or own[name].shape != tensor.shape]
    if differing:
        raise UserError(
            f"The checkpoint and the model differ in {len(differing)} tensors, such as {min(differing)}. "
            "Give the model, or the model.transform, that the run began with."
        )


def model_fingerprint(config: ModelConfig) -> str | None:
    """Recognise a model object, or a folder that has been moved, by samples of its weights."""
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
