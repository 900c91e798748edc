"""log.profile_steps: a torch profiler trace of a few steps."""

from pathlib import Path
from typing import Any

import torch

from pipeline.monitor.history import Listener
from pipeline.notices import notify

TRACE_FILE = "trace.json"
WARM_STEPS = 2  # they compile and allocate


class Profiler(Listener):
    def __init__(self, run: Path, count: int, step: int, steps: int) -> None:
        self.path, self.after = run / TRACE_FILE, max(step, min(step + WARM_STEPS, steps - count))
        self.last = self.after + count
        self.profile: Any = None
        self.advance(step)

    def advance(self, step: int) -> None:
        self.step = step
        if step == self.after:
            self.profile = torch.profiler.profile(record_shapes=True)
            self.profile.start()
        elif step == self.last:
            self.close()

    def close(self) -> None:
        profile, self.profile = self.profile, None
        if profile:
            profile.stop()
        if profile and self.step > self.after:
            profile.export_chrome_trace(str(self.path))
            notify(f"Wrote a trace of steps {self.after + 1} to {self.step} to {self.path}. Perfetto opens it.")
