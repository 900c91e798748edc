"""Two other ways to an encoder, judged by fine-tuning: from a decoder, and by replaced-token detection.

    python -m benchmarks.encoders decoder TEXT --out FOLDER --steps N [--model NAME] [finetune's flags]
    python -m benchmarks.encoders rtd TEXT --out FOLDER [--seconds N] [finetune's flags]

finetune's flags name the task, with data.train, data.validation and eval.sets.test. The same command resumes.
"""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.continuing import GAIN, compare
from benchmarks.results import report
from blocktrain import prepare, pretrain, train_tokenizer
from pipeline.batch import NO_TARGET
from pipeline.cli import finetune
from pipeline.objectives.mlm import MaskedTokens
from pipeline.runs.folder import RunFolder

SMOL = "HuggingFaceTB/SmolLM2-135M"
PRESET = "modernbert-tiny"
OBJECTIVES = ("mlm", "rtd")
MASK_RATES = (0.15, 0.4)
RATES = (1e-3, 3e-3, 1e-2)
TIMED_STEPS = 30


class PreviousPosition(MaskedTokens):
    """Predict a masked token one position earlier, where the decoder has learnt to (LLM2Vec)."""

    def collate(self, blocks, keys):
        batch = super().collate(blocks, keys)
        return batch | {"labels": np.pad(batch["labels"][:, 1:], ((0, 0), (0, 1)), constant_values=NO_TARGET)}


def compared(models, out, flags):
    """Fine-tune the models, which are by title. Return a row for each, with its difference from the first."""
    comparison = compare(models.values(), out, flags)
    key = headline(comparison["runs"][comparison["baseline"]][0]).replace("eval/", "eval/test/")
    rows = []
    for title, model in models.items():
        spread = comparison["metrics"][str(model)][key]
        row = {"Model": title, "Seeds": ", ".join(f"{value:.3f}" for value in spread["values"])}
        row["Mean"] = f"{spread['mean']:.3f}"
        if str(model) != comparison["baseline"]:
            gain = comparison["differences"][str(model)][key]
            row["Against the first"] = GAIN.format(**gain)
        rows.append(row)
    return rows


def headline(run):
    return RunFolder(run).read_status().run.facts["headline"]


def decoder(options, flags):
    both_ways = options.out / "bidirectional"
    if not both_ways.exists():
        model = AutoModelForCausalLM.from_pretrained(options.model)
        model.config.is_causal = False
        model.save_pretrained(both_ways)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(both_ways)
    models = {"as it is": options.model, "only made bidirectional": both_ways}
    for position, objective in (("own", "mlm"), ("previous", PreviousPosition)):
        masked = pretrain(
            out=options.out / position,
            model={"name": options.model, "bidirectional": True},
            data={"text": options.text, "block_size": 128},
            objective={"name": objective},
            train={"steps": options.steps, "batch_size": 4, "compile": False},
            eval={"every": options.steps, "max_blocks": 16},
        )
        minutes = masked.history[-1]["perf/elapsed_s"] / 60
        models[f"masked for {minutes:.0f} minutes, predicted at the {position} position"] = masked.model
    report("decoder", compared(models, options.out / "compare", flags))


def rtd(options, flags):
    tokenizer = options.out / "tokenizer"
    if not tokenizer.exists():
        train_tokenizer(options.text, out=tokenizer, vocab_size=options.vocab_size)
    corpus = prepare(options.text, tokenizer=tokenizer, out=options.out / "corpus", block_size=64)

    def pretrained(objective, mask_rate, lr, steps):
        return pretrain(
            PRESET,
            out=options.out / f"{objective}-{mask_rate}-{lr}-{steps}",
            data={"path": corpus.path},
            objective={"name": objective, "mask_rate": mask_rate},
            optim={"lr": lr},
            train={"steps": steps, "compile": False},
            eval={"every": steps, "max_blocks": 16},
            checkpoint={"every": steps},
        )

    def validation_score(run):
        out = run.model.parent.with_name(f"{run.model.parent.name}-tuned")
        untested = [flag for flag in flags if not flag.startswith(("--eval.sets", "--seeds"))]
        finetune.main([f"--model.name={run.model}", f"--out={out}", *untested])
        return RunFolder(out).read_status().results[headline(out)]

    models = {}
    for objective in OBJECTIVES:
        runs = {}
        for mask_rate in MASK_RATES:
            timed = pretrained(objective, mask_rate, RATES[1], TIMED_STEPS).history[-1]
            steps = round(options.seconds * timed["perf/tokens_per_s"] / (timed["train/tokens"] / TIMED_STEPS))
            runs |= {(mask_rate, lr): pretrained(objective, mask_rate, lr, steps) for lr in RATES}
        scores = {settings: validation_score(run) for settings, run in runs.items()}
        print(objective, scores)
        mask_rate, lr = max(scores, key=scores.get)
        best = runs[mask_rate, lr]
        seconds = best.history[-1]["perf/elapsed_s"]
        models[f"`{objective}`, masking {mask_rate:g} at {lr:g}: {best.step:,} steps in {seconds:.0f} s"] = best.model
    models["not pretrained"] = pretrained("mlm", MASK_RATES[0], 0.0, 1).model
    report("rtd", compared(models, options.out / "compare", flags))


def main(arguments=None):
    parts = {part.__name__: part for part in (decoder, rtd)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, help="to pretrain on")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=SMOL, help="decoder")
    parser.add_argument("--steps", type=int, default=200, help="decoder: of masked training")
    parser.add_argument("--seconds", type=float, default=60, help="rtd: of each pretraining run")
    parser.add_argument("--vocab-size", type=int, default=8192, help="rtd")
    options, flags = parser.parse_known_args(arguments)
    parts[options.part](options, flags)


if __name__ == "__main__":
    main()
