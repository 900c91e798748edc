"""Shrink any architecture to a toy, on which a check costs next to nothing."""

from typing import Any

from transformers import PreTrainedConfig

from pipeline.model.architecture import layer_configs

LENGTH = 24
VOCABULARY = 96
# Each size of a toy model, with the names that configs have for it.
SMALL = {
    1: "n_group topk_group num_expert_group n_groups first_k_dense_replace",
    2: "num_hidden_layers num_decoder_layers num_encoder_layers decoder_layers num_layers num_attention_heads "
    "num_key_value_heads decoder_attention_heads num_decoder_attention_heads num_heads num_kv_heads "
    "swa_num_attention_heads swa_num_key_value_heads linear_num_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads indexer_n_heads o_groups num_experts_per_tok num_experts_per_token moe_k moe_topk",
    4: "sliding_window num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "mamba_n_heads mamba_num_heads",
    8: "local_attention rotary_dim qk_rope_head_dim qk_nope_head_dim state_size ssm_state_size mamba_d_state "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input",
    16: "head_dim d_head dim_head swa_head_dim qk_head_dim v_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim "
    "kv_lora_rank q_lora_rank o_lora_rank",
    32: "hidden_size embedding_size word_embed_proj_dim lru_width",
    48: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp "
    "hidden_dim n_inner d_inner d_ff dff dim_ff ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim",
    64: "mamba_d_ssm attention_hidden_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab "
    "ngram_vocab_size_base",
}


def small_settings(architecture: PreTrainedConfig) -> dict[str, Any]:
    """Return the overrides that make a toy of the model, with a layer of each kind and no dropout."""
    settings = architecture.to_dict()
    sizes = {architecture.attribute_map.get(key, key): size for size, keys in SMALL.items() for key in keys.split()}
    if settings.get("qk_rope_head_dim"):  # latent attention, in which only that part of a head is rotated
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    changes: dict[str, Any] = {}
    for key, value in settings.items():
        if key in sizes and value:
            changes[key] = 1 if value == 1 else sizes[key]  # as with one expert a token, that may be its design
        elif key in architecture.sub_configs and isinstance(getattr(architecture, key), PreTrainedConfig):
            changes[key] = value | small_settings(getattr(architecture, key))
        elif key.endswith("_token_id") and value is not None:
            changes[key] = 1 if key == "pad_token_id" else 2
        elif ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            changes[key] = 0.0
    if getattr(architecture, "max_position_embeddings", None):
        changes["max_position_embeddings"] = 2 * LENGTH

    depth = len(layer_configs(architecture))
    by_layer = {key: value for key, value in settings.items() if isinstance(value, list) and 1 < len(value) == depth}
    overrides = {int(layer): each for layer, each in (settings.get("per_layer_config") or {}).items()}
    if overrides:
        by_layer["per_layer_config"] = [
            {key: value and sizes.get(key, value) for key, value in overrides.get(layer, {}).items()}
            for layer in range(depth)
        ]
    if by_layer:
        kinds = list(zip(*(value for key, value in by_layer.items() if "type" in key), strict=True)) or [()]
        kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)] * 2
        changes |= {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
        changes[architecture.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept)
        if overrides:
            changes["per_layer_config"] = dict(enumerate(changes["per_layer_config"]))
        if settings.get("num_kv_shared_layers"):
            changes["num_kv_shared_layers"] = len(kept) // 2
    return changes
