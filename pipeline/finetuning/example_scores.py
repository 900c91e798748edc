"""What a fine-tuning evaluation found for each example, as numbers, and the metrics that follow from it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from data_prep.common import durable
from data_prep.common.errors import UserError
from pipeline.runs.folder import HISTORY_FILE
from pipeline.runs.history import Row, read_history

SCORES_VERSION = 2
COLUMNS = ("loss", "targets", "correct", "expected", "predicted", "owners")
NO_CLASS = -1  # the other half of a label or an entity that was only expected, or only predicted
Measure = Literal["classes", "tags", "entities", "labels", "values"]


@dataclass(frozen=True)
class Scores:
    """A set's outcomes. The first three have an entry for each example, in order, and are all that generation has."""

    loss: np.ndarray  # summed over the example's targets
    targets: np.ndarray
    correct: np.ndarray
    expected: np.ndarray | None = None  # class numbers, or the values of a regression
    predicted: np.ndarray | None = None
    owners: np.ndarray | None = None  # whose each of those pairs is, where an example has any number of them
    measure: Measure = "classes"
    classes: Sequence[str] = ()

    def metrics(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """Compute the metrics. `weights` says how often each example counts, as in a bootstrap sample."""
        weights = np.ones(len(self.loss)) if weights is None else weights
        loss = {"loss": float(weights @ self.loss / (weights @ self.targets))}
        if self.expected is None or self.predicted is None:
            return loss | {"exact_match": float(np.average(self.correct, 0, weights))}
        if self.measure == "values":
            ranks = [_ranks(places, weights) for places in self._sorted_places]
            pearson = _correlation(self.expected, self.predicted, weights)
            return loss | {"pearson": pearson, "spearman": _correlation(ranks[0], ranks[1], weights)}

        hits, expected, predicted = self.class_counts(weights)
        mentions = expected + predicted
        # Macro-F1 is over the classes that are expected or predicted at all, as in scikit-learn.
        macro_f1 = ratio((2 * hits[mentions > 0] / mentions[mentions > 0]).sum(), (mentions > 0).sum())
        micro_f1 = ratio(2 * hits.sum(), mentions.sum())
        accuracy = ratio(weights @ self.correct, weights @ self.targets)
        if self.measure == "labels":
            return loss | {"micro_f1": micro_f1, "macro_f1": macro_f1, "exact_match": accuracy}
        if self.measure == "entities":
            return loss | {
                "entity_f1": micro_f1,
                "entity_precision": ratio(hits.sum(), predicted.sum()),
                "entity_recall": ratio(hits.sum(), expected.sum()),
                "accuracy": accuracy,
            }
        return loss | {"accuracy": accuracy, "macro_f1": macro_f1}

    def class_counts(self, weights: np.ndarray) -> list[np.ndarray]:
        """Count how often each class was rightly predicted, expected, and predicted."""
        assert self.expected is not None and self.predicted is not None
        weights = weights if self.owners is None else weights[self.owners]
        size = max(self.expected.max(initial=0), self.predicted.max(initial=0)) + 1
        hits = weights * (self.expected == self.predicted)
        counted = ((self.expected, hits), (self.expected, weights), (self.predicted, weights))
        return [np.bincount(numbers - NO_CLASS, own, size + 1)[1:] for numbers, own in counted]

    @property
    def collapse(self) -> str | None:
        """What the model does, if it gives every example the same answer."""
        if self.expected is None or self.predicted is None:
            return None
        if self.measure in ("entities", "labels"):
            finds_none = len(self.predicted) and (self.predicted == NO_CLASS).all()
            return f"predicts no {self.measure}" if finds_none else None
        if np.ptp(self.predicted) or not np.ptp(self.expected):
            return None
        return "predicts one value" if self.measure == "values" else "predicts one class"

    @cached_property
    def _sorted_places(self) -> list[np.ndarray]:
        return [np.unique(np.asarray(values), return_inverse=True)[1] for values in (self.expected, self.predicted)]

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        """Join those of consecutive chunks of one set. The last knows all the classes."""
        last = parts[-1]
        columns = {name: [getattr(part, name) for part in parts] for name in COLUMNS if getattr(last, name) is not None}
        if "owners" in columns:
            starts = np.cumsum([0, *(len(part.loss) for part in parts)])
            columns["owners"] = [owners + start for owners, start in zip(columns["owners"], starts, strict=False)]
        return replace(last, **{name: np.concatenate(each) for name, each in columns.items()})  # type: ignore[arg-type]

    def save(self, path: Path) -> None:
        columns = {name: getattr(self, name).tolist() for name in COLUMNS if getattr(self, name) is not None}
        with durable.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        about = {"version": SCORES_VERSION, "measure": self.measure, "classes": self.classes}
        durable.write_text(path, json.dumps(about | {"examples": columns}))

    @classmethod
    def load(cls, path: Path) -> "Scores":
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] > SCORES_VERSION:
                raise UserError(f"{path} was written by a later release. Upgrade blocktrain.")
            columns = {name: np.array(column, None if column else int) for name, column in saved["examples"].items()}
            return cls(**columns, measure=saved.get("measure", "classes"), classes=saved.get("classes", ()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is missing or damaged. Delete its run's folder to run it again.") from None


def scores_path(run: Path, step: int, fingerprint: str = "") -> Path:
    """Name a step's file. One of eval.sets goes by its fingerprint, so that a changed set is not taken for the old."""
    return run / "scores" / fingerprint / f"step-{step}.json"


def step_of(run: Path, results: Row) -> int:
    """Find the step whose evaluation this is, such as the exported model's. Else the latest that was evaluated."""
    steps = {row["eval/loss"]: row["step"] for row in read_history(run / HISTORY_FILE) if "eval/loss" in row}
    saved = (int(path.stem.removeprefix("step-")) for path in run.glob("scores/step-*[0-9].json"))
    return steps.get(results.get("eval/loss"), max(steps.values() or saved, default=0))


def resamples(count: int, draws: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Draw bootstrap samples of so many examples, as weights."""
    return (np.bincount(random.integers(count, size=count), minlength=count).astype(float) for _ in range(draws))


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def _ranks(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rank the values. Equal ones share the middle of their ranks."""
    counts = np.bincount(places, weights)
    return (counts.cumsum() - counts / 2)[places]


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 where one side is constant."""
    if not np.ptp(first[weights > 0]) or not np.ptp(second[weights > 0]):
        return 0.0
    first = first - np.average(first, 0, weights)
    second = second - np.average(second, 0, weights)
    return ratio(weights @ (first * second), np.sqrt((weights @ first**2) * (weights @ second**2)))
