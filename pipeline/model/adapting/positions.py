"""Lengthen a continued model: model.positions."""

import torch
from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.config import ModelConfig
from pipeline.model.adapting.input_settings import length_settings
from pipeline.model.adapting.reshaping import hollow, reconfigure, resized_tensors
from pipeline.model.architecture import first_position


@torch.no_grad()
def lengthen(model: PreTrainedModel, config: ModelConfig) -> None:
    """A learned table keeps its rows and goes on with copies of them, so that neighbours stay alike."""
    first = first_position(model)
    if not (changes := length_settings(model.config, config, first)):
        return
    old = model.config.max_position_embeddings - first
    added = changes["max_position_embeddings"] - first - old
    longer = hollow(model, changes)
    how = "rotary positions are rescaled" if "rope_parameters" in changes else "its positions are computed as before"
    for name, table, _ in resized_tensors(model, changes):
        owner, _, key = name.rpartition(".")
        module = longer.get_submodule(owner)
        if not (fresh := getattr(module, key)).is_meta:  # a buffer
            table.data = fresh
        elif hasattr(module, "create_weight"):  # sinusoids
            table.data = torch.cat([table, module.create_weight()[len(table) :]])
        elif fresh.shape == (len(table) + added, *table.shape[1:]):
            table.data = torch.cat([table, table[-old:][torch.arange(added) % old]])
            how = "the new positions start as copies of the old"
        else:
            raise UserError(f"model.positions cannot lengthen {name} of this {model.config.model_type} model. Drop it.")
    reconfigure(model, changes)
    log.info(f"The model is lengthened from {old:,} to {old + added:,} tokens: {how}.")
