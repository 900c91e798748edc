"""One process, or DDP: every process holds the whole model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.engines.base import Engine
from pipeline.engines.memory import crowding_warning
from pipeline.model.cost import parameter_count
from pipeline.model.scorer import Scorer
from pipeline.notices import notify


class Replicated(Engine):
    @property
    def name(self) -> str:
        return "ddp" if isinstance(self.module, DistributedDataParallel) else "single process"

    def place(self, scorer: Scorer) -> nn.Module:
        if warning := crowding_warning(parameter_count(scorer), self.config, self.optim_config, self.processes):
            notify(warning)
        if self.processes.count == 1:
            return scorer.to(self.processes.device)
        # Searching for unused parameters lets experts be idle. It also keeps DDP's buckets, and so its order of
        # summing, the same before and after a resume. DDP prints a warning if it finds none, so there is always one.
        scorer.never_used = nn.Parameter(torch.zeros(1))
        dynamo: Any = torch._dynamo.config
        dynamo.optimize_ddp = False  # blocks are compiled one by one, which already overlaps the reduction
        module = DistributedDataParallel(
            scorer.to(self.processes.device), find_unused_parameters=True, gradient_as_bucket_view=True
        )
        module.broadcast_buffers = False  # a forward pass must not be a collective
        return module

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) and not last else nullcontext()
