"""From the model section and the corpus's tokenizer to a transformers config."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from data_prep.errors import UserError, brief
from pipeline.config import ModelConfig
from pipeline.config_loader import did_you_mean

AUTO_CLASSES = {
    "mlm": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "span": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
}
# Configs store these although they follow from other keys, so an override of those must drop them.
DERIVED_FROM = {
    "layer_types": {"num_hidden_layers", "global_attn_every_n_layers"},
    "head_dim": {"hidden_size", "num_attention_heads"},
    "dense_act_fn": {"feed_forward_proj"},
    "is_gated_act": {"feed_forward_proj"},
}


def auto_class(family: str) -> Any:
    return getattr(transformers, AUTO_CLASSES[family])


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """transformers reports a bad name, shape or missing package with many exception types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if "trust_remote_code=True" in str(error):
            raise UserError("This model comes with its own code. To run it, set model.trust_remote_code.") from error
        raise UserError(f"Cannot {doing}: {brief(error)}") from error


def load_architecture(config: ModelConfig) -> Any:
    if config.name:
        with explained(f"find model.name '{config.name}', as a folder with a config.json or on the Hugging Face Hub"):
            stock = AutoConfig.from_pretrained(config.name, trust_remote_code=config.trust_remote_code)
    elif not config.type:
        raise UserError("No model is given. Set model.name to continue one, or model.type for a new one.")
    elif config.type not in CONFIG_MAPPING:
        hint = did_you_mean(config.type, CONFIG_MAPPING.keys())
        raise UserError(f"model.type '{config.type}' is not a transformers model type.{hint}")
    else:
        with explained(f"make a config of model.type '{config.type}'"):
            stock = CONFIG_MAPPING[config.type]()
    known = {*stock.to_dict(), *stock.attribute_map}
    for key in config.config:
        if key not in known and not hasattr(stock, key):
            raise UserError(f"model.config.{key} is not a setting of {stock.model_type}.{did_you_mean(key, known)}")
    with explained("apply model.config"):
        renamed = {stock.attribute_map.get(key, key): value for key, value in config.config.items()}
        architecture = overridden(stock, renamed) if config.name else type(stock)(**renamed)
    _check_trainable(architecture)
    return architecture


def _check_trainable(architecture: Any) -> None:
    kind = architecture.model_type
    if (text := getattr(architecture, "text_config", None)) is not None:
        raise UserError(f"{kind} has parts besides its text model. Use that alone: its type is {text.model_type}.")
    if key := key_that_loads_code(json.loads(architecture.to_json_string())):
        raise UserError(f"This {kind} config has {key}. Use unquantized weights, and model.attention for attention.")
    shared_heads = getattr(architecture, "num_key_value_heads", None)
    if isinstance(shared_heads, int) and shared_heads and architecture.num_attention_heads % shared_heads:
        raise UserError(f"Set model.config.num_key_value_heads ({shared_heads}) to a divisor of num_attention_heads.")


def key_that_loads_code(settings: dict[str, Any]) -> str | None:
    """These can name a kernel on the Hub, which transformers would fetch and run."""
    for key, value in settings.items():
        if value and re.fullmatch(r"_?(attn|experts)_implementation(_internal)?|quantization_config", key):
            return key
        if isinstance(value, dict) and (found := key_that_loads_code({str(k): v for k, v in value.items()})):
            return found
    return None


def overridden(architecture: Any, changes: dict[str, Any]) -> Any:
    if not changes:
        return architecture
    kept = {
        key: value for key, value in architecture.to_dict().items() if not DERIVED_FROM.get(key, set()) & {*changes}
    }
    return type(architecture).from_dict(kept | {architecture.attribute_map.get(k, k): v for k, v in changes.items()})


def family_of(architecture: Any, named: str | None) -> str:
    """The kind of head to train: the one named, if this model has it, else the one it was made for."""
    remote = getattr(architecture, "auto_map", None) or {}
    possible = [
        family
        for family in ("span", "mlm", "causal")
        if (type(architecture) in auto_class(family)._model_mapping or AUTO_CLASSES[family] in remote)
        and (family == "span") == architecture.is_encoder_decoder
    ]
    if not possible:
        raise UserError(f"transformers has no language-model head for {architecture.model_type}. Choose another model.")
    if named and named not in possible:
        raise UserError(f"{architecture.model_type} cannot learn the {named} objective. Use {' or '.join(possible)}.")
    if "causal" in possible and "mlm" in possible:
        named = named or ("causal" if getattr(architecture, "is_decoder", False) else "mlm")
        architecture.is_decoder = named == "causal"  # otherwise a causal BERT would see the answers
    return named or possible[0]


def fit_to_corpus(architecture: Any, family: str, config: ModelConfig, tokenizer: Any, block_size: int) -> None:
    """A new model takes its vocabulary, special ids and positions from the corpus, unless model.config has them."""

    def first_id(*roles: str) -> int | None:
        return next((number for role in roles if (number := getattr(tokenizer, f"{role}_token_id")) is not None), None)

    given = {architecture.attribute_map.get(key, key) for key in config.config}

    def offer(key: str, value: int | None) -> None:
        if hasattr(architecture, key) and architecture.attribute_map.get(key, key) not in given:
            setattr(architecture, key, value)

    needed = max(tokenizer.get_vocab().values()) + 1
    offer("vocab_size", needed)
    if architecture.vocab_size < needed:
        raise UserError(f"model.config.vocab_size is under the corpus's {needed} tokens. Raise it or leave it out.")
    for role, *stand_ins in (("pad",), ("bos", "cls"), ("eos", "sep"), ("cls", "bos"), ("sep", "eos"), ("mask",)):
        offer(f"{role}_token_id", first_id(role, *stand_ins))
    if family == "mlm" and architecture.pad_token_id is None:
        raise UserError("An encoder needs a padding token, and the corpus's tokenizer has none. Prep with another.")
    if family == "causal" and first_id("pad") in (first_id("bos"), first_id("eos")):
        offer("pad_token_id", None)  # its embedding would be zero, and never trained
    if family == "span" and "decoder_start_token_id" not in given:
        architecture.decoder_start_token_id = first_id("pad")
    if position_limit(architecture):
        offer("max_position_embeddings", block_size + first_position(skeleton(architecture, family, config)))


def position_limit(architecture: Any) -> int | None:
    limit = getattr(architecture, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def skeleton(architecture: Any, family: str, config: ModelConfig) -> Any:
    """The model without weights."""
    with torch.device("meta"), explained(f"build this {architecture.model_type} model"):
        return auto_class(family).from_config(copy.deepcopy(architecture), trust_remote_code=config.trust_remote_code)


def first_position(model: Any) -> int:
    """RoBERTa and its kin number positions from their padding id plus one."""
    tables = [module for name, module in model.named_modules() if name.endswith("position_embeddings")]
    padding = getattr(tables[0], "padding_idx", None) if tables else None
    return 0 if padding is None else padding + 1


def check_length(architecture: Any, first: int, length: int, setting: str) -> None:
    if (limit := position_limit(architecture)) and length > limit - first:
        raise UserError(
            f"{length} tokens are more than this {architecture.model_type} model has positions for. "
            f"Set {setting} to at most {limit - first}."
        )
