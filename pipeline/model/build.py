"""Create or load the stock model, on the host, with fp32 weights."""

from pathlib import Path
from typing import Any

import torch
import xxhash

from data_prep.errors import UserError
from pipeline.config import ModelConfig
from pipeline.model.architecture import auto_class, explained
from pipeline.notices import notify


def loading_options(config: ModelConfig) -> dict[str, Any]:
    # fp32 even from a bf16 checkpoint, where small updates would round away.
    attention = None if config.attention == "auto" else config.attention
    return {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": config.trust_remote_code}


def new_model(architecture: Any, family: str, config: ModelConfig) -> Any:
    with explained(f"build this {architecture.model_type} model"):
        model = auto_class(family).from_config(architecture, **loading_options(config))
    final_norm = getattr(getattr(model, "decoder", None), "final_layer_norm", None)
    if family == "span" and final_norm is not None and hasattr(architecture, "initializer_factor"):
        # T5's output layer has unit variance, so a stock start is confidently wrong, far above log(vocabulary).
        scaled = getattr(architecture, "scale_decoder_outputs", architecture.tie_word_embeddings)
        final_norm.weight.data.fill_(0.25 if scaled else 0.25 * architecture.d_model**-0.5)
    return model


def pretrained_model(architecture: Any, family: str, config: ModelConfig) -> Any:
    with explained(f"load the weights of '{config.name}'"):
        model, report = auto_class(family).from_pretrained(
            config.name,
            config=architecture,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **loading_options(config),
        )
    mismatched = sorted(entry[0] for entry in report["mismatched_keys"])
    missing = sorted(report["missing_keys"])
    if family == "classification":  # a new head is the point
        mismatched, missing = (
            [name for name in names if name.startswith(model.base_model_prefix + ".") and "pooler" not in name]
            for names in (mismatched, missing)
        )
    if mismatched:
        raise UserError(
            f"model.config gives {mismatched[0]} another shape than it has in '{config.name}'. "
            "Drop that override, or set model.from_scratch=true."
        )
    if missing:
        in_trunk = [name for name in missing if name.startswith(model.base_model_prefix + ".")]
        what = f"weights for {len(missing)} tensors" if in_trunk else "language-model head"
        notify(f"Warning: '{config.name}' has no {what} ({missing[0]}, ...). They start untrained.")
    return model


def folder_fingerprint(name: str | None) -> str | None:
    """Recognises a model folder that has been moved, by its config and samples of its weights."""
    if not name or not (Path(name) / "config.json").is_file():
        return None
    digest = xxhash.xxh3_64((Path(name) / "config.json").read_bytes())
    for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")]):
        with path.open("rb") as file:
            for sixteenth in range(16):
                file.seek(path.stat().st_size * sixteenth // 16)
                digest.update(file.read(2**16))
    return digest.hexdigest()
