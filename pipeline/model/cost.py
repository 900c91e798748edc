"""What training a model costs in arithmetic and in memory, from its shapes alone."""

from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor, nn

from pipeline.config import TrainConfig
from pipeline.model.speedups import Speedups, transformer_blocks

# Bytes a parameter, for hidden matrices and for the rest. Any other optimizer counts as AdamW.
OPTIMIZER_BYTES = {"adamw": (8, 8), "adamw_8bit": (2.1, 8), "muon": (4, 8), "adafactor": (0.1, 0.1)}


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


def batch_flops(model: Any, family: str, rows: int, tokens: int, targets: int) -> float:
    """FLOPs of training on a batch with these totals."""
    return FlopCount.of(model, family)(rows, tokens, targets)


def optimizer_bytes(model: Any, optimizer: Any) -> int:
    hidden = sum(map(_size, _hidden_matrices(model).values()))
    for_hidden, for_rest = OPTIMIZER_BYTES.get(str(optimizer), OPTIMIZER_BYTES["adamw"])
    return int(for_hidden * hidden + for_rest * (parameter_count(model) - hidden))


def state_bytes(model: Any, train: TrainConfig, optimizer: Any, shards: int, on_gpu: bool) -> int:
    """One process's weights, gradients and optimizer state, where `shards` processes can share them."""
    weights = gradients = 4 * parameter_count(model)
    moments = optimizer_bytes(model, optimizer)
    stage = {"fsdp": 3, "deepspeed": 2 if train.deepspeed.stage == "auto" else train.deepspeed.stage}.get(
        train.strategy, 0
    )
    if train.strategy == "deepspeed":
        moments = 0 if train.deepspeed.offload and on_gpu else moments + weights  # it keeps masters of its own
    if stage == 0 and shards > 1:
        gradients *= 2  # DDP's buckets
    casts = 0 if train.precision == "fp32" else weights // 2
    parts = ((moments, 1), (gradients, 2), (weights + casts, 3))
    gathered = 2 * weights // max(2, len(transformer_blocks(model))) if stage == 3 else 0
    return gathered + sum(size // shards if stage >= from_stage else size for size, from_stage in parts)


def activation_bytes(model: Any, length: int, precision: str, speedups: Speedups) -> int:
    """A generous estimate of the memory that one row needs for its forward and backward pass."""
    config, width = model.config, 4 if precision == "fp32" else 3
    layers = max(1, len(transformer_blocks(model)), getattr(config, "num_hidden_layers", 0))
    # Fused attention keeps no length x length matrix, but on a CPU dropout rules it out.
    keeps_scores = config._attn_implementation == "eager" or _has_attention_dropout(config)
    scores = 3 * getattr(config, "num_attention_heads", 0) * length if keeps_scores else 0
    layer = length * width * (28 * config.hidden_size + scores)
    kept = layer + layers * length * config.hidden_size * 4 if speedups.gradient_checkpointing else layers * layer
    has_logits = not speedups.fast_head and model.get_output_embeddings() is not None
    return kept + (12 * length * config.vocab_size if has_logits else 0)


def _has_attention_dropout(config: Any) -> bool:
    names = "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate"
    return any(getattr(config, name, 0) for name in names)


def _hidden_matrices(model: Any) -> dict[str, Tensor]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    looked_up = {module.weight for module in (*tables, model.get_output_embeddings()) if module is not None}
    return {name: each for name, each in model.named_parameters() if len(_shape(each)) > 1 and each not in looked_up}


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves an empty tensor in its place


def _size(parameter: Tensor) -> int:
    return prod(_shape(parameter))
