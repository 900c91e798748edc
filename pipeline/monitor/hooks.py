"""The user's hooks: objects with a method for any of four events."""

import inspect
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import blame, load_user_code, name_of
from pipeline.config import Plugin, RunConfig
from pipeline.engines import Engine
from pipeline.runs.history import Row

EVENTS = ("on_start", "on_step", "on_eval", "on_end")


class HookView:
    """An event's one argument."""

    def __init__(
        self, engine: Engine, config: RunConfig, tokenizer: PreTrainedTokenizerBase, requests: set[str]
    ) -> None:
        self.accelerator = engine
        self.model = engine.model
        self.optimizer = engine.optimizer
        self.tokenizer = tokenizer
        self.config = config
        self.out = Path(config.out or ".")
        self.is_main = engine.processes.is_main
        self.step = 0
        self.metrics: Row = {}
        self._requests = requests

    def log(self, values: Row) -> None:
        """Add the first process's numbers to this step's row of metrics."""
        self.accelerator.log(values)

    def save(self) -> None:
        """Write a checkpoint of this step."""
        self._requests.add("save")

    def stop(self) -> None:
        """Finish the run after this step."""
        self._requests.add("stop")

    def call(self, function: Callable[[Any], Any]) -> Any:
        """`function(model)`, without dropout and with sharded weights gathered. Every process must call it."""
        return self.accelerator.call(function)


class Hooks:
    def __init__(self, config: RunConfig, engine: Engine, tokenizer: PreTrainedTokenizerBase) -> None:
        self.engine = engine
        self._requests: set[str] = set()
        self.view = HookView(engine, config, tokenizer, self._requests)
        # Keyed by class name and not by file, so that a moved file keeps its state.
        self.hooks: dict[str, tuple[Any, Any]] = {}
        seen: Counter[str] = Counter()
        for plugin in map(Plugin.of, config.hooks):
            name = name_of(plugin.name).rpartition(":")[2].rpartition(".")[2]
            seen[name] += 1
            self.hooks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = (
                plugin.name,
                _created(plugin.name, plugin.args),
            )

    def fire(self, event: str, step: int, metrics: Row) -> None:
        for reference, hook in self.hooks.values():
            if hasattr(hook, event):
                self.view.step = step
                self.view.metrics = dict(metrics)
                with blame(reference), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                    getattr(hook, event)(self.view)
                if not self.engine.model.training:
                    self.engine.module.train()
        if event == "on_start":
            self.state_dict()  # a state that cannot be saved fails now, not at the first checkpoint

    @property
    def wants_to_finish(self) -> bool:
        return "stop" in self._requests

    def take_save_request(self) -> bool:
        wanted = "save" in self._requests
        self._requests.discard("save")
        return wanted

    def state_dict(self) -> dict[str, Any]:
        return {key: _state_of(*entry) for key, entry in self.hooks.items() if hasattr(entry[1], "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, saved in state.items():
            reference, hook = self.hooks.get(key, (None, None))
            if hasattr(hook, "load_state_dict"):
                with blame(reference):
                    hook.load_state_dict(saved)
            else:
                log.info(f"The checkpoint holds state of the hook {key}, which this run does not have. It is dropped.")


def _created(reference: Any, args: dict[str, Any]) -> Any:
    code = load_user_code(reference)
    name = name_of(reference)
    if args and not isinstance(code, type):
        raise UserError(f"The hook {name} is given args, but is not a class that could take them.")
    with blame(reference):
        hook = code(**args) if isinstance(code, type) else code
    methods = {each: getattr(hook, each) for each in dir(hook) if each.startswith("on_")}
    unknown = [each for each, method in methods.items() if callable(method) and each not in EVENTS]
    if unknown or not methods.keys() & EVENTS:
        fault = f"has {unknown[0]}, which is no event" if unknown else "handles no event"
        raise UserError(f"The hook {name} {fault}. A hook is a class with any of the methods {', '.join(EVENTS)}.")
    for event in methods.keys() & EVENTS:
        try:
            inspect.signature(methods[event]).bind(None)
        except TypeError:
            raise UserError(f"{event} of the hook {name} must take one argument, the view of the run.") from None
    if hasattr(hook, "state_dict") != hasattr(hook, "load_state_dict"):
        raise UserError(f"The hook {name} needs both state_dict and load_state_dict, or neither.")
    return hook


def _state_of(reference: Any, hook: Any) -> Any:
    with blame(reference):
        state = hook.state_dict()
    return as_json_data(state, f"state_dict of the hook {name_of(reference)} must return")


def as_json_data(state: Any, demand: str) -> Any:
    """`state`, if it will come back from a checkpoint as it is."""
    try:
        json.dumps(state)
        _check_keys(state)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{demand} JSON data: {error}. Use numbers, text, lists and dicts; .tolist() converts a tensor."
        ) from None
    return state


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a key that is not text would come back as text")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _check_keys(item)
