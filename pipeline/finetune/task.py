"""Fine-tuning as a task: labelled examples, and a pretrained model with the head for them."""

import inspect
from collections.abc import Iterator
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

from pipeline.data.hashing import HASH_VERSION
from pipeline.finetune import model as fitting
from pipeline.finetune.batches import ORDER_VERSION, ExampleSource
from pipeline.finetune.config import CLASSIFICATION, DEFAULT_MAX_LENGTH, FinetuneConfig, settle_for_task
from pipeline.finetune.encoding import Encoder
from pipeline.finetune.evaluation import Evaluation, LabelledSet
from pipeline.finetune.examples import fingerprint
from pipeline.finetune.splits import load_splits
from pipeline.model import architecture as shape
from pipeline.model.build import new_model, pretrained_model
from pipeline.model.scorer import Scoring
from pipeline.model.vocabulary import grow_embeddings
from pipeline.monitor.metrics import UserMetrics
from pipeline.task import Task

# They say how to read the examples, whose fingerprints stand in for them on resume.
READING = ("validation_share", "text_field", "pair_field", "label_field", "format", "encoding")


def finetuning_task(config: FinetuneConfig, saved_architecture: Any = None) -> Task:
    """With the architecture of a checkpoint, model.name need not be within reach. Settles `config` for the task."""
    architecture = saved_architecture or shape.load_architecture(config.model)
    kind = fitting.task_of(config, architecture)
    settle_for_task(config, kind)
    family, splits = fitting.FAMILIES[kind], load_splits(config, has_classes=kind == CLASSIFICATION)
    encoder = _encoder(config, architecture, family, splits.classes)
    train, validation = (LabelledSet(examples, encoder(examples)) for examples in (splits.train, splits.validation))
    others = {name: LabelledSet(examples, encoder(examples)) for name, examples in splits.others.items()}
    encoder.tokenizer("")  # or the last truncation would be saved with it
    lengths, places = train.encoded.lengths, [example.place for example in splits.train]

    def make_model() -> Any:
        model = (new_model if config.model.from_scratch else pretrained_model)(architecture, family, config.model)
        grow_embeddings(model, max(encoder.tokenizer.get_vocab().values()) + 1, {})
        if not encoder.classes:
            most_tokens = min(encoder.max_target_length, 2 * int(lengths[:, 1].max()))
            model.generation_config = fitting.greedy_generation(model.generation_config, most_tokens)
        return model

    @cache
    def source(batch_size: int) -> ExampleSource:
        grouped, bucketed = config.data.group_by_length, config.train.compile is not False
        return ExampleSource(train.encoded, places, batch_size, config.seed, grouped, bucketed)

    def describe_data(source: ExampleSource, steps: int) -> list[str]:
        classes = f" into {len(encoder.classes):,} classes" if encoder.classes else ""
        buckets = "" if source.buckets is None else f", in {len(source.buckets)} bucket lengths"
        return [
            f"{kind}{classes}, {source.epochs_by(steps):,.2f} epochs; {source.padding():.1%} padding{buckets}",
            *_describe_sets(encoder, [("train", train), ("validation", validation), *others.items()]),
        ]

    fingerprints = {"train": fingerprint(splits.train), "validation": fingerprint(splits.validation)}
    return Task(
        make_model=make_model,
        tokenizer=encoder.tokenizer,
        scoring=Scoring(family),
        source=lambda phase: source(phase.batch_size),
        weights={fingerprints["train"]: 1.0},
        validation={},  # one pass of `Evaluation` gives the loss too
        validation_shares={},
        identity={
            **{f"data.{name}": None for name in READING},
            **{f"data.{name}": f"examples {digest}" for name, digest in fingerprints.items()},
            "data.max_length": encoder.max_length,
            "data.max_target_length": None if encoder.classes else encoder.max_target_length,
            "data.order": [HASH_VERSION, ORDER_VERSION],
            "task": kind,
            "model.classes": sorted(encoder.classes),  # under model, so that a branch cannot change them
        },
        length=int(lengths.max(axis=0).sum()),
        target_length=int(lengths[:, 1].max()),
        mean_length=ceil(lengths.sum(axis=1).mean()),
        varying_shapes=True,
        facts={
            "task": kind,
            **({"classes": len(encoder.classes)} if encoder.classes else {}),
            "examples": {"train": len(splits.train), "validation": len(splits.validation)},
            "fingerprints": fingerprints,
            "max_length": encoder.max_length,
        },
        describe_data=describe_data,
        extra_evaluation=Evaluation(
            encoder, validation, others, UserMetrics(config.eval.metrics), Path(str(config.out))
        ),
        scores_own_metrics=True,
        exports_best=True,
    )


def _encoder(config: FinetuneConfig, architecture: Any, family: str, classes: list[str]) -> Encoder:
    """Also writes the classes and the padding token into `architecture`."""
    tokenizer = fitting.load_tokenizer(architecture.name_or_path, architecture, config.model.trust_remote_code)
    classes = classes and fitting.name_classes(architecture, classes)
    skeleton = shape.skeleton(architecture, family, config.model)
    first, limit = shape.first_position(skeleton), shape.position_limit(architecture)
    length = config.data.max_length or (min(DEFAULT_MAX_LENGTH, limit - first) if limit else DEFAULT_MAX_LENGTH)
    target_length = config.data.max_target_length or length
    shape.check_length(architecture, first, length, "data.max_length")
    shape.check_length(architecture, first, target_length, "data.max_target_length")
    tokenizer.model_max_length = length  # so that truncation=True cuts as in training
    takes_types = "token_type_ids" in inspect.signature(skeleton.forward).parameters
    return Encoder(tokenizer, length, target_length, classes, takes_types, tokenizer.padding_side == "left")


def _describe_sets(encoder: Encoder, sets: list[tuple[str, LabelledSet]]) -> Iterator[str]:
    for name, (examples, encoded) in sets:
        line = f"{name}: {len(examples):,} examples, {encoded.cut_inputs:,} ({encoded.cut_inputs / len(examples):.1%})"
        line += f" truncated to {encoder.max_length} tokens"
        if encoder.classes:
            yield line
            continue
        share = encoded.cut_targets / len(examples)
        yield f"{line}; {encoded.cut_targets:,} targets ({share:.1%}) truncated to {encoder.max_target_length}"
        targets = zip(examples, encoded.columns["labels"], strict=True)
        unknown = encoder.tokenizer.unk_token_id
        if unknown != encoder.tokenizer.eos_token_id and (lost := [e for e, ids in targets if unknown in ids]):
            yield (
                f"Warning: {len(lost):,} {name} targets hold characters that the tokenizer lacks, which the model "
                f"can never generate (the first: {lost[0].place})."
            )
