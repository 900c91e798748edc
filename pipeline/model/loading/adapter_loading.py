"""Continue from a peft adapter's folder: it is merged into its base, and is from then on a model like any other."""

import re
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.batch import Tensors
from pipeline.config import ModelConfig
from pipeline.config.families import Family
from pipeline.model.architecture import as_stored, explained, skeleton, text_part
from pipeline.model.loading.adapter_folder import (
    ADAPTER_PREFIX,
    MERGED_CONFIG,
    TASK_CLASSES,
    base_names,
    config_place,
    is_adapter,
)
from pipeline.model.loading.pretrained import check_new_tensors, fetch_model, load_with_report, untrained_tensors
from pipeline.system.notices import require_extra
from pipeline.system.parameters import shared_weights, stock_name

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
CLASS_ROWS = re.compile(r"\.(classifier|score|out_proj)\.weight$")


def load_adapted(
    config: ModelConfig, architecture: PreTrainedConfig, family: Family
) -> tuple[PreTrainedModel, Tensors, set[str]]:
    """Do as `load_pretrained` does, for an adapter."""
    name = str(config.name)
    require_extra("peft", f"The adapter in {name}")
    architecture = as_stored(architecture, config)
    with explained(f"merge the adapter in {name} into its base"):
        weights = _merged_weights(name, config, family)
        stored = architecture  # peft records no classes, but an adapter that was exported here does
        if Path(name, MERGED_CONFIG).is_file():
            stored = AutoConfig.from_pretrained(config_place(name), trust_remote_code=config.trust_remote_code)
        model, report = load_with_report(type(skeleton(architecture, family, config)), weights, architecture, config)
    log.info(f"The adapter in {name} is merged into '{base_names(name)[1]}'.")
    new = check_new_tensors(model, report, stored, config, family)
    return model, untrained_tensors(model, report, config, family), new


def _merged_weights(name: str, config: ModelConfig, family: Family) -> Tensors:
    """Return what the merged model's file would hold: with the head that the adapter was made for, not the run's."""
    if not is_adapter(name):
        return {key: tensor for file in fetch_model(name) for key, tensor in load_state_dict(file).items()}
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

    model_class = getattr(transformers, (settings.auto_mapping or {}).get("base_model_class", ""), None)
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        maker = getattr(transformers, TASK_CLASSES.get(settings.task_type, family.auto_class))
        with torch.device("meta"):
            model_class = type(maker.from_config(architecture, trust_remote_code=config.trust_remote_code))
    base = _merged_weights(base_names(name)[1], config, family)
    model, report = load_with_report(model_class, base, architecture, config)

    wrapped = peft.PeftModel(model, settings)
    loaded = wrapped.load_adapter(name, "default", torch_device="cpu")
    strays = [*loaded.unexpected_keys, *loaded.missing_keys]
    if strays:  # peft passes over both kinds, and the result would be the base model or a part of the adapter
        raise UserError(
            f"The adapter in {name} and {type(model).__name__} differ in {len(strays)} tensors, such as "
            f"{strays[0].removeprefix(ADAPTER_PREFIX)}. Check its base_model_name_or_path, or give the merged model."
        )
    shared = shared_weights(model)
    for place, layer in model.named_modules():
        if place.endswith(".base_layer") and getattr(layer, "weight", None) in shared:
            layer.weight = torch.nn.Parameter(layer.weight.clone())  # or the merge would change its tied twin too
    tensors = wrapped.merge_and_unload().state_dict(keep_vars=True)

    given = {tensors.get(stock_name(key.removeprefix(ADAPTER_PREFIX)) or "") for key in own}
    random = {tensors[key] for key in report.missing | report.mismatched} - given
    unused = {key: base[key] for key in report.unexpected if key in base}
    return unused | {key: tensor.detach() for key, tensor in tensors.items() if tensor not in random}
