"""Score the validation sets."""

import math

import torch

from pipeline.config import EvalConfig
from pipeline.data.batches import NO_TARGET, Layout, MicroBatch, Rows
from pipeline.engines import Engine
from pipeline.model.scorer import Scoring
from pipeline.monitor.history import Row
from pipeline.monitor.metrics import UserMetrics, joined
from pipeline.task import Task

LARGEST_EXPONENT = 700


class Evaluator:
    def __init__(self, config: EvalConfig, engine: Engine, layout: Layout, task: Task) -> None:
        self.engine, self.layout, self.task = engine, layout, task
        self.metrics = UserMetrics([] if task.scores_own_metrics else config.metrics)
        self._text_bytes: dict[str, int] = {}  # of this process's targets in each set

    def __call__(self, step: int) -> Row:
        """eval/loss is over the training sources, by their weights. Each of several sets also gets its own keys."""
        self.engine.module.eval()
        results = {name: self._score(step, name, rows) for name, rows in self.task.validation.items()}
        self.engine.module.train()
        shares = {name: share for name, share in self.task.validation_shares.items() if share and name in results}
        row: Row = {}
        for key in dict.fromkeys(key for name in shares for key in results[name]):
            giving = {name: share for name, share in shares.items() if key in results[name]}
            row[key] = sum(results[name][key] * (share / sum(giving.values())) for name, share in giving.items())
        if "eval/perplexity" in row:
            row["eval/perplexity"] = _perplexity(row["eval/loss"])
        if len(results) > 1 or not shares:
            for name, result in results.items():
                for key, value in result.items():
                    row = joined(row, {f"eval/{name}/{key.removeprefix('eval/')}": value})
        extra = self.task.extra_evaluation
        return joined(row, extra(self.engine, self.layout, step) if extra else {})

    @torch.no_grad()
    def _score(self, step: int, name: str, rows: Rows) -> Row:
        engine, scoring = self.engine, self.task.scoring
        totals, targets = torch.zeros(2, dtype=torch.float64, device=engine.processes.device), 0
        counts_bytes = scoring.family == "causal" and not scoring.own_loss and name not in self._text_bytes
        self._text_bytes.setdefault(name, 0)
        for micro_batch in self.layout.micro_batches(rows):
            totals += torch.stack(engine.score(micro_batch.tensors))
            targets += micro_batch.targets
            if counts_bytes:
                self._text_bytes[name] += self._bytes_in(micro_batch)
            if self.metrics:
                self.metrics.add_batch(step, engine, micro_batch, rows, self.layout)
        loss, correct, count, text_bytes = engine.processes.sum([*totals.tolist(), targets, self._text_bytes[name]])
        row = loss_metrics("eval", loss / max(1, count), correct / max(1, count), scoring)
        if text_bytes:
            row["eval/bits_per_byte"] = loss / math.log(2) / text_bytes
        return joined(row, self.metrics.means(engine.processes))

    def _bytes_in(self, micro_batch: MicroBatch) -> int:
        targets = [row[row != NO_TARGET].tolist() for row in micro_batch.tensors["labels"][:, 1:]]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return sum(len(self.task.tokenizer.decode(row, **options).encode()) for row in targets if row)


def loss_metrics(section: str, loss: float, accuracy: float, scoring: Scoring) -> Row:
    """The user's own loss has no accuracy, and a classifier no perplexity."""
    row = {f"{section}/loss": loss}
    if not scoring.own_loss:
        row[f"{section}/accuracy"] = accuracy
        if scoring.family != "classification":
            row[f"{section}/perplexity"] = _perplexity(loss)
    return row


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, LARGEST_EXPONENT))
