"""The user's metrics: what they see, what they may return, and how that adds up over batches and processes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_prep.common.errors import UserError
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.batch import NO_TARGET, MicroBatch, Rows, Tensors
from pipeline.config import Plugin
from pipeline.data.batches import Layout
from pipeline.engines import Engine
from pipeline.launch.processes import Processes
from pipeline.runs.history import Row


class StepView:
    """A metric's one argument. Each attribute is computed when first read."""

    def __init__(self, step: int, engine: Engine, micro_batch: MicroBatch) -> None:
        self.step = step
        self.model = engine.model
        self._engine = engine
        self._micro_batch = micro_batch

    @cached_property
    def batch(self) -> Tensors:
        return {name: tensor.clone() for name, tensor in self._real_rows.items()}

    @cached_property
    def targets(self) -> Tensor:
        labels = self._engine.scorer.aligned_labels(self._real_rows)
        return labels[labels != NO_TARGET]

    @cached_property
    def logits(self) -> Tensor:
        return self._engine.scorer.target_logits(self._real_rows).float()

    @cached_property
    def predictions(self) -> Tensor:
        return self.logits.argmax(dim=-1)

    @cached_property
    def losses(self) -> Tensor:
        return functional.cross_entropy(self.logits, self.targets, reduction="none")

    @cached_property
    def _real_rows(self) -> Tensors:
        count = len(self._micro_batch.rows)
        return {name: tensor[:count].to(self._engine.processes.device) for name, tensor in self._micro_batch.items()}


class UserMetrics:
    def __init__(self, entries: list[Any]) -> None:
        self.functions = [(plugin.name, _metric(plugin)) for plugin in map(Plugin.of, entries)]
        self._sums: dict[str, np.ndarray] = {}  # key -> numerator and denominator

    def __bool__(self) -> bool:
        return bool(self.functions)

    def add_batch(self, step: int, engine: Engine, micro_batch: MicroBatch, rows: Rows, layout: Layout) -> None:
        """All processes must call it together. One with only filler works on borrowed rows, which do not count."""
        counts = bool(micro_batch.rows)
        if not counts:
            micro_batch = next(replace(layout, rank=0).micro_batches(rows))
        view = StepView(step, engine, micro_batch)
        engine.call(lambda _: self.add(view, micro_batch.targets, counts))

    def add(self, view: Any, weight: float, counts: bool = True) -> None:
        """A number is a mean over `weight` things. A pair is a sum and a count."""
        given: set[str] = set()
        for reference, function in self.functions:
            with blame(reference):
                result = function(view)
            if not isinstance(result, Mapping) or not all(isinstance(key, str) and key for key in result):
                raise UserError(f"{name_of(reference)} must return a dict of numbers with names as keys.")
            repeated = given & result.keys()
            if repeated:
                raise UserError(f"{name_of(reference)} gives '{min(repeated)}', as another metric does. Rename one.")
            given |= result.keys()
            for key, value in result.items():
                is_pair = isinstance(value, tuple) and len(value) == 2
                numbers = [_number(each, key, reference) for each in (value if is_pair else [value])]
                addend = numbers if is_pair else [numbers[0] * weight, weight] if weight else [0.0, 0.0]
                if counts:
                    self._sums[key] = self._sums.get(key, np.zeros(2)) + addend

    def means(self, processes: Processes) -> Row:
        """Of all that every process has added since the last call."""
        totals: dict[str, np.ndarray] = {}
        for sums in processes.gather(self._sums) if self else ():
            totals |= {key: totals.get(key, 0) + pair for key, pair in sums.items()}
        self._sums = {}
        return {key: float(total / count) if count else float("nan") for key, (total, count) in totals.items()}


class LoggedValues:
    """The tracker behind `accelerator.log`, which Accelerate calls in the first process only."""

    name = "blocktrain"

    def __init__(self) -> None:
        self.values: Row = {}

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if not isinstance(values, Mapping) or not all(isinstance(key, str) and key for key in values):
            raise UserError("log takes a dict of numbers with names as keys.")
        # Read later, when the step's one wait for the device is over.
        self.values |= {
            key: each.detach().clone() if isinstance(each, Tensor) else each for key, each in values.items()
        }

    def take(self) -> Row:
        row = {key: _number(value, key, "log") for key, value in self.values.items()}
        self.values = {}
        return row


def _metric(plugin: Plugin) -> Callable[[Any], Any]:
    """A function gets its arguments at each call, and a class once."""
    code = load_user_code(plugin.name)
    with blame(plugin.name):
        return code(**plugin.args) if isinstance(code, type) else partial(code, **plugin.args)


def joined(row: Row, more: Row) -> Row:
    taken = row.keys() & more.keys()
    if taken:
        raise UserError(f"A metric of your own gives '{min(taken)}', which is taken. Rename it.")
    return row | more


def _number(value: Any, key: str, reference: Any) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value.full_tensor() if hasattr(value, "full_tensor") else value.detach())
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, Real):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise UserError(
            f"{name_of(reference)} gives a {type(value).__name__}{shape} for '{key}'. "
            "Return one number, or a (sum, count) pair."
        )
    return float(value)
