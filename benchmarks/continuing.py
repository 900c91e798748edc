"""Continuing a published model: what it gains on a task, what it loses, and the run of the Hugging Face course.

    python -m benchmarks.continuing gain DATA --out FOLDER [--model NAME] [--text FILE] [finetune's flags]
    python -m benchmarks.continuing harm TEXT BANKING77.csv --out FOLDER [--model NAME] [pretrain's flags]
    python -m benchmarks.continuing replay TEXT GENERAL --out FOLDER [--model NAME] [pretrain's flags]
    python -m benchmarks.continuing course REVIEWS --out FOLDER [pretrain's flags]

DATA is a folder with train.jsonl, dev.jsonl and test.jsonl. The runs are long: the same command resumes them.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.peers import DEVICE
from benchmarks.results import report
from blocktrain import prepare
from pipeline import cli
from pipeline.cli import finetune
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.inference.evaluating import evaluate
from pipeline.runs.folder import RunFolder
from pipeline.runs.history import read_history

DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = 5
GAIN = "{mean:+.3f} ({low:+.3f} to {high:+.3f})"
REPLAY_SHARES = (0, 0.05)
PER_CLASS = 6  # sentences in one round of the probe
COURSE_PERPLEXITIES = ["21.75", "11.40", "10.90", "10.73"]  # chapter 7.3: at the start, and after each epoch
COURSE_EPOCH = 157  # steps
COURSE = [
    *(
        f"--train.steps={3 * COURSE_EPOCH}",
        "--train.batch_size=64",
        f"--eval.every={COURSE_EPOCH}",
        "--eval.max_blocks=1000",
    ),
    *("--optim.lr=5e-5", "--optim.schedule=linear", "--optim.warmup=0", "--optim.clip=0"),
]


def continued(model, out, *flags):
    cli.main([f"--model.name={model}", f"--out={out}", *flags])
    return RunFolder(out).read_status()


def compare(models, out, flags):
    finetune.main(["compare", *map(str, models), f"--out={out}", *flags])
    return json.loads((out / "comparison.json").read_text())


def gain(options, flags):
    (data,) = options.paths
    model = options.model or DISTILBERT
    run = options.out / "continued"
    status = continued(model, run, f"--data.text={options.text or data / 'train.jsonl'}")
    splits = [f"--data.train={data}/train.jsonl", f"--data.validation={data}/dev.jsonl"]
    shared = [f"--eval.sets.test={data}/test.jsonl", f"--seeds={SEEDS}"]
    comparison = compare([model, run / "model"], options.out / "compare", [*splits, *shared, *flags])
    before, after = comparison["metrics"].values()
    (differences,) = comparison["differences"].values()
    (corpus,) = status.run.facts["corpora"].values()
    row = {
        "Set and model": f"{data.name}, {model.rpartition('/')[2]}",
        "Tokens": f"{corpus['tokens']['train']:,}",
        "Passes": f"{status.run.settings['train.tokens'] / corpus['tokens']['train']:.0f}",
        "Drift": f"{status.results['eval/drift']:.2f}",
    }
    for title, key in (("Macro F1", "eval/test/macro_f1"), ("Accuracy", "eval/test/accuracy")):
        row[title] = f"{before[key]['mean']:.3f} to {after[key]['mean']:.3f}"
        row[f"{title}: gain"] = GAIN.format(**differences[key])
    report("continuing", [row])


@torch.inference_mode()
def neighbour_accuracy(name, path):
    """How often a sentence's nearest neighbour has its class, among PER_CLASS of each. The mean of disjoint rounds."""
    by_class = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for record in csv.DictReader(file):
            by_class[record["category"]].append(record["text"])
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name).to(DEVICE)

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(sums).cpu()

    rounds = min(map(len, by_class.values())) // PER_CLASS
    vectors = torch.stack([embed(texts[: rounds * PER_CLASS]) for texts in by_class.values()])
    classes = torch.arange(len(by_class)).repeat_interleave(PER_CLASS)
    hits = []
    for part in vectors.split(PER_CLASS, dim=1):
        similarities = (part.flatten(0, 1) @ part.flatten(0, 1).T).fill_diagonal_(-1)
        hits.append(classes[similarities.argmax(dim=1)] == classes)
    return torch.cat(hits).float().mean().item()


def harm(options, flags):
    text, probe = options.paths
    model = options.model or MINILM
    status = continued(model, options.out, f"--data.text={text}", *flags)
    row = {
        "Text and settings": f"{text.parent.name}, {' '.join(f'`{flag}`' for flag in flags) or 'the defaults'}",
        "Steps": f"{status.saved_step:,}",
        "Loss": f"{status.results['eval/loss']:.2f}",
        "Drift": f"{status.results['eval/drift']:.4f}",
        "Probe before": f"{neighbour_accuracy(model, probe):.3f}",
        "After": f"{neighbour_accuracy(options.out / 'model', probe):.3f}",
    }
    report("continuing-harm", [row])


def replay(options, flags):
    model = options.model or DISTILBERT
    corpora = {name: str(options.out / name) for name in ("own", "general")}
    for text, corpus in zip(options.paths, corpora.values(), strict=True):
        prepare(text, tokenizer=model, out=corpus, block_size=128, validation=0.05)

    def losses(title, model):
        row = {"Model": title}
        for name, corpus in corpora.items():
            config = load_config(PretrainConfig, {"model.name": str(model), "data.path": corpus})
            row[f"Loss on {name} text"] = f"{evaluate(config, is_export=False)['eval/loss']:.2f}"
        return row

    rows = [losses("the start", model)]
    for share in REPLAY_SHARES:
        sources = [{"path": corpora["own"], "weight": 1 - share}, {"path": corpora["general"], "weight": share}]
        run = options.out / f"replay-{share}"
        continued(model, run, f"--data.sources={json.dumps(sources)}", *flags)
        rows.append(losses(f"continued, with {share:.0%} general text", run / "model"))
    plain = options.out / "replay-0"
    cli.main(["export", str(plain), "--merge-base=0.5"])
    rows.append(losses("continued with 0%, then `--merge-base 0.5`", next((plain / "exports").glob("step-*"))))
    report("continuing-replay", rows)


def course(options, flags):
    (reviews,) = options.paths
    model = options.model or DISTILBERT
    corpus = options.out / "corpus"
    prepare(reviews, tokenizer=model, out=corpus, block_size=128, validation=0.1)
    continued(model, options.out, f"--data.path={corpus}", *COURSE, *flags)
    rows = read_history(options.out / "metrics.jsonl")
    ours = [f"{row['eval/perplexity']:.2f}" for row in rows if row["step"] % COURSE_EPOCH == 0]
    columns = ["Perplexity", "At the start", "After epoch 1", "After epoch 2", "After epoch 3"]
    sides = [["the course", *COURSE_PERPLEXITIES], [f"pretrain, {model.rpartition('/')[2]}", *ours]]
    report("course", [dict(zip(columns, side, strict=True)) for side in sides])


def main(arguments=None):
    parts = {part.__name__: part for part in (gain, harm, replay, course)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--text", type=Path, help="gain: the text to continue on (DATA/train.jsonl)")
    options, flags = parser.parse_known_args(arguments)
    parts[options.part](options, flags)


if __name__ == "__main__":
    main()
