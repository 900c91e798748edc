"""One process, or DDP: every process holds the whole model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from pipeline.engines.base import Engine
from pipeline.model.scorer import Scorer


class Replicated(Engine):
    @property
    def name(self) -> str:
        return "ddp" if self.processes.count > 1 else "single process"

    def place(self, scorer: Scorer) -> nn.Module:
        return self.processes.accelerator.prepare_model(scorer)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.processes.accelerator.no_sync(self.module)
