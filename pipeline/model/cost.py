"""What training a model costs in arithmetic and in memory, from its shapes alone."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from pipeline.model.speedups import Speedups, transformer_blocks
from pipeline.model.vocabulary import embedding_weights


def parameter_count(model: Any) -> int:
    return sum(map(_size, model.parameters()))


@dataclass(frozen=True)
class FlopCount:
    """The matrix products that a forward and backward pass needs.

    Not counted: padding, filler rows, recomputation, idle experts, masked-out attention, and the head off its targets.
    """

    model_config: Any
    family: str
    per_token: float  # weights that each input token is multiplied by
    per_target: float

    @classmethod
    def of(cls, model: Any, family: str) -> "FlopCount":
        config, output = model.config, model.get_output_embeddings()
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
        active = (getattr(config, "num_experts_per_tok", None) or experts) / experts
        repeats = config.num_hidden_layers / config.num_hidden_groups if hasattr(config, "num_hidden_groups") else 1
        trunk = set(model.base_model.parameters())
        per_token, per_target = 0.0, 0.0 if output is None else _size(output.weight)
        for name, weight in _hidden_matrices(model).items():
            size = _size(weight) * (active if ".experts." in name else repeats if "layer_groups" in name else 1)
            reads_encoder = any(part in name for part in ("EncDecAttention.k", "EncDecAttention.v"))
            in_decoder = family == "span" and "decoder." in name and not reads_encoder
            if in_decoder or weight not in trunk or "pooler" in name:
                per_target += size
            else:
                per_token += size
        return cls(config, family, per_token, per_target)

    def __call__(self, rows: int, tokens: int, targets: int) -> float:
        return 6 * (
            self.per_token * tokens + self.per_target * targets + rows * self._attention(tokens / rows, targets / rows)
        )

    def _attention(self, length: float, targets: float) -> float:
        """Multiplications in one row's forward pass: queries by keys, then weights by values."""
        config = self.model_config
        layers, heads = getattr(config, "num_hidden_layers", 0), getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
        window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None) or length
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        reaches = [min(window, length) if kind == "sliding_attention" else length for kind in kinds]
        pairs = sum(reach * (length - reach / 2 if self.family == "causal" else length) for reach in reaches)
        if self.family == "span":
            pairs += (getattr(config, "num_decoder_layers", None) or layers) * targets * (targets / 2 + length)
        return 2 * width * pairs


def activation_bytes(model: Any, length: int, precision: str, speedups: Speedups) -> int:
    """A generous estimate of the memory that one row needs for its forward and backward pass."""
    config, width = model.config, 4 if precision == "fp32" else 3
    layers = max(1, len(transformer_blocks(model)), getattr(config, "num_hidden_layers", 0))
    scores = 3 * getattr(config, "num_attention_heads", 0) * length if _keeps_attention_scores(config) else 0
    layer = length * width * (28 * config.hidden_size + scores)
    kept = layer + layers * length * config.hidden_size * 4 if speedups.gradient_checkpointing else layers * layer
    has_logits = not speedups.fast_head and model.get_output_embeddings() is not None
    return kept + (12 * length * config.vocab_size if has_logits else 0)


def _keeps_attention_scores(config: Any) -> bool:
    """Fused attention keeps no length x length matrix. On a CPU, dropout rules it out."""
    names = "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate"
    drops_on_cpu = not torch.cuda.is_available() and any(getattr(config, name, 0) for name in names)
    return config._attn_implementation == "eager" or drops_on_cpu or not torch.backends.cuda.flash_sdp_enabled()


def _hidden_matrices(model: Any) -> dict[str, Tensor]:
    looked_up = embedding_weights(model)
    return {name: each for name, each in model.named_parameters() if len(_shape(each)) > 1 and each not in looked_up}


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves an empty tensor in its place


def _size(parameter: Tensor) -> int:
    return prod(_shape(parameter))
