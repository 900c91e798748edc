"""Tiny labelled sets, and `finetune` run in this process."""

import json
import random
from functools import cache

from pipeline.cli import finetune as cli
from pipeline.finetuning.settings import FinetuneConfig
from pipeline.launch.processes import Processes
from pipeline.runs.folder import RunFolder
from pipeline.runs.settings import config_from_arguments
from pipeline.tasks import make_task
from pipeline.training.assemble import assemble
from pipeline.training.resuming import new_run
from pipeline.training.startup import start_up
from tests import helpers
from tests.helpers import flags

FILLER = ["the", "a", "of", "to", "and", "in", "is", "it", "that", "for"]
NAMES = {"one": "PER", "two": "LOC"}
CUES = {"NA": "one", "très bien": "two", "007": "three"}  # labels that other tools would convert


def records(count=48, seed=0):
    """Texts of varying length, whose first word gives the label away."""
    rng = random.Random(seed)
    return [
        {"text": " ".join([CUES[label], *rng.choices(FILLER, k=rng.randint(2, 10))]), "label": label}
        for label in [*CUES] * (count // len(CUES))
    ]


def tagged(count=48, seed=0):
    """Sentences in which `one` and `two` begin entities, and a `three` after them goes on with one."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        pairs = []
        for word in [rng.choice([*NAMES]), *rng.choices([*FILLER, *NAMES], k=rng.randint(2, 6))]:
            pairs.append((word, f"B-{NAMES[word]}" if word in NAMES else "O"))
            pairs += [("three", "I-PER")] * (word == "one" and rng.random() < 0.5)
        rows.append({"tokens": [word for word, _ in pairs], "tags": [tag for _, tag in pairs]})
    return rows


def graded(count=48, seed=0):
    values = {"NA": -1.0, "très bien": 0.25, "007": 1.5}
    return [row | {"label": values[row["label"]]} for row in records(count, seed)]


def multi_labelled(count=48, seed=0):
    labels = {"NA": [], "très bien": ["a"], "007": ["a", "b"]}
    return [row | {"label": labels[row["label"]]} for row in records(count, seed)]


def spelt_out(count=48, seed=0):
    return [row | {"label": CUES[row["label"]] + " it"} for row in records(count, seed)]


MAKERS = {"tokens": tagged, "regression": graded, "multi-label": multi_labelled, "classification": records}
MAKERS["text-to-text"] = spelt_out


def task_files(folder, task, held=12):
    """Settings for a run of this task, with a validation set that `MAKERS[task](held, 1)` gives again."""
    folder.mkdir(exist_ok=True)
    train, validation = write(folder / "a.jsonl", MAKERS[task]()), write(folder / "b.jsonl", MAKERS[task](held, 1))
    return {"task": task, "data__train": train, "data__validation": validation}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def settings(folder, model, **changes):
    """Flags for a run in folder/run. `train__steps=3` stands for train.steps."""
    folder.mkdir(exist_ok=True)
    config = {
        "out": str(folder / "run"),
        "model.name": str(model),
        "data.train": write(folder / "train.jsonl", records()),
        "train.batch_size": 8,
        "train.epochs": None if "train__steps" in changes else 3,
        "train.precision": "fp32",
        "optim.lr": 3e-3,
        "log.every": 1,
    } | {key.replace("__", "."): value for key, value in changes.items()}
    return flags({key: value for key, value in config.items() if value is not None})


def command(*words):
    return helpers.command(*words, program=cli)


def finetune(folder, model, **changes):
    assert command(*settings(folder, model, **changes)) == 0
    return folder / "run"


@cache
def tuned(pretrained, task):
    """A run that has learnt the task, made once for all tests. Its validation set is `MAKERS[task](12, 1)`."""
    base = pretrained("t5" if task == "text-to-text" else "bert")
    folder = base.parents[1] / f"tuned-{task}"
    recipe = {"train__epochs": 12, "optim__lr": 5e-3}
    if task in ("multi-label", "text-to-text"):
        recipe = {"train__epochs": 14, "optim__lr": 1e-2}
    return finetune(folder, base, eval__every=500, **task_files(folder, task), **recipe)


def assembled(folder, model, **changes):
    """The parts of a new run, with nothing trained or written."""
    startup = start_up(
        config_from_arguments(FinetuneConfig, settings(folder, model, **changes)), make_task, Processes()
    )
    return assemble(startup, new_run(startup), RunFolder(startup.config.folder))


def results(run):
    return helpers.status(run)["results"]
