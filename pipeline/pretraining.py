"""Pretraining as a task: corpora, an objective, and a model that fits both."""

from typing import Any

from data_prep.errors import UserError
from data_prep.user_code import load_user_code, name_of
from pipeline.config import PretrainConfig
from pipeline.data.blocks import BlockSource, validation_rows
from pipeline.data.corpora import Corpora, open_corpora
from pipeline.data.hashing import HASH_VERSION
from pipeline.data.mixture import Phase
from pipeline.model import architecture as shape
from pipeline.model.build import new_model, pretrained_model
from pipeline.model.scorer import Scoring
from pipeline.model.vocabulary import check_tokenizer, grow_embeddings
from pipeline.notices import notify
from pipeline.objectives import BUILT_IN, build_objective, collator
from pipeline.objectives.base import special_ids
from pipeline.task import Task


def pretraining_task(config: PretrainConfig, saved_architecture: Any = None) -> Task:
    """With the architecture of a checkpoint, model.name need not be within reach any more."""
    corpora = open_corpora(config.data, config.eval.sets)
    tokenizer, size = corpora.first.load_tokenizer(), corpora.block_size
    architecture = saved_architecture or shape.load_architecture(config.model)
    family = shape.family_of(architecture, _named_family(config.objective.name))
    is_new = not config.model.name or config.model.from_scratch
    if is_new and not saved_architecture:
        shape.fit_to_corpus(architecture, family, config.model, tokenizer, size)
    first_position = shape.first_position(shape.skeleton(architecture, family, config.model))
    shape.check_length(architecture, first_position, size, "data.block_size")

    isolate = config.data.isolate_documents
    if isolate and (family == "span" or config.model.attention.startswith("flash")):
        raise UserError("data.isolate_documents works with mlm or causal, and SDPA or eager attention. Turn it off.")
    if isolate and ":" in name_of(config.objective.name) and hasattr(load_user_code(config.objective.name), "loss"):
        raise UserError("data.isolate_documents cannot reach into an objective's own loss. Turn it off.")
    if family != "mlm" and any(corpus.framing.closing is not None for corpus in corpora.training.values()):
        notify("Warning: a corpus is framed for an encoder. For a decoder, prep with --opening none --closing none.")
    training = build_objective(config.objective, family, tokenizer, size)
    evaluation = build_objective(config.objective, family, tokenizer, size, config.eval.mask_rate)
    collate, collate_validation = (
        collator(each, first_position if isolate else None) for each in (training, evaluation)
    )
    max_targets = training.max_targets and max(training.max_targets, evaluation.max_targets or 0)

    def make_model() -> Any:
        if is_new:
            return new_model(architecture, family, config.model)
        added = check_tokenizer(config.model, tokenizer, architecture.vocab_size)
        model = pretrained_model(architecture, family, config.model)
        grow_embeddings(model, corpora.first.vocab_size, added)
        return model

    names = {corpus.fingerprint: name for name, corpus in corpora.training.items()}
    weights = {fingerprint: corpora.weights[name] for fingerprint, name in names.items()}
    blocks = {fingerprint: corpora.training[name].blocks("train", size) for fingerprint, name in names.items()}

    def source(phase: Phase) -> BlockSource:
        return BlockSource(blocks, names, phase, size, config.seed, collate)

    unigram_loss = corpora.unigram_loss(special_ids(tokenizer) if family == "mlm" else [])
    return Task(
        make_model=make_model,
        tokenizer=tokenizer,
        scoring=Scoring(family, max_targets, isolate, training.loss),
        source=source,
        weights=weights,
        validation={
            name: validation_rows(held_out, config.eval.max_blocks, collate_validation)
            for name, held_out in corpora.validation_blocks().items()
        },
        validation_shares=corpora.weights,
        identity={
            "data.path": None,
            "data.sources": [],
            "data.fingerprints": weights,
            "data.tokenizer": corpora.first.tokenizer_fingerprint,
            "data.block_size": size,
            "data.order": HASH_VERSION,
            "objective.name": family if config.objective.name == "auto" else name_of(config.objective.name),
        },
        length=size,
        facts={"unigram_loss": unigram_loss, "corpora": _facts(corpora)},
        describe_data=lambda source, steps: [
            *(
                f"{name}: {corpora.weights[name]:.1%} of the tokens, {passes:,.2f} passes"
                for name, passes in source.passes_by(steps).items()
            ),
            *([f"unigram baseline {unigram_loss:.3f}"] if unigram_loss else []),
        ],
    )


def _named_family(objective: Any) -> str | None:
    if objective == "auto":
        return None
    family = objective if isinstance(objective, str) and objective in BUILT_IN else None
    return family or getattr(load_user_code(objective), "family", None)


def _facts(corpora: Corpora) -> dict[str, Any]:
    return {
        name: {
            "fingerprint": corpus.fingerprint,
            "weight": corpora.weights[name],
            "tokens": {split: int(corpus.token_counts(split).sum()) for split in ("train", "validation")},
            "counts": {key: corpus.counts[key] for key in ("train", "validation", "dropped")},
        }
        for name, corpus in corpora.training.items()
    }
