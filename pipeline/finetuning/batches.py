"""Labelled examples as a source of batches: each once an epoch, among others of about its length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np

from pipeline.batch import Arrays
from pipeline.data.hashing import Purpose, mix, uniform
from pipeline.finetuning.encoding import Encoded

ORDER_VERSION = 1  # changes with any result of `epoch_batches`
LENGTH_NOISE = 0.05  # sorting by blurred lengths gives an example other neighbours in each epoch
LEAST_EPOCHS = 3
MOST_EPOCHS = 10
ENOUGH_STEPS = 250  # three epochs of a small set are too few updates to converge
MOST_BUCKETS = 14  # a T5 needs four graphs for each, and the scorer allows 64
GOOD_ENOUGH = 0.05  # padding that the buckets add; each further one costs a compilation
SAMPLE_BATCHES = 512


@dataclass(frozen=True)
class ExampleRows:
    encoded: Encoded
    examples: np.ndarray
    buckets: np.ndarray | None = None  # without them, a micro-batch is as long as its longest row

    @classmethod
    def longest_first(cls, encoded: Encoded) -> "ExampleRows":
        """Take a whole set, in the order that needs the least padding."""
        return cls(encoded, longest_first(encoded.lengths, np.arange(len(encoded))))

    def __len__(self) -> int:
        return len(self.examples)

    def arrays(self, rows: Sequence[int]) -> Arrays:
        examples = self.examples[list(rows)]
        need = self.encoded.lengths[examples].max(axis=0)
        return self.encoded.arrays(examples, padded_shape(need, self.buckets))


def longest_first(lengths: np.ndarray, examples: np.ndarray) -> np.ndarray:
    return examples[np.argsort(-lengths[examples].sum(axis=1), kind="stable")]


def epoch_batches(lengths: np.ndarray, batch_size: int, seed: int, epoch: int, grouped: bool) -> list[np.ndarray]:
    """Return each batch's examples. The largest batch is first, so that a lack of memory shows at once."""
    key = np.array([mix(seed, Purpose.SAMPLE, epoch)], np.uint64)
    count = len(lengths)
    steps = ceil(len(lengths) / batch_size)
    noise = uniform(key, 0, count)[0]
    order = np.argsort(lengths.sum(axis=1) * (1 + LENGTH_NOISE * noise) if grouped else noise, kind="stable")
    turns = np.argsort(uniform(key, 1, steps)[0], kind="stable")
    sizes = np.full(steps, batch_size)
    sizes[turns[-1]] -= steps * batch_size - count  # the short batch is of any length, not always the longest texts
    by_length = np.split(order, np.cumsum(sizes)[:-1])
    batches = [longest_first(lengths, by_length[turn]) for turn in turns]
    largest = max(range(steps), key=lambda turn: lengths[batches[turn]].max(axis=0).sum())
    batches[0], batches[largest] = batches[largest], batches[0]
    return batches


class ExampleSource:
    def __init__(
        self, encoded: Encoded, places: Sequence[str], batch_size: int, seed: int, grouped: bool, bucketed: bool
    ) -> None:
        self.encoded = encoded
        self.places = places
        self.steps_per_epoch = ceil(len(encoded) / batch_size)
        self._epoch = lru_cache(2)(lambda epoch: epoch_batches(encoded.lengths, batch_size, seed, epoch, grouped))
        self.buckets = choose_buckets(self._needs()) if bucketed else None

    def rows(self, step: int) -> ExampleRows:
        epoch, turn = divmod(step - 1, self.steps_per_epoch)
        return ExampleRows(self.encoded, self._epoch(epoch)[turn], self.buckets)

    def epochs_by(self, step: int) -> float:
        return step / self.steps_per_epoch

    def steps_for(self, *, tokens: float | None, epochs: float | None) -> int:
        usual = min(MOST_EPOCHS, max(LEAST_EPOCHS, ceil(ENOUGH_STEPS / self.steps_per_epoch)))
        passes = tokens / int(self.encoded.lengths[:, 0].sum()) if tokens else epochs or usual
        return max(1, ceil(round(passes * self.steps_per_epoch, 9)))

    def describe(self, step: int) -> str:
        return "; ".join(self.places[example] for example in sorted(self.rows(step).examples))

    def padding(self) -> float:
        """Return the share of the first epoch's tokens that is padding, if no batch is split."""
        shapes = [padded_shape(need, self.buckets) for need in self._needs()]
        padded = sum(len(batch) * shape.sum() for batch, shape in zip(self._epoch(0), shapes, strict=True))
        return float(1 - self.encoded.lengths.sum() / padded)

    def _needs(self) -> np.ndarray:
        return np.array([self.encoded.lengths[batch].max(axis=0) for batch in self._epoch(0)])


def choose_buckets(needs: np.ndarray) -> np.ndarray:
    """Choose a few shapes for batches of these (input, target) lengths: smallest first, and the last fits all."""
    whole = needs.max(axis=0)
    needs = needs[np.argsort(needs.sum(axis=1), kind="stable")][:: -(-len(needs) // SAMPLE_BATCHES)]
    candidates = np.unique(np.vstack([needs, whole]), axis=0)  # sorted, so the last is `whole`
    # What each batch costs if a candidate is offered: that one's tokens if it fits, else the whole shape's.
    costs = np.where((candidates[:, None] >= needs).all(axis=2), candidates.sum(axis=1)[:, None], whole.sum())

    def best_beside(others: list[int]) -> int:
        return int(np.minimum(costs, costs[others].min(axis=0)).sum(axis=1).argmin())

    chosen = [len(candidates) - 1]
    while len(chosen) < MOST_BUCKETS and costs[chosen].min(axis=0).sum() > (1 + GOOD_ENOUGH) * needs.sum():
        chosen.append(best_beside(chosen))
        for slot in 3 * [*range(1, len(chosen))]:  # the earlier ones make room for the new one
            chosen[slot] = best_beside(chosen[:slot] + chosen[slot + 1 :])
    buckets = candidates[sorted(set(chosen))]
    return buckets[np.argsort(buckets.sum(axis=1), kind="stable")]


def padded_shape(need: np.ndarray, buckets: np.ndarray | None) -> np.ndarray:
    if buckets is None:
        return need
    return buckets[(buckets >= need).all(axis=1).argmax()]
