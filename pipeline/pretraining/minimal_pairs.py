"""eval.pairs: how often the model scores a pair's good text above its bad one, as a validation set."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from data_prep.building.settings import TextSettings
from data_prep.common.errors import UserError
from pipeline.batch import Arrays, MicroBatch, Rows
from pipeline.config import Pairs
from pipeline.engines import Engine
from pipeline.model.build import ModelSpec
from pipeline.model.likelihood import TextScorer, longest_row
from pipeline.monitor.metrics import UserMetrics
from pipeline.pretraining.texts import Texts
from pipeline.runs.history import Row


class NoRows:
    def __len__(self) -> int:
        return 0

    def arrays(self, rows: Sequence[int]) -> Arrays:
        return {}


@dataclass
class PairSet:
    """A set of pairs. Its texts differ in length, so it makes its own batches instead of those of the run."""

    name: str | None
    scorer: TextScorer
    texts: list[np.ndarray]  # good, bad, good, bad
    block_size: int
    share: float = 0.0
    rows: Rows = field(default_factory=NoRows)
    shows_batches: bool = False

    def score(self, engine: Engine, batch: MicroBatch) -> None:
        """Without rows, there is no batch to score."""

    def summarise(self, engine: Engine, scores: list[None], step: int, metrics: UserMetrics) -> Row:
        processes = engine.processes
        batch_tokens = engine.execution.micro_batch_size * self.block_size  # known to fit in memory
        own = engine.call(
            lambda model: self.scorer.log_probs(model, self.texts, batch_tokens, processes.rank, processes.count)
        )
        good, bad = np.sum(processes.gather(own), axis=0).reshape(-1, 2).T
        return {"eval/accuracy": float(np.mean(good > bad)), "eval/tokens": sum(map(len, self.texts))}


def pair_sets(entries: list[Pairs], model: ModelSpec, block_size: int, corpora: set[str]) -> list[PairSet]:
    """Make a validation set of each entry. `corpora` are the names of the other validation sets."""
    if not entries:
        return []
    if model.family.is_encoder_decoder:
        raise UserError("eval.pairs needs a masked or a causal model: an encoder-decoder gives a text no probability.")
    scorer = TextScorer(model, longest_row(model, block_size))
    sets: dict[str, PairSet] = {}
    for entry in entries:
        if not entry.name or entry.name in {*corpora, *sets}:
            raise UserError(f"eval.pairs: the name '{entry.name}' is empty or taken. Give each set a name of its own.")
        pairs = Texts.find([entry.path], TextSettings(), (entry.good, entry.bad))
        texts = [scorer.encode(text) for pair in pairs for text in pair.texts]
        if not texts:
            raise UserError(f"eval.pairs: {entry.path} holds no pair.")
        sets[entry.name] = PairSet(entry.name, scorer, texts, block_size)
    return list(sets.values())
