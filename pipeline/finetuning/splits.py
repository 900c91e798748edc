"""The training and validation examples of a run, their classes, and what the splits have in common."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import xxhash

from data_prep.common.errors import UserError
from data_prep.copies import minhash
from pipeline.finetuning.examples import Example, refuse, shown
from pipeline.finetuning.kinds.classification import OneLabel, other_task
from pipeline.finetuning.kinds.kind import Kind
from pipeline.finetuning.settings import DEFAULT_VALIDATION_SHARE, FinetuneConfig
from pipeline.training.task import NEW_RUN, Earlier

VALIDATION = "validation"
# Of how files become splits. A run and its branches keep the one that it began with. Version 1 left a ClassLabel's
# numbers as they are, and kept near-copies together only if data.validation_group named the text.
DATA_VERSION = 2


@dataclass(frozen=True)
class Leak:
    """The texts of a set that have a near-copy in training."""

    name: str
    count: int
    size: int
    first: str

    def __str__(self) -> str:
        return (
            f"{self.count:,} of the {self.size:,} {self.name} texts are also training texts, or nearly "
            f"({self.count / self.size:.1%}; the first: {self.first}), so their scores look better than they are."
        )


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    validation: list[Example]
    others: dict[str, list[Example]]  # eval.sets
    classes: list[str]  # none for text-to-text and regression
    leaks: list[Leak]
    version: int = DATA_VERSION


def load_splits(config: FinetuneConfig, kind: type[Kind], earlier: Earlier = NEW_RUN) -> Splits:
    data = config.data
    version = earlier.run.settings["data.version"] if earlier.run else DATA_VERSION
    train = kind.reader(data, names_classes=version > 1).read(str(data.train))
    if config.task == "auto" and kind.reader is OneLabel and not earlier.is_resumed:
        looks = other_task({example.label for example in train})
        if looks:
            raise UserError(f"The labels look like {looks}. To take them as they are, set task={kind.name}.")
    classes = kind.classes_of(train, data.label_field)
    reader = kind.reader(replace(data, validation_group=None), names_classes=version > 1)
    validation = reader.read(data.validation) if data.validation else []
    others = {name: reader.read(inputs) for name, inputs in config.eval.sets.items()}
    for name, examples in [("train", train), (VALIDATION, validation), *others.items()]:
        mistake = examples and kind(classes).check(examples, name)
        if mistake and not (data.trust_labels or earlier.is_resumed):
            raise UserError(f"{mistake} If the labels are as meant, set data.trust_labels=true.")

    if not data.validation:
        if version > 1 or all(example.is_grouped_by_text for example in train):
            train = _with_near_copies_grouped(train)
        share = data.validation_share or DEFAULT_VALIDATION_SHARE
        train, validation = held_out(train, share, kind.classes_in, spares_large=version > 1)
        if not validation:
            few = f"groups ('{data.validation_group}')" if data.validation_group else "examples that differ enough"
            raise UserError(f"{data.train} has too few {few} to hold some out. Add more, or set data.validation.")
    sets = [(VALIDATION, validation), *others.items()]
    known = set(classes)
    for _, examples in sets:
        unknown = [example for example in examples if not known.issuperset(kind.classes_in(example))]
        if unknown:
            label = min(set(kind.classes_in(unknown[0])) - known)
            problem = f"the label{shown(label)} never occurs in {data.train}"
            refuse(unknown, problem, "Mend its spelling, add training examples of it")
    return Splits(train, validation, others, classes, list(_leaks(train, sets)), version)


def held_out(
    examples: Sequence[Example], share: float, classes_in: Callable[[Example], Sequence[str]], spares_large: bool = True
) -> tuple[list[Example], list[Example]]:
    """Split into train and validation, whatever the seed and the order. A group or a text stays on one side."""
    keys = [example.group_key for example in examples]
    # Texts from one template may be a group of most of the set, which would leave little to train on.
    large = {key for key, size in Counter(keys).items() if spares_large and size > max(1, 2 * share * len(keys))}
    counts = Counter(label for example in examples for label in classes_in(example))
    labels_of: dict[str, set[str]] = defaultdict(set)
    for key, example in zip(keys, examples, strict=True):
        labels_of[key].update(classes_in(example))
    strata = defaultdict(list)
    for key, labels in labels_of.items():
        strata[min(labels, key=lambda label: (counts[label], label), default="")].append(key)
    chosen: set[str] = set()
    for members in strata.values():
        members.sort(key=lambda key: (key in large, xxhash.xxh3_64_intdigest(key.encode())))
        chosen.update(members[: min(len(members) - 1, max(1, round(share * len(members))))])
    trained = {label for key, labels in labels_of.items() if key not in chosen for label in labels}
    chosen = {key for key in chosen if labels_of[key] <= trained}  # a text with two labels may take a class along
    train = [example for key, example in zip(keys, examples, strict=True) if key not in chosen]
    return train, [example for key, example in zip(keys, examples, strict=True) if key in chosen]


def _with_near_copies_grouped(examples: list[Example]) -> list[Example]:
    """Join the groups that hold near-copies of one text, under the least of their keys."""
    by_text = all(example.is_grouped_by_text for example in examples)  # then a pair goes by that one of its texts
    members = sorted({(example.group_key, example.group if by_text else example.text) for example in examples})
    firsts: dict[str, int] = {}
    same_group = [(firsts.setdefault(key, number), number) for number, (key, _) in enumerate(members)]
    roots = minhash.group_near_copies([text for _, text in members], same_group)
    return [replace(example, group=members[roots[firsts[example.group_key]]][0]) for example in examples]


def _leaks(train: list[Example], sets: list[tuple[str, list[Example]]]) -> Iterator[Leak]:
    texts = [example.text for _, examples in sets for example in examples]
    verdicts = iter(minhash.near_copies(texts, [example.text for example in train]))
    for name, examples in sets:
        own = zip(examples, islice(verdicts, len(examples)), strict=True)
        leaked = [example for example, is_copy in own if is_copy]
        if leaked:
            yield Leak(name, len(leaked), len(examples), leaked[0].place)
