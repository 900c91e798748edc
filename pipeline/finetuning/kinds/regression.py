"""A number for each text or pair of texts, such as their similarity."""

import math
from collections.abc import Sequence

import numpy as np

from data_prep.common.errors import UserError
from data_prep.sources import fields
from data_prep.sources.record import BadRecord, Record
from pipeline.batch import Tensors
from pipeline.config.families import REGRESSOR
from pipeline.finetuning.encoding import Encoded, ExampleEncoder
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example, spelling
from pipeline.finetuning.kinds.kind import Answer, Kind, Reader, losses_of
from pipeline.finetuning.settings import REGRESSION
from pipeline.model.scorer import Scorer, row_losses

LARGEST_VALUE = 1e15  # the square of a much larger one overflows fp32
WITHIN_REACH = 20  # a new head starts near 0, and at a fine-tuning rate it does not get much further than this


class OneNumber(Reader):
    takes_names = False

    def label(self, record: Record) -> float | None:
        name = self.config.label_field
        text = spelling(fields.lookup(record.fields, name), record, name)
        if not text:
            return None
        try:
            value = float(text.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not abs(value) < LARGEST_VALUE:
            mend = "write it as in -1234.5: with a decimal point, and without commas or units"
            raise BadRecord(record.place, f"the field '{name}' holds no number under {LARGEST_VALUE:g}; {mend}")
        return value


class Regression(Kind):
    name = REGRESSION
    family = REGRESSOR
    reader = OneNumber
    problem_type = "regression"
    headline = "eval/spearman"

    @classmethod
    def classes_of(cls, train: Sequence[Example], field: str) -> list[str]:
        if len({example.label for example in train}) < 2:
            raise UserError(f"Every training example has the same '{field}'. Regression needs values that differ.")
        return []

    def check(self, examples: Sequence[Example], name: str) -> str | None:
        values = np.array([example.label for example in examples])
        others = values[:-1]
        last = values[-1]
        if abs(last) > abs(others).max(initial=0) > 0 and math.isclose(last, sum(others), rel_tol=1e-4):
            return f"{examples[-1].place} holds the sum of the other {name} values. Remove that row of totals."
        size = np.sqrt(np.mean(values**2))
        if name == "train" and size > WITHIN_REACH:
            return f"A new head does not reach values of about {size:.3g}. Scale the labels to between -5 and 5."
        return None

    def encode(self, encoder: ExampleEncoder, examples: Sequence[Example]) -> Encoded:
        return encoder.rows(examples, [np.array([example.label or 0], np.float32) for example in examples])

    def answer(self, encoder: ExampleEncoder, scorer: Scorer, batch: Tensors) -> list[Answer]:
        logits = scorer.model(**scorer.inputs(batch)).logits
        values = logits[:, 0].tolist()
        return list(map(Answer, values, values, row_losses(self.family, logits, batch["labels"]).tolist()))

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> Scores:
        expected = np.array([example.label for example in examples])
        predicted = np.array([answer.label for answer in answers])
        return Scores(*losses_of(answers), expected == predicted, expected, predicted, measure="values")

    def majority(self, train: Sequence[Example], examples: Sequence[Example]) -> list[Answer]:
        mean = float(np.mean([example.label for example in train]))
        return [Answer(mean, loss=(example.label - mean) ** 2) for example in examples]
