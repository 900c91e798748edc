"""Continue from a peft adapter's folder: it is merged into its base, and is from then on a model like any other."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.batch import Tensors
from pipeline.config import ModelConfig
from pipeline.config.families import Family
from pipeline.model.architecture import as_stored, auto_class, explained, skeleton, text_part
from pipeline.model.fast.kernels import replaced
from pipeline.model.loading.adapter_folder import ADAPTER_PREFIX, TASK_CLASSES, config_place, is_adapter, lineage
from pipeline.model.loading.pretrained import account_for, loading_options, weight_files
from pipeline.system.notices import require_extra
from pipeline.system.parameters import shared_weights, stock_name

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
CLASS_ROWS = re.compile(r"\.(classifier|score|out_proj)\.weight$")


def load_adapted(
    config: ModelConfig, architecture: PreTrainedConfig, family: Family
) -> tuple[PreTrainedModel, Tensors, set[str]]:
    """As `load_pretrained`."""
    name = str(config.name)
    require_extra("peft", f"The adapter in {name}")
    architecture = as_stored(architecture, config)
    with explained(f"merge the adapter in {name} into its base"):
        weights = _weights_of(name, config, family)
        model, report = _filled(type(skeleton(architecture, family, config)), architecture, weights, config)
    log.info(f"The adapter in {name} is merged into '{lineage(name)[1]}'.")
    return model, *account_for(model, report, config, family)


def _weights_of(name: str, config: ModelConfig, family: Family) -> Tensors:
    """What the merged model's file would hold. It has the head that the adapter was made for, not the run's."""
    if not is_adapter(name):
        if not (files := weight_files(name)):
            raise UserError(f"The adapter's base, '{name}', has no weights for torch.")
        return {key: tensor for file in files for key, tensor in load_state_dict(file).items()}
    import peft

    if not any(Path(name, file).is_file() for file in ADAPTER_WEIGHTS):  # peft would ask the Hub
        raise UserError(f"{name} has no {ADAPTER_WEIGHTS[0]}.")
    settings = peft.PeftConfig.from_pretrained(name)
    if settings.is_prompt_learning:
        raise UserError(f"{name} holds learnt prompts, which cannot be merged into a model. Give its base model.")
    own = peft.load_peft_weights(name, device="cpu")
    architecture = text_part(AutoConfig.from_pretrained(config_place(name), trust_remote_code=config.trust_remote_code))
    for key, tensor in own.items():
        if CLASS_ROWS.search(key) and settings.task_type in ("SEQ_CLS", "TOKEN_CLS"):
            architecture.num_labels = len(tensor)  # peft does not record it
    base = _weights_of(lineage(name)[1], config, family)
    model, report = _filled(_class_of(settings, architecture, family, config), architecture, base, config)
    model = _merged(model, settings, name)

    tensors = model.state_dict(keep_vars=True)
    given = {id(tensors.get(stock_name(key.removeprefix(ADAPTER_PREFIX)) or "")) for key in own}
    random = {id(tensors[key]) for key in (*report["missing_keys"], *(each[0] for each in report["mismatched_keys"]))}
    unused = {key: base[key] for key in report["unexpected_keys"] if key in base}
    return unused | {key: tensor.detach() for key, tensor in tensors.items() if id(tensor) not in random - given}


def _class_of(settings: Any, architecture: PreTrainedConfig, family: Family, config: ModelConfig) -> Any:
    named = getattr(transformers, (settings.auto_mapping or {}).get("base_model_class", ""), None)
    if isinstance(named, type) and issubclass(named, PreTrainedModel):
        return named
    task = TASK_CLASSES.get(settings.task_type)
    with torch.device("meta"):
        maker = getattr(transformers, task) if task else auto_class(family)
        return type(maker.from_config(architecture, trust_remote_code=config.trust_remote_code))


def _filled(
    model_class: Any, architecture: PreTrainedConfig, weights: Tensors, config: ModelConfig
) -> tuple[PreTrainedModel, dict[str, Any]]:
    options = loading_options(config) | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with replaced(PreTrainedModel, "_adjust_missing_and_unexpected_keys", lambda *_: None):
        return model_class.from_pretrained(None, config=architecture, state_dict=dict(weights), **options)


def _merged(model: PreTrainedModel, settings: Any, folder: str) -> PreTrainedModel:
    import peft

    wrapped = peft.PeftModel(model, settings)
    loaded = wrapped.load_adapter(folder, "default", torch_device="cpu")
    # peft passes over both kinds, and the result would be the base model or a part of the adapter.
    if strays := [*loaded.unexpected_keys, *loaded.missing_keys]:
        raise UserError(
            f"The adapter in {folder} and {type(model).__name__} differ in {len(strays)} tensors, such as "
            f"{strays[0].removeprefix(ADAPTER_PREFIX)}. Check its base_model_name_or_path, or give the merged model."
        )
    shared = shared_weights(model)
    for name, layer in model.named_modules():
        if name.endswith(".base_layer") and getattr(layer, "weight", None) in shared:
            layer.weight = nn.Parameter(layer.weight.clone())  # or the merge would change its tied twin too
    return wrapped.merge_and_unload()
