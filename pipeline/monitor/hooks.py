"""The user's hooks."""

from typing import Any

from data_prep.user_code import blame, load_user_code, name_of
from pipeline.engines import Engine
from pipeline.monitor.history import Row


class HookView:
    def __init__(self, engine: Engine) -> None:
        self.model, self.optimizer = engine.model, engine.optimizer
        self.step = 0
        self.metrics: Row = {}
        self.wants_save = self.wants_stop = False

    def save(self) -> None:
        self.wants_save = True

    def stop(self) -> None:
        self.wants_stop = True


class Hooks:
    def __init__(self, references: list[Any], engine: Engine) -> None:
        self.view = HookView(engine)
        self.hooks = {}
        for reference in references:
            code = load_user_code(reference)
            with blame(reference):
                self.hooks[name_of(reference)] = code() if isinstance(code, type) else code

    def fire(self, event: str, step: int, metrics: Row) -> None:
        self.view.step, self.view.metrics = step, metrics
        for name, hook in self.hooks.items():
            if hasattr(hook, event):
                with blame(name):
                    getattr(hook, event)(self.view)

    @property
    def wants_to_finish(self) -> bool:
        return self.view.wants_stop

    def take_save_request(self) -> bool:
        wanted, self.view.wants_save = self.view.wants_save, False
        return wanted

    def state_dict(self) -> dict[str, Any]:
        return {name: hook.state_dict() for name, hook in self.hooks.items() if hasattr(hook, "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self.hooks.keys():
            self.hooks[name].load_state_dict(state[name])
