"""What the user's metrics and hooks see of a run."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from data_prep.user_code import blame, load_user_code
from pipeline.data.batches import MicroBatch, Tensors
from pipeline.engines import Engine


@dataclass
class StepView:
    step: int
    _engine: Engine
    _micro_batch: MicroBatch

    @property
    def model(self) -> Any:
        return self._engine.model

    @cached_property
    def batch(self) -> Tensors:
        rows = len(self._micro_batch.rows)
        return {name: tensor[:rows] for name, tensor in self._engine.to_device(self._micro_batch.tensors).items()}


def load_metrics(references: list[Any]) -> list[tuple[Any, Any]]:
    return [(reference, load_user_code(reference)) for reference in references]


def call_metric(metric: tuple[Any, Any], view: StepView) -> dict[str, float]:
    reference, function = metric
    with blame(reference), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return {key: float(value) for key, value in function(view).items()}
