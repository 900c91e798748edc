"""The two sides of benchmarks/time_to_loss.py. As a command, one of them takes turns at being timed."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForLanguageModeling, PreTrainedModel, TrainerCallback

from benchmarks.pacing import Pacer
from benchmarks.peers import best_flags, make_trainer
from blocktrain import pretrain
from data_prep import Corpus, open_corpus, prepare, train_tokenizer
from pipeline.config import PretrainConfig
from pipeline.config.files import read_config_file
from pipeline.config.loader import load_config
from pipeline.model.build import build_model
from pipeline.pretraining.task import pretraining_task

PRESETS = {"mlm": "modernbert-tiny", "causal": "llama-tiny"}
BLOCK_SIZE = 64
VOCABULARY = 8192
SCORED_BLOCKS = 1024
ENDLESS = 10**6


class Paced(Pacer, TrainerCallback):
    def on_step_end(self, *_: object, **__: object) -> None:
        self.tick()


class PacedHook(Pacer):
    def on_step(self, _: object) -> None:
        self.tick()


def recipe_of(family: str) -> str:
    """Tells a preset's losses from those that it had before an edit."""
    return xxhash.xxh3_64_hexdigest(json.dumps(read_config_file(PRESETS[family]), sort_keys=True).encode())


@dataclass(frozen=True)
class Sides:
    """`Trainer` and the family's preset, on one corpus."""

    family: str
    corpus: Corpus

    @classmethod
    def prepared(cls, family: str, text: Path, folder: Path) -> "Sides":
        tokenizer = folder / f"tokenizer-{family}"
        if not tokenizer.exists():
            style = "encoder" if family == "mlm" else "decoder"
            train_tokenizer(text, out=tokenizer, vocab_size=VOCABULARY, style=style)
        return cls(family, prepare(text, tokenizer=tokenizer, out=folder / family, block_size=BLOCK_SIZE))

    def trainer_loss(self, seed: int, steps: int, batch_size: int, lr: float) -> float:
        with tempfile.TemporaryDirectory() as out:
            self.run_trainer(out, seed, steps, batch_size, lr).save_pretrained(out)
            return self.score(Path(out))

    def preset_loss(self, seed: int, steps: int) -> float:
        with tempfile.TemporaryDirectory() as out:
            return self.score(self.run_preset(out, seed, steps))

    def run_trainer(
        self, out: str, seed: int, steps: int, batch_size: int, lr: float, compiled: bool = False, paced: bool = False
    ) -> PreTrainedModel:
        torch.manual_seed(seed)
        shape = {"model": read_config_file(PRESETS[self.family])["model"], "data.path": str(self.corpus.path)}
        model, _ = build_model(pretraining_task(load_config(PretrainConfig, shape)).model)
        settings: dict[str, Any] = {
            "output_dir": out,
            "seed": seed,
            "max_steps": steps,
            "per_device_train_batch_size": batch_size,
            "learning_rate": lr,
            "warmup_steps": steps // 20,
            "weight_decay": 0.01,
            "adam_beta2": 0.98,
            "logging_strategy": "no",
        }
        settings |= best_flags(self.family, compiled)
        trainer = make_trainer(model, self.corpus, self.family, BLOCK_SIZE, **settings)
        if paced:
            trainer.add_callback(Paced())
        trainer.train()
        return model

    def run_preset(self, out: str, seed: int, steps: int, compiled: bool = False, **changes: Any) -> Path:
        preset = read_config_file(PRESETS[self.family])
        return pretrain(
            preset | {"model": changes.pop("model", preset["model"])},  # another model replaces the whole section
            out=out,
            seed=seed,
            data={"path": str(self.corpus.path)},
            train={"steps": steps, "compile": compiled, "processes": 1},
            eval={"every": steps, "max_blocks": 1},
            checkpoint={"every": steps, "minutes": None},
            **changes,
        ).model

    @torch.no_grad()
    def score(self, folder: Path) -> float:
        """Plain transformers code, on masks that are the same for every model."""
        (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
        model = getattr(transformers, name).from_pretrained(folder)
        blocks = self.corpus.blocks("validation")
        ids = torch.from_numpy(blocks.stacked(range(0, len(blocks), max(1, len(blocks) // SCORED_BLOCKS))))
        masking = DataCollatorForLanguageModeling(self.corpus.load_tokenizer(), mlm=self.family == "mlm", seed=1)
        total = targets = 0
        for rows in ids.split(32):
            batch = masking(list(rows))
            logits = model(input_ids=batch["input_ids"]).logits
            labels = batch["labels"]
            if self.family == "causal":
                logits, labels = logits[:, :-1], labels[:, 1:]
            total += cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").item()
            targets += int((labels != -100).sum())
        return total / targets


def take_turns(folder: str, out: str, family: str, side: str, batch_size: int, compiled: bool) -> None:
    sides = Sides(family, open_corpus(Path(folder) / family))
    if side == "Trainer":
        sides.run_trainer(out, 0, ENDLESS, batch_size, 1e-3, compiled, paced=True)
    else:
        sides.run_preset(out, 0, ENDLESS, compiled, hooks=[PacedHook()])


if __name__ == "__main__":
    take_turns(*json.loads(sys.argv[1]))
