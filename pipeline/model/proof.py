"""Check fast paths against the model's own forward and backward pass, on a shrunken copy of its architecture."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from data_prep.errors import brief
from pipeline.data.batches import NO_TARGET, Tensors
from pipeline.model.architecture import first_position, overridden
from pipeline.model.scorer import Scorer, Scoring
from pipeline.model.speedups import Speedups, build_scorer

LENGTH, VOCABULARY, FIRST_ORDINARY_ID = 24, 96, 8
DIFFERS = "its results differ from the model's own"
SMALL = {
    "num_hidden_layers": 2,
    "num_decoder_layers": 2,
    "hidden_size": 32,
    "embedding_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
    "hidden_dim": 48,
    "n_inner": 48,
    "d_ff": 48,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "rotary_dim": 8,
    "vocab_size": VOCABULARY,
    "local_attention": 8,
    "sliding_window": 4,
}


class Proof:
    """Each check returns None, or why it failed."""

    def __init__(self, model: Any, scoring: Scoring) -> None:
        self.original, self.scoring = model, scoring
        self.small: Any = None

    def speedups(self, speedups: Speedups) -> str | None:
        def results(speedups: Speedups) -> list[torch.Tensor]:
            scoring = Scoring(self.scoring.family, self.scoring.max_targets and LENGTH // 3)
            scorer = build_scorer(self._copy(), scoring, speedups, backend="aot_eager").train()
            torch.manual_seed(0)  # the same dropout
            loss = scorer(self._batch()).loss
            loss.backward()
            return [loss[None], torch.cat([p.grad.flatten() for p in scorer.parameters() if p.grad is not None])]

        try:
            return self._compare(lambda: zip(results(speedups), results(Speedups()), strict=True))
        finally:
            if speedups.compile:
                torch.compiler.reset()

    def isolation(self) -> str | None:
        def pairs() -> Any:
            model, cut = self._copy(), LENGTH // 3
            batch = self._batch()
            first = first_position(model)
            batch["position_ids"] = first + torch.cat([torch.arange(cut), torch.arange(LENGTH - cut)]).expand(2, -1)
            scorer = Scorer(model, Scoring(self.scoring.family, isolate_documents=True), fast_head=False).train()
            together = model(**scorer.inputs(batch)).logits
            for part in (slice(cut), slice(cut, None)):
                yield together[:, part], model(input_ids=batch["input_ids"][:, part]).logits

        return self._compare(pairs)

    def sees_ahead(self) -> bool:
        def pairs() -> Any:
            model, ids = self._copy().eval(), self._batch()["input_ids"]
            ids[1, :-1] = ids[0, :-1]
            ids[:, -1] = torch.tensor([FIRST_ORDINARY_ID, VOCABULARY - 1])
            yield model(input_ids=ids).logits[:, :-1].unbind()

        return self._compare(pairs) == DIFFERS

    def _compare(self, pairs: Callable[[], Any]) -> str | None:
        try:
            with torch.random.fork_rng(devices=[]):
                for fast, stock in pairs():
                    if fast.shape != stock.shape or not (fast - stock).norm() <= 1e-4 * stock.norm():
                        return DIFFERS
        except Exception as error:  # whatever an unknown architecture raises, the path is not proved
            return f"it could not be checked ({type(error).__name__}: {brief(error, 120)})"
        return None

    def _copy(self) -> Any:
        if self.small is None:
            torch.manual_seed(0)
            self.small = type(self.original)._from_config(_shrunken(self.original.config))
            for tensor in self.small.state_dict().values():
                if tensor.is_floating_point():  # so that zero biases and unit norms cannot hide a difference
                    tensor.add_(torch.randn_like(tensor), alpha=0.1)
        return copy.deepcopy(self.small)

    def _batch(self) -> Tensors:
        ids = torch.randint(FIRST_ORDINARY_ID, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
        if self.scoring.family == "classification":
            return {"input_ids": ids, "labels": torch.tensor([0, 1])}
        labels = ids.clone()
        if self.scoring.max_targets:
            labels[0, torch.arange(LENGTH) % 3 != 0] = labels[1, torch.arange(LENGTH) % 4 != 1] = NO_TARGET
        return {"input_ids": ids, "labels": labels}


def _shrunken(architecture: Any) -> Any:
    settings = architecture.to_dict()
    changes: dict[str, Any] = {
        key: size for key, size in SMALL.items() if settings.get(architecture.attribute_map.get(key, key))
    }
    for key, value in settings.items():
        if key.endswith("_token_id") and value is not None:
            changes[key] = 1 if key == "pad_token_id" else 2
        elif ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            changes[key] = 0.0
    if kinds := settings.get("layer_types"):
        changes["layer_types"] = list(dict.fromkeys(kinds)) * 2
        changes["num_hidden_layers"] = len(changes["layer_types"])
    if getattr(architecture, "max_position_embeddings", None):
        changes["max_position_embeddings"] = 2 * LENGTH
    small = overridden(architecture, changes)
    small._attn_implementation = "eager" if architecture._attn_implementation == "eager" else None
    return small
