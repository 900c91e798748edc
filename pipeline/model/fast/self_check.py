"""Check fast paths against the model's own forward and backward pass, mostly on a shrunken copy of its architecture."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from data_prep.common.errors import UserError, brief, lacks_memory
from pipeline.batch import NO_TARGET, Tensors
from pipeline.config.families import Family
from pipeline.config.settled import Precision, Speedups
from pipeline.model.architecture import first_position, layer_configs, overridden
from pipeline.model.fast.fast_head import PLACEHOLDER, allow_selection, fused_head, late_bias
from pipeline.model.fast.fused_loss import LogitTransform
from pipeline.model.fast.kernels import without_hub_kernels
from pipeline.model.scorer import NO_SPEEDUPS, Scorer, Scoring, sample_labels, try_compiler
from pipeline.system.parameters import parameter_count

HOST = torch.device("cpu")
DEVICE_PASSES = 3  # a CUDA graph is warmed up, recorded and replayed
ROUNDING = 1e-2
LENGTH = 24
VOCABULARY = 96
FIRST_ORDINARY_ID = 8
CHEAP_WORK = 1e9  # parameters times tokens: a pass takes the host under a second
DIFFERS = "its results differ from the model's own"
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


class SelfCheck:
    """Each check returns None, or why it failed."""

    def __init__(self, model: PreTrainedModel, scoring: Scoring, length: int = LENGTH) -> None:
        """`length` is that of the run's rows."""
        self.original = model
        self.length = length
        runs_on_host = model.config._attn_implementation in ("eager", "sdpa")
        self.is_cheap = runs_on_host and parameter_count(model) * length < CHEAP_WORK
        self.scoring = scoring
        self.small: PreTrainedModel | None = None

    def speedups(self, speedups: Speedups, device: torch.device = HOST, precision: Precision = "fp32") -> str | None:
        """First where little is rounded, and so little can hide. Then as the run will compute."""

        def exact() -> Any:
            captured = replace(speedups, compile=speedups.compile is not False)
            return zip(self._results(captured), self._results(NO_SPEEDUPS), strict=True)

        def as_run() -> Any:
            if device == HOST and speedups.compile:
                try_compiler()
            if (device, precision) == (HOST, "fp32"):
                return
            sides = [self._results(each, device, precision, DEVICE_PASSES) for each in (speedups, NO_SPEEDUPS)]
            for fast, stock, true in zip(*sides, self._results(NO_SPEEDUPS, passes=DEVICE_PASSES), strict=True):
                # The model's own rounding errors show how large the fast path's may be.
                yield fast, stock, ROUNDING * true.norm() + 3 * (stock - true).norm()

        try:
            return self._compare(exact) or self._compare(as_run)
        finally:
            if speedups.compile:
                torch.compiler.reset()

    def _results(
        self, speedups: Speedups, device: torch.device = HOST, precision: Precision = "fp32", passes: int = 1
    ) -> list[torch.Tensor]:
        """The loss and the accumulated gradients of the small model."""
        scoring = Scoring(self.scoring.family, self.scoring.max_targets and LENGTH // 3, is_stock=self.scoring.is_stock)
        backend = "aot_eager" if device == HOST else None  # the host's compiler would take a minute
        scorer = Scorer(self._copy(), scoring, speedups, precision, backend).to(device).train()
        batch = {name: tensor.to(device) for name, tensor in self._batch().items()}
        torch.manual_seed(0)  # the same dropout
        for _ in range(passes):
            loss = scorer(**batch).loss_sum
            loss.backward()
        gradients = [parameter.grad.flatten() for parameter in scorer.parameters() if parameter.grad is not None]
        return [loss.detach()[None].cpu(), torch.cat(gradients).cpu()]

    def isolation(self) -> str | None:
        def pairs() -> Any:
            model = self._copy()
            cut = LENGTH // 3
            batch = self._batch()
            first = first_position(model)
            batch["position_ids"] = first + torch.cat([torch.arange(cut), torch.arange(LENGTH - cut)]).expand(2, -1)
            scorer = Scorer(model, Scoring(self.scoring.family, isolate_documents=True)).train()
            together = model(**scorer.inputs(batch)).logits
            for part in (slice(cut), slice(cut, None)):
                yield together[:, part], model(input_ids=batch["input_ids"][:, part]).logits

        return self._compare(pairs)

    def look_ahead(self) -> str | None:
        """DIFFERS if predictions change with the tokens that follow."""

        def pairs(model: PreTrainedModel, length: int) -> Any:
            ids = _random_ids(model, length)
            ids[1, : length // 2] = ids[0, : length // 2]
            scorer = Scorer(model, Scoring(self.scoring.family)).eval()
            with torch.no_grad():
                yield scorer(input_ids=ids, labels=ids).logits[:, : length // 2].unbind()

        reasons = [self._compare(lambda: pairs(self._copy(), LENGTH))]
        # A model that the user has changed for a loss of their own may see ahead on purpose.
        if (self.is_cheap and not self.scoring.own_loss) or reasons[0] not in (None, DIFFERS):
            reasons.append(self._on_original(pairs))
        return DIFFERS if DIFFERS in reasons else reasons[-1] if all(reasons) else None

    def training(self) -> str | None:
        """Whether a forward and a backward pass run at all. What the scorer refuses is raised."""

        def pairs(model: PreTrainedModel, length: int) -> Any:
            ids = _random_ids(model, length)[:1]
            scorer = Scorer(model, Scoring(self.scoring.family)).train()
            loss = scorer(input_ids=ids, labels=ids).loss_sum
            first = next((parameter for parameter in model.parameters() if parameter.requires_grad), None)
            if first is not None:  # one gradient takes the pass through every layer, without a second model's memory
                torch.autograd.grad(loss, first, allow_unused=True)
            return []

        if not self.is_cheap and not self._compare(lambda: pairs(self._copy(), LENGTH)):
            return None
        return self._on_original(pairs)

    def _on_original(self, pairs: Callable[[PreTrainedModel, int], Any]) -> str | None:
        length = self.length if self.is_cheap else min(self.length, LENGTH)
        saved = self.original.state_dict().keys()
        statistics = [(buffer, buffer.clone()) for name, buffer in self.original.named_buffers() if name in saved]
        try:
            with repeatable(self.original):
                return self._compare(lambda: pairs(self.original, length), lets_through=UserError)
        finally:
            for buffer, before in statistics:  # such as a batch norm's, which a pass updates
                buffer.detach().copy_(before)

    def _compare(self, pairs: Callable[[], Any], lets_through: Any = ()) -> str | None:
        try:
            with torch.random.fork_rng(devices=[]):
                for fast, stock, *allowed in pairs():
                    if fast.shape != stock.shape or not (fast - stock).norm() <= max([1e-4 * stock.norm(), *allowed]):
                        return DIFFERS
        except lets_through:
            raise
        except Exception as error:  # whatever an unknown architecture raises, the path is not shown to be right
            if lacks_memory(error):  # no fault of the model's
                raise
            return unchecked(error)
        return None

    def _copy(self) -> PreTrainedModel:
        if self.small is None:
            torch.manual_seed(0)
            with without_hub_kernels():
                self.small = type(self.original)._from_config(_shrunken(self.original.config))
            # So that zero biases and unit norms cannot hide a difference. Not buffers: one may be the causal mask.
            for tensor in (*self.small.parameters(), late_bias(self.small)):
                if tensor is not None:
                    tensor.detach().add_(torch.randn_like(tensor), alpha=0.1)
        return copy.deepcopy(self.small)

    def _batch(self) -> Tensors:
        ids = torch.randint(FIRST_ORDINARY_ID, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
        if not self.scoring.family.is_language_model:
            outputs = self.original.config.num_labels
            return {"input_ids": ids, "labels": sample_labels(self.scoring.family, ids, outputs)}
        labels = ids.clone()
        if self.scoring.max_targets:
            labels[0, torch.arange(LENGTH) % 3 != 0] = labels[1, torch.arange(LENGTH) % 4 != 1] = NO_TARGET
        return {"input_ids": ids, "labels": labels}


def _random_ids(model: PreTrainedModel, length: int) -> torch.Tensor:
    most = min(VOCABULARY, model.config.vocab_size)
    least = min(FIRST_ORDINARY_ID, most // 2)
    return torch.randint(least, most, (2, length), generator=torch.Generator().manual_seed(0))


def head_obstacle(model: PreTrainedModel, family: Family) -> str | None:
    """Why the fast head cannot serve this very object, which the user's code may have changed in any way."""
    layer = model.get_output_embeddings()
    if type(layer).forward is not torch.nn.Linear.forward or "forward" in vars(layer) or layer._forward_hooks:
        return "its output layer is not a plain linear one"
    batch = sample_batch(model)
    scorer = Scorer(model, Scoring(family))
    labels = scorer.aligned_labels(batch)
    positions = None
    if family.is_framed:
        allow_selection(model)
        positions = (labels.flatten() != NO_TARGET).nonzero().T
    try:
        with repeatable(model), torch.no_grad():
            expected = scorer.eval()(**batch).loss_sum
        with repeatable(model), fused_head(model, labels, positions) as head:
            logits = model(**scorer.eval().inputs(batch)).logits
        if not agree(head.loss_sum, expected, model):
            return DIFFERS
    except Exception as error:  # whatever an unknown architecture raises
        return unchecked(error)
    # A learnt scale or bias may change nothing yet, but would get no gradient.
    explained = LogitTransform.of(model.config).logits(torch.tensor(PLACEHOLDER), late_bias(model))
    if logits.requires_grad or not torch.allclose(logits.float().cpu(), explained.float().cpu()):
        return "it changes the logits after its output layer"
    return None


def unchecked(error: Exception) -> str:
    """A check that could not run has not passed."""
    return f"it could not be checked ({type(error).__name__}: {brief(error, 120)})"


def sample_batch(model: PreTrainedModel) -> Tensors:
    """Two short rows, of which every third position is a target."""
    ids = torch.randint(model.get_output_embeddings().out_features, (2, 12), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(12) % 3 != 1, NO_TARGET)
    return {"input_ids": ids.to(model.device), "labels": labels.to(model.device)}


def agree(ours: torch.Tensor, stock: torch.Tensor, model: PreTrainedModel) -> bool:
    tolerance = 1e-4 if model.dtype in (torch.float32, torch.float64) else 2e-2
    return bool((ours - stock).abs() <= tolerance * stock.abs())


@contextmanager
def repeatable(model: PreTrainedModel) -> Iterator[None]:
    """The same dropout each time. The caller's random state, and the mode of each module, are left as they were."""
    modes = {module: module.training for module in model.modules()}
    is_on_host = model.device.type == "cpu"  # then no GPU is touched: each would get a context
    with torch.random.fork_rng(devices=[] if is_on_host else None), torch.enable_grad():
        (torch.default_generator if is_on_host else torch).manual_seed(0)
        try:
            yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training


def _shrunken(architecture: PreTrainedConfig) -> PreTrainedConfig:
    small = overridden(architecture, small_settings(architecture))
    small._attn_implementation = "eager" if architecture._attn_implementation == "eager" else None
    return small


def small_settings(architecture: PreTrainedConfig) -> dict[str, Any]:
    """Overrides that make a toy of the model, with a layer of each kind and no dropout."""
    settings = architecture.to_dict()
    sizes = {architecture.attribute_map.get(key, key): size for size, keys in SMALL.items() for key in keys.split()}
    if settings.get("qk_rope_head_dim"):  # latent attention, in which only that part of a head is rotated
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    changes: dict[str, Any] = {key: size for key, size in sizes.items() if settings.get(key)}
    changes |= {key: 1 for key in changes if settings[key] == 1}  # as with one expert a token, that may be its design
    for key in architecture.sub_configs:
        if isinstance(part := getattr(architecture, key, None), PreTrainedConfig):
            changes[key] = settings[key] | small_settings(part)
    for key, value in settings.items():
        if key.endswith("_token_id") and value is not None:
            changes[key] = 1 if key == "pad_token_id" else 2
        elif ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            changes[key] = 0.0
    depth = len(layer_configs(architecture))
    by_layer = {key: value for key, value in settings.items() if isinstance(value, list) and 1 < len(value) == depth}
    if own := {int(layer): each for layer, each in (settings.get("per_layer_config") or {}).items()}:
        by_layer["per_layer_config"] = [
            {key: value and sizes.get(key, value) for key, value in own.get(layer, {}).items()}
            for layer in range(depth)
        ]
    if by_layer:
        kinds = list(zip(*(value for key, value in by_layer.items() if "type" in key), strict=True)) or [()]
        kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)] * 2
        changes |= {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
        changes[architecture.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept)
        if own:
            changes["per_layer_config"] = dict(enumerate(changes["per_layer_config"]))
        if settings.get("num_kv_shared_layers"):
            changes["num_kv_shared_layers"] = len(kept) // 2
    if getattr(architecture, "max_position_embeddings", None):
        changes["max_position_embeddings"] = 2 * LENGTH
    return changes
