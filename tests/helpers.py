"""Tiny models and runs on the committed corpus."""

import json
import signal
from pathlib import Path

import torch
from safetensors.torch import load_file

from blocktrain import pretrain
from pipeline import cli
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.launch.processes import Processes
from pipeline.runs.folder import RunFolder
from pipeline.tasks import make_task
from pipeline.training.assemble import assemble
from pipeline.training.resuming import new_run
from pipeline.training.startup import start_up

CORPUS = Path(__file__).parent / "fixtures" / "corpus-v1"
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SHAPE | {"intermediate_size": 64}
DECODER = ENCODER | {"num_key_value_heads": 2}
BERT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# No dropout unless a test turns it on.
MODELS = {
    "bert": ENCODER | BERT_DROPOUT,
    "roberta": ENCODER | BERT_DROPOUT,
    "distilbert": SHAPE | {"hidden_dim": 64, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": ENCODER | {"local_attention": 8},
    "gpt2": SHAPE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": DECODER,
    "gemma2": DECODER | {"head_dim": 16, "final_logit_softcapping": 0.5, "sliding_window": 6},
    "granite": DECODER | {"logits_scaling": 4.0},
    "mixtral": DECODER | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "t5": SHAPE | {"d_kv": 16, "d_ff": 64, "dropout_rate": 0.0},
}


def tiny(out, model="bert", **settings):
    """A config as a dict of dotted keys. `train__steps=3` stands for train.steps."""
    return {
        "out": str(out),
        "model.type": model,
        "model.config": MODELS.get(model, {}),
        "data.path": str(CORPUS),
        "data.block_size": 32,
        "train.steps": 6,
        "train.batch_size": 8,
        "train.precision": "fp32",
        "train.compile": False,
        "optim.lr": 1e-3,
        "eval.max_blocks": 12,
        "log.every": 1,
    } | {key.replace("__", "."): value for key, value in settings.items()}


def run(out, model="bert", **settings):
    return pretrain(tiny(out, model, **settings))


def load(config):
    return load_config(PretrainConfig, config)


def flags(config):
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in config.items()]


def command(*words, program=cli):
    """Run a command, `pretrain` by default, in this process. Returns its exit status."""
    try:
        program.main([str(word) for word in words])
    except SystemExit as ending:
        return ending.code
    return 0


def history(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def status(out):
    """The content of run.json."""
    return json.loads((Path(out) / "run.json").read_text())


def assembled(config):
    """The parts of a new run, with nothing written."""
    startup = start_up(load(config), make_task, Processes())
    return assemble(startup, new_run(startup), RunFolder(startup.config.folder))


def column(out, key="train/loss"):
    return [row[key] for row in history(out) if key in row]


def weights(out):
    return load_file(Path(out) / "model" / "model.safetensors")


def same_weights(first, second):
    ours, theirs = weights(first), weights(second)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


class StopAt:
    """A hook that interrupts the run as a scheduler would."""

    def __init__(self, step):
        self.step = step

    def on_step(self, view):
        if view.step == self.step:
            signal.raise_signal(signal.SIGUSR1)


def files(folder):
    """Every file's content and time, to show that nothing was touched."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def results(out):
    """The history without its timings."""
    return [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in history(out)]
