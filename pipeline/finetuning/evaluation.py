"""Score every example of a labelled set once: its loss, and what the model predicts for it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data_prep.common.errors import UserError
from pipeline.batch import MicroBatch, Rows
from pipeline.config.settled import Goal
from pipeline.engines import Engine
from pipeline.finetuning.batches import ExampleRows
from pipeline.finetuning.encoding import ExampleEncoder
from pipeline.finetuning.example_scores import Scores, resamples, scores_path
from pipeline.finetuning.examples import Example, Label, fingerprint
from pipeline.finetuning.kinds.kind import Answer, Kind
from pipeline.finetuning.kinds.text_to_text import TextToText
from pipeline.monitor.metrics import UserMetrics
from pipeline.runs.history import Row

NOISE_DRAWS = 1000
BY_CHANCE = 0.025  # the lower end of a 95% interval


@dataclass(frozen=True)
class PredictionsView:
    """What the user's eval.metrics get: a whole set, in the order of its files."""

    step: int
    texts: list[str | tuple[str, ...]]
    targets: list[Label]
    predictions: list[Label]


class LabelledSet:
    """A validation set that keeps each example's scores in `out`. That without a name picks the best checkpoint."""

    shows_batches = False

    def __init__(
        self, name: str | None, examples: list[Example], kind: Kind, encoder: ExampleEncoder, out: Path
    ) -> None:
        self.name = name
        self.share = 1.0 if name is None else 0.0
        self.examples = examples
        self.kind = kind
        self.encoder = encoder
        self.encoded = kind.encode(encoder, examples)
        self.out = out
        rows = ExampleRows.longest_first(self.encoded)
        self.order = rows.examples
        self.rows: Rows = rows

    def score(self, engine: Engine, batch: MicroBatch) -> list[tuple[int, Answer]]:
        if isinstance(self.kind, TextToText):
            self.kind.is_synced = engine.execution.strategy.shards_weights
        placed = batch.to(engine.processes.device)
        answers = engine.call(lambda _: self.kind.answer(self.encoder, engine.scorer, placed))
        return list(zip(self.order[batch.rows].tolist(), answers, strict=False))  # filler rows fall away

    def summarise(self, engine: Engine, scores: list[list[tuple[int, Answer]]], step: int, metrics: UserMetrics) -> Row:
        by_row = dict(each for batch in scores for each in batch)
        answers = self.kind.by_example(self.encoded, [by_row[row] for row in range(len(by_row))])
        found = self.kind.score(self.examples, answers)
        is_words = bool(self.encoded.owners)
        texts = [e.texts if is_words or len(e.texts) > 1 else e.texts[0] for e in self.examples]
        labels = [example.label for example in self.examples]
        metrics.add(PredictionsView(step, texts, labels, [answer.label for answer in answers]), 1)
        path = scores_path(self.out, step, "" if self.name is None else fingerprint(self.examples))
        engine.processes.on_main(partial(found.save, path))
        return {f"eval/{key}": value for key, value in found.metrics().items()}


def is_within_noise(run: Path, best_step: int, last_step: int, goal: Goal) -> bool:
    """Tell whether the best step's lead over the last could be the luck of which examples were held out."""
    try:
        best = Scores.load(scores_path(run, best_step))
        last = Scores.load(scores_path(run, last_step))
    except UserError:
        return False
    name = goal.metric.removeprefix("eval/")
    if not np.isfinite(last.loss).all():
        return False
    samples = resamples(len(last.loss), NOISE_DRAWS, np.random.default_rng(0))
    leads = np.array([best.metrics(weights)[name] - last.metrics(weights)[name] for weights in samples])
    return bool(np.quantile(leads if goal.mode == "max" else -leads, BY_CHANCE) <= 0)
