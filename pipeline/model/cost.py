"""What a training step costs in arithmetic, from the model's shapes alone."""

import re
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from pipeline.config.families import Family
from pipeline.model.architecture import layer_configs
from pipeline.model.fast.last_layer import narrowable_layers
from pipeline.system.parameters import embedding_weights, full_shape, full_size

FROZEN_SHARE = 2 / 3  # of a weight's three products, that for its own gradient is not needed


@dataclass(frozen=True)
class FlopCount:
    """The matrix products that a forward and backward pass needs.

    Not counted: padding, filler rows, recomputation, idle experts, masked-out attention, and work off the targets.
    """

    layers: list[PreTrainedConfig]
    family: Family
    per_token: float  # weights that each input token is multiplied by
    per_target: float

    @classmethod
    def of(cls, model: PreTrainedModel, family: Family) -> "FlopCount":
        config = layer_configs(model.config)[-1]
        output = model.get_output_embeddings()
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
        active = (getattr(config, "num_experts_per_tok", None) or experts) / experts
        repeats = config.num_hidden_layers / config.num_hidden_groups if hasattr(config, "num_hidden_groups") else 1
        trunk = set(model.base_model.parameters())
        on_targets = {layer.weight for layer in narrowable_layers(model)} if family.name == "mlm" else set()
        per_token = per_target = 0.0
        if output is not None:
            per_target = full_size(output.weight) * (1 if output.weight.requires_grad else FROZEN_SHARE)
        looked_up = embedding_weights(model)
        for name, weight in model.named_parameters():
            if len(full_shape(weight)) < 2 or weight in looked_up:
                continue
            size = full_size(weight) * (1 if weight.requires_grad else FROZEN_SHARE)
            if ".experts." in name:
                size *= active
            elif "layer_groups" in name:
                size *= repeats
            reads_encoder = re.search(r"(EncDecAttention|encoder_attn)\.[kv]", name)
            in_decoder = family.is_encoder_decoder and "decoder." in name and not reads_encoder
            if in_decoder or weight not in trunk or "pooler" in name or weight in on_targets:
                per_target += size
            else:
                per_token += size
        return cls(layer_configs(model.config), family, per_token, per_target)

    def __call__(self, rows: int, tokens: int, targets: int) -> float:
        return 6 * (
            self.per_token * tokens + self.per_target * targets + rows * self._attention(tokens / rows, targets / rows)
        )

    def _attention(self, length: float, targets: float) -> float:
        """Count the multiplications in one row's forward pass: queries by keys, then weights by values."""
        layers = self.layers
        config = layers[0]
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        total = 0.0
        for layer, kind in zip(layers, kinds, strict=False):
            window = getattr(layer, "local_attention", None) or getattr(layer, "sliding_window", None) or length
            reach = min(window, length) if kind == "sliding_attention" else length
            total += _width(layer) * reach * (length - reach / 2 if self.family.shifts_labels else length)
        if self.family.is_encoder_decoder:
            depth = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", len(layers))
            total += _width(layers[0]) * depth * targets * (targets / 2 + length)
        return 2 * total


def _width(layer: PreTrainedConfig) -> int:
    """Return the width of all attention heads together."""
    heads = getattr(layer, "num_attention_heads", 0)
    return heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads) if heads else 0
