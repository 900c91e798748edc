"""The processes of a run, and how they agree. Plain numbers travel on the host, so agreeing never waits for a GPU."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from data_prep.errors import UserError
from pipeline.config import TrainConfig
from pipeline.launch import meeting
from pipeline.launch.in_force import check_accelerate, check_processes
from pipeline.launch.ranks import own_place, share_machine, was_launched
from pipeline.launch.slurm import adopt_srun_task

Result = TypeVar("Result")


class Processes:
    def __init__(self, config: TrainConfig) -> None:
        self.timeout = timedelta(minutes=config.timeout_minutes)
        cpu = not torch.cuda.is_available()
        adopt_srun_task()
        place = own_place()
        check_processes(config, gpus=0 if cpu else torch.cuda.device_count())
        check_accelerate(config)
        if was_launched():
            os.environ.update(place.variables())
            share_machine()
            if threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
                torch.set_num_threads(int(threads))  # torch may have been imported before the variable was set
            meeting.join("gloo" if cpu else "nccl", self.timeout)
        state = PartialState(cpu=cpu)  # selects this process's GPU
        self.device: torch.device = torch.device("cpu") if cpu else state.device
        self.rank, self.count, self.local_count = place.rank, place.count, place.local_count
        if (state.process_index, state.num_processes) != (self.rank, self.count):
            raise UserError(
                f"{self.count} processes were started, but Accelerate counts {state.num_processes}. "
                "Make no Accelerator or process group of your own before the run."
            )
        self.is_main = self.rank == 0
        self._group = self.new_host_group()

    def new_host_group(self) -> Any:
        """A thread that talks to other processes needs a group of its own."""
        return meeting.new_host_group(self.timeout) if self.count > 1 else None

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
            if self.count == 1:
                raise
            outcome = error if self.is_main else UserError(f"{own_place()}: {error}")
        outcomes = self.gather(outcome, group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def together(self, action: Callable[[], Result]) -> Result:
        """As `each`, for a result that stays in its process."""
        own: list[Result] = []
        self.each(lambda: own.append(action()))
        return own[0]

    def on_main(self, action: Callable[[], Result], group: Any = None) -> Result:
        return self.each(action if self.is_main else lambda: None, group)[0]  # type: ignore[return-value]
