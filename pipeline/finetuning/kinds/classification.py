"""One class for each text."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from torch.nn import functional

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.sources import fields
from data_prep.sources.record import BadRecord, Record
from pipeline.batch import Tensors
from pipeline.config.families import CLASSIFIER
from pipeline.finetuning.conll import SUFFIX, TAG_FIELDS, WORD_FIELDS
from pipeline.finetuning.encoding import Encoded, ExampleEncoder
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example, meaning, ordered_classes, spelling
from pipeline.finetuning.kinds.kind import Answer, Kind, Reader
from pipeline.finetuning.settings import CLASSIFICATION
from pipeline.model.scorer import Scorer

MOST_LONE_LABELS = 20
MOST_GRADES = 5  # more numbers than this, fractions among them, are hardly classes


class OneLabel(Reader):
    """Reads one label or text for each record, and says so where the labels are those of another task."""

    def read(self, inputs: str) -> list[Example]:
        try:
            return super().read(inputs)
        except UserError as error:
            if SUFFIX.search(inputs) and "task=tokens" not in str(error):
                raise UserError(f"{error} For a tag on each word, set task=tokens.") from None
            raise

    def parser(self, sample: list[Record]) -> Callable[[Record], Example]:
        first = sample[0]
        words = _first_list(first, self.config.text_field or "text", *WORD_FIELDS)
        tags = _first_list(first, self.config.label_field, *TAG_FIELDS)
        has_one_label = isinstance(fields.lookup(first.fields, self.config.label_field), str | int | float)
        if words and len(words) == len(tags) and self.needs_labels and not has_one_label:
            raise BadRecord(first.place, "the record holds words with a tag for each; set task=tokens")
        return super().parser(sample)

    def label(self, record: Record) -> str | None:
        name = self.config.label_field
        value = fields.lookup(record.fields, name)
        if isinstance(value, list | dict):
            mend = "give each record one label, or set task=multi-label"
            raise BadRecord(record.place, f"the field '{name}' holds several values; {mend}")
        return spelling(value, record, name) or None


class Classification(Kind):
    name = CLASSIFICATION
    family = CLASSIFIER
    reader = OneLabel
    problem_type = "single_label_classification"
    headline = "eval/accuracy"

    @classmethod
    def classes_of(cls, train: Sequence[Example], field: str) -> list[str]:
        counts = Counter(example.label for example in train)
        if len(counts) < 2:
            raise UserError(f"Every training example has the same '{field}'. Classification needs two labels or more.")
        lone = [example for example in train if counts[example.label] == 1]
        if len(lone) > max(MOST_LONE_LABELS, len(train) / 2):
            raise UserError(
                f"{len(lone):,} of the {len(train):,} examples have a '{field}' of their own, so it holds no classes. "
                "Set data.label_field to another field, or use a model such as T5 to generate it as text. "
                "For numbers, set task=regression."
            )
        if lone:  # often a slip of the pen, or a table's row of totals
            first = lone[0].place
            log.warning(f"{len(lone):,} of the {len(counts):,} classes have one example (the first: {first}).")
        return ordered_classes(counts)

    @staticmethod
    def classes_in(example: Example) -> Sequence[str]:
        return (example.label,)

    def encode(self, encoder: ExampleEncoder, examples: Sequence[Example]) -> Encoded:
        return encoder.rows(examples, [np.array(self.numbers.get(example.label, 0), np.int64) for example in examples])

    def answer(self, encoder: ExampleEncoder, scorer: Scorer, batch: Tensors) -> list[Answer]:
        logits = scorer.model(**scorer.inputs(batch)).logits.float()
        losses = functional.cross_entropy(logits, batch["labels"], reduction="none")
        rows = zip(logits.argmax(dim=-1).tolist(), logits.softmax(dim=-1).amax(dim=-1).tolist(), strict=True)
        return [Answer(self.classes[row[0]], row[1], loss) for row, loss in zip(rows, losses.tolist(), strict=True)]

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> Scores:
        pairs = [(example.label, answer.label) for example, answer in zip(examples, answers, strict=True)]
        return self.paired_scores("classes", answers, [a == b for a, b in pairs], [[pair] for pair in pairs])


def other_task(labels: set[str]) -> str | None:
    """Say what these single labels look like, if not like classes or texts."""
    numbers = [meaning(label)[0] for label in labels]
    if len(labels) > MOST_GRADES and math.inf not in numbers and not all(number.is_integer() for number in numbers):
        return "numbers on a scale. To predict those, set task=regression"
    parts = [{part.strip(" '\"") for part in re.split("[,;|]", label.strip("[]"))} for label in labels]
    alone = {part for own in parts if len(own) == 1 for part in own}
    lists = [own for own in parts if len(own) > 1]
    if 2 * sum(own <= alone for own in lists) > len(lists):
        return "lists of labels. To predict each by itself, set task=multi-label"
    return None


def _first_list(record: Record, *names: str) -> list[object]:
    values = (fields.lookup(record.fields, name) for name in names)
    return next((value for value in values if isinstance(value, list)), [])
