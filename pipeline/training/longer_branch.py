"""A branch with longer blocks than its parent, which was made with positions for its own blocks only."""

import json

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from data_prep.common.errors import UserError
from pipeline.model.architecture import first_position, position_limit, skeleton
from pipeline.model.build import ModelSpec
from pipeline.training.exportable import Passthrough

TOKENIZER_CONFIG = "tokenizer_config.json"


def check_parent_can_lengthen(spec: ModelSpec, parent: PreTrainedConfig) -> None:
    """It can if the limit is only a number in its config, as with plain rotary positions."""
    if not _is_longer(spec, parent):
        return
    then = skeleton(parent, spec.family, spec.config)
    now = skeleton(spec.architecture, spec.family, spec.config)
    rotation = json.dumps(getattr(parent, "rope_parameters", None))
    is_scaled_by_limit = any(kind in rotation for kind in ("dynamic", "yarn", "longrope"))
    if _shapes(then) != _shapes(now) or is_scaled_by_limit or not spec.is_stock:
        most = parent.max_position_embeddings - first_position(then)
        raise UserError(
            f"The parent has positions for {most} tokens, which a branch cannot lengthen in this {parent.model_type} "
            f"model. Set data.block_size to at most {most}, or start a run from its export with model.positions."
        )


def lengthen_as_asked(model: PreTrainedModel, passthrough: Passthrough, spec: ModelSpec) -> None:
    """`model` is the parent's. The branch's own checkpoints and exports then say the new length."""
    if spec.is_stock and _is_longer(spec, model.config):
        model.config.max_position_embeddings = spec.architecture.max_position_embeddings
        settings = json.loads(passthrough.files[TOKENIZER_CONFIG])
        settings["model_max_length"] = model.config.max_position_embeddings - first_position(model)
        passthrough.files[TOKENIZER_CONFIG] = json.dumps(settings, indent=2).encode()


def _is_longer(spec: ModelSpec, parent: PreTrainedConfig) -> bool:
    return not spec.is_continued and (position_limit(spec.architecture) or 0) > (position_limit(parent) or 0)


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
