"""Changes to the masked preset, each alone: the held-out loss after equally many steps, and the seconds that they take.

    python -m benchmarks.recipes FOLDER TEXT [--steps N] [--seeds N] [--only NAME...]

Each result is kept in FOLDER and none is repeated, so give a new folder for another text.
"""

import argparse
import json
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.loss_sides import PRESETS, Sides, recipe_of
from benchmarks.results import report
from pipeline.config.files import read_config_file
from pipeline.objectives.mlm import MaskedTokens
from pipeline.optim import optimizers

PRESET = read_config_file(PRESETS["mlm"])
DECODER = read_config_file(PRESETS["causal"])["model"]
APART = "Muon on query, key and value apart"  # as the product does; the other rows take the fused matrix whole
LONGER = "a quarter more steps"  # the yardstick: what a change must gain to save a fifth of the time


class CautiousDecay:
    """Decay only the weights that the update also moves towards zero (Chen and others, 2025)."""

    def on_start(self, run):
        self.before = {each: each.detach().clone() for each in run.model.parameters() if each.ndim > 1}

    def on_step(self, run):
        for group in run.optimizer.param_groups:
            for weight in filter(self.before.__contains__, group["params"]):
                before = self.before[weight]
                shrinks = (before - weight) * before >= 0
                weight.sub_(before * shrinks, alpha=group["lr"] * PRESET["optim"]["weight_decay"])
                before.copy_(weight)


class MixedRates:
    """Mask half of the blocks at a low rate, and the others at a high one."""

    family = "mlm"

    def __init__(self, tokenizer):
        self.low = MaskedTokens(tokenizer, 0.2)
        self.high = MaskedTokens(tokenizer, 0.6)
        self.most_targets = self.high.most_targets

    def collate(self, blocks, keys):
        is_high = (keys % 2 == 1)[:, None]
        low = self.low.collate(blocks, keys)
        return {name: np.where(is_high, high, low[name]) for name, high in self.high.collate(blocks, keys).items()}


class Stopwatch:
    def on_step(self, run):
        self.last = time.perf_counter()
        if run.step == 1:
            self.first = self.last


def changes(corpus):
    """Return the settings of each change, by its name."""

    def with_unigram_head(model):
        counts = torch.from_numpy(corpus.token_counts("train")) + 1.0
        model.get_output_embeddings().bias.data.copy_((counts / counts.sum()).log())
        return model

    groups = PRESET["optim"]["groups"]
    falling = [{"at": at, "objective": {"mask_rate": rate}} for at, rate in ((0.4, 0.3), (0.6, 0.22), (0.8, 0.15))]
    switch = {"at": 0.25, "model": {"bidirectional": True}, "objective": {"name": "mlm"}}
    return {
        "none": {},
        LONGER: {},
        "a head that starts at the unigram distribution": {"model": PRESET["model"] | {"transform": with_unigram_head}},
        "a mask rate that falls from 0.4 to 0.15": {"phases": falling},
        APART: {},
        "embeddings at 5 times the rate": {"optim.groups": [{"match": "embed", "lr_scale": 5}, *groups]},
        "the head at 0.3 times the rate": {"optim.groups": [{"match": "head", "lr_scale": 0.3}, *groups]},
        "cautious weight decay": {"optim.weight_decay": 0, "hooks": [CautiousDecay]},
        "mask rates of 0.2 and 0.6": {"objective.name": MixedRates},
        "Llama, bidirectional": {"model": DECODER | {"bidirectional": True}},
        "Llama, causal for a quarter": {"model": DECODER, "phases": [switch]},
    }


def trial(sides, name, seed, steps):
    """Return the loss, and the seconds from the first step to the last."""
    stopwatch = Stopwatch()
    settings = changes(sides.corpus)[name]
    settings["hooks"] = [*settings.get("hooks", []), stopwatch]
    steps = round(1.25 * steps) if name == LONGER else steps
    with (
        tempfile.TemporaryDirectory() as out,
        nullcontext() if name == APART else patch.object(optimizers, "fused_parts", lambda _: {}),
    ):
        return sides.score(sides.run_preset(out, seed, steps, **settings)), stopwatch.last - stopwatch.first


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path, help="any input of prep")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="NAME", default=[""], help="the changes whose names hold these")
    options = parser.parse_args(arguments)
    sides = Sides.prepared("mlm", options.text, options.folder)
    rows = []
    for name in changes(sides.corpus):
        if not any(part in name for part in options.only):
            continue
        results = []
        for seed in range(options.seeds):
            file = options.folder / f"{recipe_of('mlm')}-{options.steps}-{name}-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(trial(sides, name, seed, options.steps)))
            results.append(json.loads(file.read_text()))
        losses, seconds = zip(*results, strict=True)
        row = {"Change": name, "Losses": ", ".join(f"{loss:.3f}" for loss in losses)}
        rows.append(row | {"Mean": f"{fmean(losses):.3f}", "Seconds": f"{fmean(seconds):.0f}"})
    report("recipes", rows)


if __name__ == "__main__":
    main()
