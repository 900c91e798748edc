"""Choose a few padded shapes, so that a compiled model meets no new one after the first of each."""

import numpy as np

MOST_BUCKETS = 14  # a T5 needs four graphs for each, and `build_scorer` allows 64
GOOD_ENOUGH = 0.05  # padding that the buckets add; each further one costs a compilation
SAMPLE_BATCHES = 512


def choose_buckets(needs: np.ndarray) -> np.ndarray:
    """`needs` has the (input, target) lengths of each batch. Returns such rows, smallest first; the last fits all."""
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


def bucket_for(need: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return buckets[(buckets >= need).all(axis=1).argmax()]
