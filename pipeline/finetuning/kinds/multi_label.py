"""Any number of classes for each text."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from data_prep.common.errors import UserError
from data_prep.sources import fields
from data_prep.sources.record import BadRecord, Record
from pipeline.batch import Tensors
from pipeline.config.families import MULTI_LABELLER
from pipeline.finetuning.encoding import Encoded, ExampleEncoder
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example, is_missing, items_in, ordered_classes, spelling
from pipeline.finetuning.kinds.kind import Answer, Kind, Pair, Reader
from pipeline.finetuning.settings import MULTI_LABEL
from pipeline.model.scorer import Scorer, row_losses

THRESHOLD = 0.5
MOST_CLASSES = 100_000  # more are texts or ids, and every example has a number for each
FLAGS = dict.fromkeys(["1", "1.0", "true", "yes"], True) | dict.fromkeys(["0", "0.0", "false", "no", ""], False)


class SeveralLabels(Reader):
    @property
    def label_fields(self) -> list[str]:
        """Several, between commas, are a column for each class."""
        return [name.strip() for name in self.config.label_field.split(",")]

    def label(self, record: Record) -> tuple[str, ...] | None:
        name = self.config.label_field
        values = {each: fields.lookup(record.fields, each) for each in self.label_fields}
        if all(map(is_missing, values.values())):
            return None
        value = values if len(values) > 1 else next(iter(values.values()))
        if isinstance(value, Mapping):
            value = [key for key, flag in value.items() if _is_set(flag, record, name)]
        labels = [spelling(item, record, name) for item in items_in(value, r"[,;|\n]")]
        is_printed_object = any(label.startswith(("{'", '{"')) for label in labels)
        if is_printed_object or (len(set(labels)) < len(labels) and set(labels) <= FLAGS.keys()):
            mend = 'give the labels\' names, as in ["a", "c"] or, in JSON, {"a": 1, "b": 0, "c": 1}'
            raise BadRecord(record.place, f"the field '{name}' holds a row of flags; {mend}")
        return tuple(sorted(set(labels) - {""}))


class MultiLabel(Kind):
    name = MULTI_LABEL
    family = MULTI_LABELLER
    reader = SeveralLabels
    problem_type = "multi_label_classification"
    headline = "eval/micro_f1"

    @classmethod
    def classes_of(cls, train: Sequence[Example], field: str) -> list[str]:
        if len({example.label for example in train}) < 2:
            raise UserError(f"Every training example has the same '{field}'. Give the names of each one's labels.")
        count = len({label for example in train for label in example.label})
        if not 2 <= count <= MOST_CLASSES:
            raise UserError(f"multi-label takes 2 to {MOST_CLASSES:,} classes, and '{field}' holds {count:,}.")
        return ordered_classes(label for example in train for label in example.label)

    @staticmethod
    def classes_in(example: Example) -> Sequence[str]:
        return example.label

    def encode(self, encoder: ExampleEncoder, examples: Sequence[Example]) -> Encoded:
        flags = np.zeros((len(examples), len(self.classes)), bool)
        for row, example in zip(flags, examples, strict=True):
            row[[self.numbers[label] for label in example.label or () if label in self.numbers]] = True
        return encoder.rows(examples, list(flags))

    def answer(self, encoder: ExampleEncoder, scorer: Scorer, batch: Tensors) -> list[Answer]:
        logits = scorer.model(**scorer.inputs(batch)).logits
        losses = row_losses(self.family, logits, batch["labels"]).tolist()
        answers = []
        for shares, loss in zip(logits.float().sigmoid().cpu().numpy(), losses, strict=True):
            chosen = np.flatnonzero(shares > THRESHOLD)
            chosen = chosen[np.argsort(-shares[chosen], kind="stable")]
            answers.append(Answer(tuple(self.classes[n] for n in chosen), tuple(shares[chosen].tolist()), loss))
        return answers

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> Scores:
        pairs = [_pairs(set(example.label), set(ours.label)) for example, ours in zip(examples, answers, strict=True)]
        return self.paired_scores("labels", answers, [all(a == b for a, b in own) for own in pairs], pairs)

    def majority(self, train: Sequence[Example], examples: Sequence[Example]) -> list[Answer]:
        """Answer with the most frequent label, and any other that most examples have."""
        counts = Counter(label for example in train for label in example.label)
        least = min(max(counts.values()), len(train) // 2 + 1)
        return [Answer(tuple(label for label, count in counts.items() if count >= least))] * len(examples)


def _is_set(flag: object, record: Record, name: str) -> bool:
    word = spelling(flag, record, name).casefold()
    if word not in FLAGS:
        raise BadRecord(record.place, f"a class of '{name}' is marked with neither 0 nor 1")
    return FLAGS[word]


def _pairs(expected: set[str], predicted: set[str]) -> list[Pair]:
    either = sorted(expected | predicted)
    return [(label if label in expected else None, label if label in predicted else None) for label in either]
