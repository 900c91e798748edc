"""The result of `finetune compare`: each model's mean and spread on each set, and its difference from the first."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config import BEST_MODES
from pipeline.finetuning.example_scores import Scores, resamples
from pipeline.finetuning.kinds.kind import Kind
from pipeline.finetuning.splits import VALIDATION, Splits

NO_DIFFERENCE = "no detectable difference"
CONFIDENCE = 0.95
DRAWS = 2000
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
    names = list(first[0].metrics())
    seeds = len(first)
    count = len(first[0].loss)

    def by_seed(weights: np.ndarray | None = None) -> np.ndarray:
        ours, theirs = ([[*run.metrics(weights).values()] for run in runs] for runs in (first, second))
        return np.subtract(theirs, ours)

    random = np.random.default_rng(0)
    observed = by_seed()
    resampled = np.array([by_seed(weights).mean(axis=0) for weights in resamples(count, draws, random)])
    seed_errors = random.standard_t(seeds - 1, (SEED_DRAWS, draws, 1)) * observed.std(axis=0, ddof=1) / seeds**0.5
    low, high = np.quantile(resampled + seed_errors, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], (0, 1)).tolist()
    return dict(zip(names, map(Difference, observed.mean(axis=0).tolist(), low, high), strict=True))


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    seed: int
    metrics: dict[str, float]
    scores: dict[str, Scores]  # by what the keys of a set's metrics begin with: eval/ or eval/NAME/


def summarise(runs: dict[str, list[FinishedRun]], splits: Splits, kind: Kind) -> dict[str, Any]:
    """`runs` has each model's runs, in the same order of seeds."""
    (baseline, first), *rest = runs.items()
    everyone = [run for own in runs.values() for run in own]
    keys = [key for key in first[0].metrics if all(key in run.metrics for run in everyone)]
    sets = {"eval/": splits.validation} | {f"eval/{name}/": examples for name, examples in splits.others.items()}
    majority = {
        prefix + name: value
        for prefix, examples in sets.items()
        for name, value in kind.score(examples, kind.majority(splits.train, examples)).metrics().items()
        if name != "loss" or value  # only a regression's has one
    }
    return {
        "task": kind.name,
        "baseline": baseline,
        "seeds": [run.seed for run in first],
        "examples": len(splits.validation),
        "sets": {name: len(examples) for name, examples in splits.others.items()},
        "confidence": CONFIDENCE,
        "runs": {model: [str(run.folder) for run in own] for model, own in runs.items()},
        "metrics": {
            model: {key: _spread([run.metrics[key] for run in own]) for key in keys} for model, own in runs.items()
        },
        "majority": majority,
        "differences": {model: _differences(first, own) for model, own in rest},
        "warnings": [*filter(None, (_collapse(model, own) for model, own in runs.items())), *map(str, splits.leaks)],
    }


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": float(np.mean(values)), "std": float(np.std(values, ddof=1)), "values": values}


def _differences(first: list[FinishedRun], second: list[FinishedRun]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix in first[0].scores:
        ours, theirs = ([run.scores[prefix] for run in runs] for runs in (first, second))
        differences = paired_differences(ours, theirs)
        if not np.array_equal(ours[0].targets, theirs[0].targets):
            del differences["loss"]  # a loss per token means something else under another tokenizer
        found |= {prefix + name: asdict(d) | {"verdict": _verdict(name, d)} for name, d in differences.items()}
    return found


def _verdict(metric: str, difference: Difference) -> str:
    if not difference.is_detectable:
        return NO_DIFFERENCE
    return "better" if (difference.low > 0) == (BEST_MODES[metric] == "max") else "worse"


def _collapse(model: str, runs: list[FinishedRun]) -> str | None:
    if not (faults := [fault for run in runs if (fault := run.scores["eval/"].collapse)]):
        return None
    return (
        f"Warning: {model} {faults[0]} on the {VALIDATION} set in {len(faults)} of {len(runs)} runs, so its scores and "
        "differences say nothing about the model. Train for longer, or try another optim.lr."
    )
