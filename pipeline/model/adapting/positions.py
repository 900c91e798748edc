"""Lengthen a continued model: model.positions."""

import torch
from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.config import ModelConfig
from pipeline.model.adapting.reshaping import reconfigure, resized_tensors, weightless
from pipeline.model.architecture import first_position
from pipeline.model.input_settings import length_settings

SINUSOIDAL = 0.9  # a table this near them was computed, whatever its config says, and may have trained since


@torch.no_grad()
def lengthen(model: PreTrainedModel, config: ModelConfig) -> None:
    """Lengthen the model in place. A learned table goes on with copies of its rows, so that neighbours stay alike."""
    first = first_position(model)
    changes = length_settings(model.config, config, first)
    if not changes:
        return
    old = model.config.max_position_embeddings - first
    added = changes["max_position_embeddings"] - first - old
    longer = weightless(model, changes)
    how = "rotary positions are rescaled" if "rope_parameters" in changes else "its positions are computed as before"
    for name, table, _ in resized_tensors(model, changes):
        owner, _, key = name.rpartition(".")
        module = longer.get_submodule(owner)
        fresh = getattr(module, key)
        if not fresh.is_meta:  # a buffer
            table.data = fresh
        elif hasattr(module, "create_weight"):  # sinusoids
            table.data = torch.cat([table, module.create_weight()[len(table) :]])
        elif torch.cosine_similarity(table.flatten(), _sinusoids(table).flatten(), dim=0) > SINUSOIDAL:
            table.data = torch.cat([table, _sinusoids(fresh)[len(table) :]])
        elif fresh.shape == (len(table) + added, *table.shape[1:]):
            table.data = torch.cat([table, table[-old:][torch.arange(added) % old]])
            how = "the new positions start as copies of the old"
        else:
            raise UserError(f"model.positions cannot lengthen {name} of this {model.config.model_type} model. Drop it.")
    reconfigure(model, changes)
    log.info(f"The model is lengthened from {old:,} to {old + added:,} tokens: {how}.")


def _sinusoids(like: torch.Tensor) -> torch.Tensor:
    """Compute the positions of the original Transformer, as DistilBERT and XLM can have them."""
    columns = torch.arange(like[0].numel(), dtype=torch.float64)
    angles = torch.arange(len(like))[:, None] / 10000 ** (columns // 2 * 2 / len(columns))
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).float()
