"""Lets several training processes take turns, so that a noisy machine treats them alike. Standard library only."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

WARM_UP_STEPS = 3
MARK = "burst: "


class Pacer:
    """In a training process: call `tick` after every step."""

    def __init__(self) -> None:
        self.steps, self.seconds, self.start = -WARM_UP_STEPS, 0.0, 0.0

    def tick(self) -> None:
        import torch

        self.steps += 1
        if self.steps < 0 or (self.steps and time.perf_counter() - self.start < self.seconds):
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        result = {"steps_per_s": self.steps / (time.perf_counter() - self.start), "peak_bytes": peak}
        print(f"\n{MARK}{json.dumps(result)}", flush=True)
        if not (order := sys.stdin.readline()):
            os._exit(0)
        self.steps, self.seconds, self.start = 0, float(order), time.perf_counter()


class Contestant:
    """In the benchmark: a training process that is warmed up and waits for its turn."""

    def __init__(self, command: list[str], log: Path) -> None:
        self.log = log
        with log.open("w") as errors:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, bufsize=1)

    def result(self) -> dict[str, float]:
        for line in self.process.stdout:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
        raise RuntimeError(f"{self.process.args} ended early:\n{self.log.read_text()[-3000:]}")

    def burst(self, seconds: float) -> dict[str, float]:
        self.process.stdin.write(f"{seconds}\n")
        return self.result()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
