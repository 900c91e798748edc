"""The processes of a run, and how they agree. Plain numbers travel on the host, so agreeing never waits for a GPU."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs

from data_prep.errors import UserError
from pipeline.config import TrainConfig

Result = TypeVar("Result")


class Processes:
    def __init__(self, config: TrainConfig) -> None:
        self.timeout = timedelta(minutes=config.timeout_minutes)
        cpu = not torch.cuda.is_available()
        backend = "gloo" if cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1 else "nccl"  # the default means "choose"
        self.accelerator = Accelerator(
            cpu=cpu,  # unless told so, Accelerate makes each CPU process a run of its own
            mixed_precision="no",  # engines autocast, and the guard scales fp16's loss, alike under every strategy
            dynamo_backend="no",
            kwargs_handlers=[InitProcessGroupKwargs(backend=backend, timeout=self.timeout)],
        )
        self.device: torch.device = torch.device("cpu") if cpu else self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", self.count))
        self.is_main = self.rank == 0
        self._group = self.new_host_group()

    def new_host_group(self) -> Any:
        """A thread that talks to other processes needs a group of its own."""
        return dist.new_group(backend="gloo", timeout=self.timeout) if self.count > 1 else None

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(numbers)
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def gather(self, value: Result, group: Any = None) -> list[Result]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=group or self._group)
        return values

    def each(self, action: Callable[[], Result], group: Any = None) -> list[Result]:
        """Every process's result of `action`. A UserError in one is raised in all."""
        outcome: Any
        try:
            outcome = action()
        except UserError as error:
            outcome = error
        outcomes = self.gather(outcome, group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def on_main(self, action: Callable[[], Result], group: Any = None) -> Result:
        return self.each(action if self.is_main else lambda: None, group)[0]  # type: ignore[return-value]
