"""Score the validation sets."""

from dataclasses import dataclass

import torch

from pipeline.config import EvalConfig
from pipeline.data.batches import Layout, Rows
from pipeline.engines import Engine
from pipeline.monitor.history import Row
from pipeline.task import Task


@dataclass
class Evaluator:
    config: EvalConfig
    engine: Engine
    layout: Layout
    task: Task

    def __call__(self, step: int) -> Row:
        """eval/loss is over the training sources, by their weights. Each of several sets also gets its own keys."""
        self.engine.module.eval()
        results = {name: self._score(rows) for name, rows in self.task.validation.items()}
        self.engine.module.train()
        shares = {name: share for name, share in self.task.validation_shares.items() if share and name in results}
        row: Row = {}
        for name, share in shares.items():
            for key, value in results[name].items():
                row[f"eval/{key}"] = row.get(f"eval/{key}", 0.0) + value * share / sum(shares.values())
        if len(results) > 1 or not shares:
            row |= {f"eval/{name}/{key}": value for name, result in results.items() for key, value in result.items()}
        return row | (self.task.extra_evaluation(self.engine, self.layout) if self.task.extra_evaluation else {})

    @torch.no_grad()
    def _score(self, rows: Rows) -> Row:
        totals, targets = torch.zeros(2, dtype=torch.float64, device=self.engine.processes.device), 0
        for micro_batch in self.layout.micro_batches(rows):
            totals += torch.stack(self.engine.score(micro_batch.tensors))
            targets += micro_batch.targets
        loss, correct, all_targets = self.engine.processes.sum([*totals.tolist(), targets])
        return {"loss": loss / max(1, all_targets), "accuracy": correct / max(1, all_targets)}
