"""How much better one model is than another, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.finetune.scores import Scores

CONFIDENCE, DRAWS = 0.95, 2000
SEED_DRAWS = 50  # for each draw: they cost little, and the tails of t are long


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float
    high: float

    @property
    def is_detectable(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_differences(first: Sequence[Scores], second: Sequence[Scores], draws: int = DRAWS) -> dict[str, Difference]:
    """`second` minus `first` for each metric. Both hold one run for each seed, scored on the same examples.

    Two things could have come out otherwise: which examples were held out, and the seeds. A draw resamples the
    examples, alike for all runs, and adds the seeds' error from Student's t. Resampling a few seeds instead would
    understate it: between equal models, three differences all have one sign a quarter of the time.
    """
    names, seeds, count = list(first[0].metrics()), len(first), len(first[0].loss)

    def by_seed(weights: np.ndarray | None = None) -> np.ndarray:
        ours, theirs = ([[*run.metrics(weights).values()] for run in runs] for runs in (first, second))
        return np.subtract(theirs, ours)

    random, observed = np.random.default_rng(0), by_seed()
    samples = (np.bincount(random.integers(count, size=count), minlength=count).astype(float) for _ in range(draws))
    resampled = np.array([by_seed(weights).mean(axis=0) for weights in samples])
    seed_errors = random.standard_t(seeds - 1, (SEED_DRAWS, draws, 1)) * observed.std(axis=0, ddof=1) / seeds**0.5
    low, high = np.quantile(resampled + seed_errors, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], (0, 1)).tolist()
    return dict(zip(names, map(Difference, observed.mean(axis=0).tolist(), low, high), strict=True))
