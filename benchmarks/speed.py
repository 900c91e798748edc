"""Tokens/s and peak memory of `pretrain` and of `Trainer`, on the same model, batch, precision and dropout.

Each side trains in a process of its own. After a warm-up they take turns, and medians are compared.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.cases import CASES, TOKENIZERS, Case, toy
from benchmarks.pacing import Contestant
from benchmarks.peers import DEVICE
from benchmarks.results import report
from data_prep import Corpus, prepare, train_tokenizer
from pipeline.cli.pretrain.demo import write_standard_library
from pipeline.config import ModelConfig, ObjectiveConfig
from pipeline.config.families import FAMILIES
from pipeline.model.architecture import fit_to_corpus, load_architecture, skeleton
from pipeline.model.cost import FlopCount
from pipeline.objectives import CheckedObjective
from pipeline.system.hardware import DTYPES, choose_precision, device_name

MATRIX_SIZE = {"cpu": 2048, "cuda": 8192}
SIDES = {
    "trainer": "Trainer, best flags",
    "trainer-tuned": "Trainer, best flags, our CPU settings",
    "trainer-default": "Trainer, default flags",
    "pretrain-isolated": "pretrain, documents isolated",
    "trainer-speed-up": "Trainer, best flags, speed_up",
    "trainer-default-speed-up": "Trainer, default flags, speed_up",
    "pretrain-eager": "pretrain, compile=false",
    "pretrain-loss": "pretrain, compile=loss",
    "pretrain-cuda_graphs": "pretrain, compile=cuda_graphs",
    "litgpt": "litgpt",
    "pretrain-other": "pretrain, the other checkout",
    "pretrain": "pretrain",
}
COLUMNS = {
    "trainer": "Best flags",
    "trainer-tuned": "Our CPU settings",
    "trainer-default": "Default flags",
    "litgpt": "litgpt",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["bert-small"], help=f"any of {', '.join(CASES)}")
    parser.add_argument("--peers", nargs="*", choices=[*SIDES][:-3], default=[*SIDES][:3])
    parser.add_argument("--litgpt", metavar="PYTHON", help="the Python of an environment with litgpt, for Llama cases")
    parser.add_argument("--other", metavar="FOLDER", help="another checkout, whose pretrain also takes part")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="least length of a turn")
    parser.add_argument("--offline", action="store_true", help="train a tokenizer; the models keep their sizes")
    parser.add_argument("--toy", action="store_true", help="tiny and uncompiled: only shows that the script runs")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases:
            case = toy(CASES[name]) if options.toy else CASES[name]
            corpus = make_corpus(Path(scratch), case.family, options.offline)
            compare(name, case, corpus, Path(scratch) / name, options)


def make_corpus(scratch: Path, family: str, offline: bool) -> Corpus:
    text, tokenizer = scratch / "text.jsonl", scratch / f"tokenizer-{family}"
    if not text.exists():
        write_standard_library(text)
        text.write_text("".join(text.read_text().splitlines(keepends=True)[:400]))
    if offline and not tokenizer.exists():
        train_tokenizer(text, out=tokenizer, vocab_size=2048, style="encoder" if family == "mlm" else "decoder")
    return prepare(text, tokenizer=tokenizer if offline else TOKENIZERS[family], out=scratch / family, validation=0)


def compare(name: str, case: Case, corpus: Corpus, folder: Path, options: argparse.Namespace) -> None:
    config = ModelConfig(type=case.model_type, config=case.config)
    architecture = load_architecture(config)
    fit_to_corpus(architecture, FAMILIES[case.family], config, corpus.load_tokenizer(), case.block_size)
    architecture.save_pretrained(folder / "model")
    precision = choose_precision(None, DEVICE, overflows_fp16=case.family == "span")
    extras = {"corpus": str(corpus.path), "compile": not options.toy, "precision": precision}
    (folder / "case.json").write_text(json.dumps(asdict(case) | extras))

    commands = {side: [sys.executable, "-m", "benchmarks.speed_side", side] for side in (*options.peers, "pretrain")}
    if options.litgpt and case.model_type == "llama":
        commands["litgpt"] = [options.litgpt, "-m", "benchmarks.litgpt_side"]
    if options.other:
        commands["pretrain-other"] = ["env", "-C", options.other, f"PYTHONPATH={Path(options.other).resolve()}"]
        commands["pretrain-other"] += [sys.executable, "-m", "benchmarks.speed_side", "pretrain-other"]
    with ExitStack() as cleanup:
        sides = {
            side: cleanup.enter_context(closing(Contestant([*command, str(folder)], folder / f"{side}.log")))
            for side, command in commands.items()
        }
        for contestant in sides.values():
            contestant.result()
        rounds, matrix_rates = [], []
        for _ in range(options.repeats):
            rounds.append({side: contestant.burst(options.seconds) for side, contestant in sides.items()})
            matrix_rates.append(matrix_rate(64 if options.toy else MATRIX_SIZE[DEVICE.type], precision))

    tokens = case.batch_size * case.block_size
    speed = {side: tokens * median(turn[side]["steps_per_s"] for turn in rounds) for side in sides}
    memory = {side: rounds[-1][side]["peak_bytes"] for side in sides}
    flops, peak = flops_per_token(case, architecture, corpus), median(matrix_rates)
    print(f"\n{name}: batch {case.batch_size} x {case.block_size}, {precision}, {device_name(DEVICE)}")
    print(f"Utilisation is the needed FLOP/s over those of a large matrix product, {peak / 1e9:,.0f} GFLOP/s.")
    print(f"{'':40}{'tokens/s':>10}{'utilisation':>13}{'peak MB':>9}   pretrain's speed and memory against it")
    for side in filter(sides.get, SIDES):
        ratios = f"{speed['pretrain'] / speed[side]:.2f}x  {memory['pretrain'] / memory[side]:.2f}x"
        figures = f"{speed[side]:10,.0f}{speed[side] * flops / peak:13.0%}{memory[side] / 1e6:9,.0f}"
        print(f"{SIDES[side]:40}{figures}   {ratios}")

    def against(side: str, peer: str) -> str:
        return f"{speed[side] / speed[peer]:.2f}, {memory[side] / memory[peer]:.2f}"

    work = f"`{name}`, {precision}"
    if changed := [side for side in sides if side.endswith("-speed-up") and side.removesuffix("-speed-up") in sides]:
        plain = {side: side.removesuffix("-speed-up") for side in changed}
        report("speed-up", [{"Work": work} | {COLUMNS[peer]: against(side, peer) for side, peer in plain.items()}])
    elif peers := {column: against("pretrain", side) for side, column in COLUMNS.items() if side in sides}:
        row = {"Work": work, "Tokens/s": f"{speed['pretrain']:,.0f}", "Peak MB": f"{memory['pretrain'] / 1e6:,.0f}"}
        report("speed", [row | {"Utilisation": f"{speed['pretrain'] * flops / peak:.0%}"} | peers])
    sys.stdout.flush()


def matrix_rate(size: int, precision: str) -> float:
    matrix = torch.randn(size, size, device=DEVICE, dtype=DTYPES[precision])
    (matrix @ matrix)[0, 0].item()
    start = time.perf_counter()
    [matrix @ matrix for _ in range(4)][-1][0, 0].item()
    return 4 * 2 * size**3 / (time.perf_counter() - start)


def flops_per_token(case: Case, architecture: Any, corpus: Corpus) -> float:
    """Only work that is needed: the head counts on targets alone."""
    family = FAMILIES[case.family]
    objective = CheckedObjective(ObjectiveConfig(), family, corpus.load_tokenizer())
    row = objective.collate(corpus.blocks("train", case.block_size)[0][None], np.zeros(1, np.uint64))
    flops = FlopCount.of(skeleton(architecture, family, ModelConfig()), family)
    return flops(1, row["input_ids"].size, int((row["labels"] >= 0).sum())) / case.block_size


if __name__ == "__main__":
    main()
