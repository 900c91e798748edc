"""Rough costs of training a model, for the choices that `auto` makes."""

from typing import Any

from pipeline.model.speedups import Speedups, transformer_blocks


def parameter_count(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def activation_bytes(model: Any, length: int, precision: str, speedups: Speedups) -> int:
    """A generous estimate of the memory that one row needs for its forward and backward pass."""
    config, width = model.config, 4 if precision == "fp32" else 3
    layers = max(1, len(transformer_blocks(model)))
    layer = length * width * (24 * config.hidden_size + 2 * getattr(config, "num_attention_heads", 0) * length)
    kept = layer + layers * length * config.hidden_size * 4 if speedups.gradient_checkpointing else layers * layer
    has_logits = not speedups.fast_head and model.get_output_embeddings() is not None
    return kept + (12 * length * config.vocab_size if has_logits else 0)
