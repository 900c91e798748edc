"""The training and validation examples of a run, their classes, and what the splits have in common."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import xxhash

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.copies import minhash
from pipeline.finetuning.examples import Example, refuse, shown
from pipeline.finetuning.kinds.classification import OneLabel, other_task
from pipeline.finetuning.kinds.kind import Kind
from pipeline.finetuning.settings import DEFAULT_VALIDATION_SHARE, FinetuneConfig

VALIDATION = "validation"


@dataclass(frozen=True)
class Leak:
    """The texts of a set that have a near-copy in training."""

    name: str
    count: int
    size: int
    first: str
    is_held_out: bool

    def __str__(self) -> str:
        mend = " To keep near-copies on one side, set data.validation_group to the text's field."
        return (
            f"{self.count:,} of the {self.size:,} {self.name} texts are also training texts, or nearly "
            f"({self.count / self.size:.1%}; the first: {self.first}), so their scores look better than they are."
        ) + mend * self.is_held_out


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]
    others: dict[str, list[Example]]  # eval.sets
    classes: list[str]  # none for text-to-text and regression
    leaks: list[Leak]


def load_splits(config: FinetuneConfig, kind: type[Kind]) -> Splits:
    data = config.data
    train = kind.reader(data).read(str(data.train))
    if config.task == "auto" and kind.reader is OneLabel:
        looks = other_task({example.label for example in train})
        if looks:
            log.warning(f"this run is {kind.name}, but its labels look like {looks}.")
    classes = kind.classes_of(train, data.label_field)
    reader = kind.reader(replace(data, validation_group=None))
    if data.validation:
        validation = reader.read(data.validation)
    else:
        share = data.validation_share or DEFAULT_VALIDATION_SHARE
        train, validation = held_out(_with_near_copies_grouped(train), share, kind.classes_in)
        if not validation:
            few = f"groups ('{data.validation_group}')" if data.validation_group else "examples"
            raise UserError(f"{data.train} has too few {few} to hold some out. Add more, or set data.validation.")
    others = {name: reader.read(inputs) for name, inputs in config.eval.sets.items()}
    sets = [(VALIDATION, validation), *others.items()]
    known = set(classes)
    for _, examples in sets:
        unknown = [example for example in examples if not known.issuperset(kind.classes_in(example))]
        if unknown:
            label = min(set(kind.classes_in(unknown[0])) - known)
            problem = f"the label{shown(label)} never occurs in {data.train}"
            refuse(unknown, problem, "Mend its spelling, add training examples of it")
    for name, examples in [("train", train), *sets]:
        kind(classes).check(examples, name)
    return Splits(train, validation, others, classes, list(_leaks(train, sets, is_held_out=not data.validation)))


def held_out(
    examples: Sequence[Example], share: float, classes_in: Callable[[Example], Sequence[str]]
) -> tuple[list[Example], list[Example]]:
    """Split into train and validation, whatever the seed and the order. A group or a text stays on one side."""
    keys = [example.group or "\0".join(example.texts) for example in examples]
    counts = Counter(label for example in examples for label in classes_in(example))
    labels_of: dict[str, set[str]] = defaultdict(set)
    for key, example in zip(keys, examples, strict=True):
        labels_of[key].update(classes_in(example))
    strata = defaultdict(list)
    for key, labels in labels_of.items():
        strata[min(labels, key=lambda label: (counts[label], label), default="")].append(key)
    chosen: set[str] = set()
    for members in strata.values():
        members.sort(key=lambda key: xxhash.xxh3_64_intdigest(key.encode()))
        chosen.update(members[: min(len(members) - 1, max(1, round(share * len(members))))])
    trained = {label for key, labels in labels_of.items() if key not in chosen for label in labels}
    chosen = {key for key in chosen if labels_of[key] <= trained}  # a text with two labels may take a class along
    train = [example for key, example in zip(keys, examples, strict=True) if key not in chosen]
    return train, [example for key, example in zip(keys, examples, strict=True) if key in chosen]


def _with_near_copies_grouped(examples: list[Example]) -> list[Example]:
    """Where data.validation_group names the text itself, near-copies of a text are one group."""
    if not all(example.is_grouped_by_text for example in examples):
        return examples
    texts = sorted({example.group for example in examples})
    signatures = minhash.signatures(texts)
    parents = list(range(len(texts)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for keys in minhash.band_keys(signatures, minhash.THRESHOLD):
        order = keys.argsort(kind="stable")
        pairs = np.column_stack([order[:-1], order[1:]])[np.diff(keys[order]) == 0]
        for pair in pairs[minhash.are_similar(signatures[pairs[:, 0]], signatures[pairs[:, 1]], minhash.THRESHOLD)]:
            first, second = sorted(map(root, pair.tolist()))
            parents[second] = first
    groups = {text: texts[root(number)] for number, text in enumerate(texts)}
    return [replace(example, group=groups[example.group]) for example in examples]


def _leaks(train: list[Example], sets: list[tuple[str, list[Example]]], is_held_out: bool) -> Iterator[Leak]:
    texts = [example.text for _, examples in sets for example in examples]
    verdicts = iter(minhash.near_copies(texts, [example.text for example in train]))
    for name, examples in sets:
        own = zip(examples, islice(verdicts, len(examples)), strict=True)
        leaked = [example for example, is_copy in own if is_copy]
        if leaked:
            yield Leak(name, len(leaked), len(examples), leaked[0].place, is_held_out and examples is sets[0][1])
