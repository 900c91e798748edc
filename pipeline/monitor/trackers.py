"""W&B and TensorBoard, through Accelerate. metrics.jsonl is the record, so their failures are only notices."""

import os
from collections.abc import Callable
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from data_prep.errors import brief
from pipeline.config import LogConfig, RunConfig
from pipeline.config_loader import flat_settings
from pipeline.extras import require_extra
from pipeline.monitor.history import Listener, Row, finite
from pipeline.notices import notify

WANDB_START_S, WANDB_FINISH_S = 30, 120


def check_installed(config: LogConfig) -> None:
    for name in config.trackers:
        require_extra(name, "log.trackers")


class Tracker(Listener):
    def __init__(self, name: str, config: RunConfig, run_id: str, step: int) -> None:
        self.name, self.config, self.run_id, self.step = name, config, run_id, step
        self.folder = Path(config.out or "").resolve()
        self.has_failed = False
        self.backend: Any = self._attempt(self._start_wandb if name == "wandb" else self._start_tensorboard)

    def log(self, row: Row) -> None:
        values = {key: value for key, value in finite(row).items() if value is not None}
        # W&B drops rows whose own step does not rise, as after a crash. So it plots against our `step` key instead.
        step = None if self.name == "wandb" else values.pop("step")
        if self.backend:
            self._attempt(lambda: self.backend.log(values, step=step))

    def close(self) -> None:
        if self.backend:
            self._attempt(self.backend.finish)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            if not self.has_failed:
                notify(f"Warning: {self.name} failed ({_cause(error)}). Training goes on, and metrics.jsonl is whole.")
            self.has_failed = True
            return None

    def _start_wandb(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb
        from accelerate.tracking import WandBTracker

        project = self.config.log.project
        settings = {"console": "off", "quiet": True, "init_timeout": WANDB_START_S}
        if "finish_timeout" in wandb.Settings.model_fields:  # or a lost network would hold the node for ever
            settings["finish_timeout"] = WANDB_FINISH_S

        def started(**mode: str) -> Any:
            tracker = WandBTracker(
                os.environ.get("WANDB_PROJECT", project) if project == LogConfig.project else project,
                id=os.environ.get("WANDB_RUN_ID", self.run_id),  # a sweep's agent chooses it
                name=os.environ.get("WANDB_NAME", self.folder.name),
                resume=None if "offline" in (mode.get("mode"), os.environ.get("WANDB_MODE")) else "allow",
                dir=str(self.folder),
                config=flat_settings(self.config),
                allow_val_change=True,
                settings=settings,
                **mode,
            )
            tracker.start()
            tracker.run.define_metric("step", hidden=True)
            tracker.run.define_metric("*", step_metric="step")
            return tracker

        if not self.config.log.offline:
            try:
                return started()
            except Exception as error:
                notify(f"Warning: wandb could not start ({_cause(error)}). Trying offline, for `wandb sync` later.")
        return started(mode="offline")

    def _start_tensorboard(self) -> Any:
        from accelerate.tracking import TensorBoardTracker

        # purge_step hides what a killed start logged after its last checkpoint.
        tracker = TensorBoardTracker("tensorboard", self.folder, purge_step=self.step + 1 if self.step else 0)
        tracker.start()
        tracker.log({"config": indent(yaml.safe_dump(flat_settings(self.config)), "    ")}, step=self.step)
        return tracker


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {brief(error, 200)}"
