"""`pretrain score`: from a model and files of texts or minimal pairs to one result for each record."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from data_prep.common.errors import UserError
from data_prep.common.notices import progress
from pipeline.config import ModelConfig
from pipeline.inference.trained_model import load_trained
from pipeline.model.likelihood import TextScorer, longest_row
from pipeline.pretraining.texts import Entry, Texts

# Of a chunk, whose texts share batches. More would fill batches better, and keep the first results waiting longer.
CHUNK_BATCHES = 32
CHUNK_RECORDS = 16384


def scores(config: ModelConfig, texts: Texts, size: int, window: int | None = None) -> Iterator[dict[str, Any]]:
    """In the records' order. `size` is the bytes of text, for the progress bar."""
    trained = load_trained(config)
    if window and (longest := longest_row(trained.spec, window)) < window:
        raise UserError(f"--window {window} is more than the model has positions for. Give at most {longest}.")
    scorer = TextScorer(trained.spec, window)
    with progress("Scoring", size) as advance:
        for entries, encoded in _chunks(texts, scorer, CHUNK_BATCHES * trained.batch_tokens):
            log_probs = scorer.log_probs(trained.model, encoded, trained.batch_tokens).tolist()
            results = map(_result, log_probs, encoded)
            for entry in entries:
                place = {"file": entry.file, "record": entry.record}
                yield place | (_compared(next(results), next(results)) if texts.is_paired else next(results))
                advance(entry.size)


def _chunks(texts: Texts, scorer: TextScorer, most_work: int) -> Iterator[tuple[list[Entry], list[np.ndarray]]]:
    entries: list[Entry] = []
    encoded: list[np.ndarray] = []
    work = 0
    for entry in texts:
        own = [scorer.encode(text) for text in entry.texts]
        entries.append(entry)
        encoded += own
        work += sum(map(scorer.work, own))
        if work >= most_work or len(entries) == CHUNK_RECORDS:
            yield entries, encoded
            entries = []
            encoded = []
            work = 0
    if entries:
        yield entries, encoded


def _result(log_prob: float, ids: np.ndarray) -> dict[str, Any]:
    if not math.isfinite(log_prob):
        raise UserError("The model gives a score that is not finite. If it has diverged, give an earlier checkpoint.")
    return {"log_prob": log_prob, "tokens": len(ids)}


def _compared(good: dict[str, Any], bad: dict[str, Any]) -> dict[str, Any]:
    return {"good": good, "bad": bad, "right": good["log_prob"] > bad["log_prob"]}
