"""The batch script of `pretrain submit`. Only the set-up lines are code; every other value stays data."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from data_prep.common.errors import UserError
from pipeline.config import PretrainConfig
from pipeline.config.files import shipped, to_yaml
from pipeline.config.loader import as_tree

LOG = "job.log"
ATTEMPTS = 3
CPUS_PER_GPU = 4
SAVE_MARGIN_S = 300
SIGNAL_SLACK_S = 60  # SLURM may send its warning this much early
LONGEST_MARGIN_S = 65535
LEFT_TO_CLUSTER = "default"
MEMORY_VARIABLES = {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}


@dataclass
class Job:
    nodes: int = 1
    gpus: str | None = None  # per node, as 4 or a100:4
    cpus: int | None = None  # per node
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    setup: list[str] = field(default_factory=list)
    sbatch: list[str] = field(default_factory=list)
    save_margin: int | None = None
    attempts: int = ATTEMPTS
    at_once: int | None = None  # tasks of an array
    mem: str | None = None  # per node, as 64G; LEFT_TO_CLUSTER asks for none

    @property
    def has_memory(self) -> bool:
        """Whether the user has said how much to ask for, in any of sbatch's ways."""
        is_option = any(re.match(r"(--)?mem(=|-per-)", option) for option in self.sbatch)
        return bool(self.mem or is_option or MEMORY_VARIABLES & os.environ.keys())

    @property
    def other_hardware(self) -> str | None:
        """An option or variable of sbatch's by which a node may get more processes than `gpus` says."""
        options = [each for each in self.sbatch if re.match(r"(--)?(gres=.*gpu|gpus|ntasks|exclusive)|-[Gn]", each)]
        variables = [name for name in os.environ if name.startswith(("SBATCH_GRES", "SBATCH_GPUS", "SBATCH_EXCLUSIVE"))]
        return next(iter(options + variables), None)


def job_folder(out: Path) -> Path:
    return out.absolute() / "slurm"


def render(job: Job, runs: Sequence[PretrainConfig], sweep: Path | None = None) -> str:
    """Write the script for one run or, given the folder of a sweep, for an array with a task for each."""
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"shell": lambda value: shlex.quote(str(value)), "directive": _directive}
    defaults = as_tree(PretrainConfig(), escape=True)
    return templates.from_string((shipped("slurm") / "job.sbatch.jinja").read_text()).render(
        options=_options(job, runs, sweep),
        working_folder=Path.cwd(),
        has_fetched=any(run.model.name and not Path(run.model.name).is_dir() for run in runs),
        setup=job.setup,
        is_array=sweep is not None,
        runs={
            run.folder.absolute(): to_yaml(_changed(as_tree(run, escape=True), defaults)).rstrip("\n") for run in runs
        },
        log=LOG,
        python=sys.executable,
        attempts=job.attempts,
    )


def gpus_in(gpus: str | None) -> tuple[str | None, int]:
    """Split --gpus into the type, if it is named, and the number."""
    parts = re.fullmatch(r"(?:([\w.-]+):)?(\d+)", gpus or "0")
    if not parts:
        raise UserError(f"--gpus is '{gpus}'. Give the number on each node, as 4 or a100:4.")
    return parts[1], int(parts[2])


def processes_per_node(config: PretrainConfig, gpus: int) -> int:
    processes = config.train.processes
    if processes == "auto":
        return gpus or 1
    if processes > gpus > 0:
        raise UserError(f"train.processes is {processes} on each node, but --gpus is {gpus}. Set train.processes=auto.")
    return processes


def seconds_in(time: str) -> int:
    """Read a time limit in any of sbatch's forms. 0 is no limit."""
    if time.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not parts:
        raise UserError(f"--time is '{time}'. Write minutes, HH:MM:SS, DAYS-HH:MM:SS or UNLIMITED.")
    clock = [int(number) for number in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(clock) == 3 else (60, 1)
    return 86400 * int(parts[1] or 0) + sum(number * unit for number, unit in zip(clock, units, strict=False))


def _options(job: Job, runs: Sequence[PretrainConfig], sweep: Path | None) -> list[str]:
    _, gpus = gpus_in(job.gpus)
    processes = max(processes_per_node(run, gpus) for run in runs)
    folder = job_folder(sweep or runs[0].folder)
    theirs = [option if option.startswith("-") else f"--{option}" for option in job.sbatch]
    if sweep and any(re.match("--array|-a", option) for option in theirs):
        raise UserError("A sweep numbers its own array. To limit how many tasks run together, use --at-once.")
    if job.mem and not re.fullmatch(rf"\d+(?i:[KMGT]B?)?|{LEFT_TO_CLUSTER}", job.mem):
        raise UserError(f"--mem is '{job.mem}'. Give the memory of each node, as 64G, or '{LEFT_TO_CLUSTER}'.")
    if job.at_once and not sweep:
        raise UserError("--at-once is for a sweep. Drop it, or add --try.")

    limit = seconds_in(job.time or "0") or 2**31
    margin = job.save_margin or max(1, min(SAVE_MARGIN_S, limit // 4))
    if margin > LONGEST_MARGIN_S:
        raise UserError(f"--save-margin is {margin} s, but SLURM allows {LONGEST_MARGIN_S} at most.")
    if margin + SIGNAL_SLACK_S >= limit:
        raise UserError(
            f"--time={job.time} is {limit} s, which leaves no time to train: the run is told to save {margin} to "
            f"{margin + SIGNAL_SLACK_S} s before the end. Raise --time or lower --save-margin."
        )

    log = str(folder / LOG)
    special = "\\" if "\\" in log else "%"  # % starts a placeholder, unless there is a backslash anywhere
    ours = {
        "job-name": folder.parent.name,
        "array": sweep and f"0-{len(runs) - 1}" + (f"%{job.at_once}" if job.at_once else ""),
        "partition": job.partition,
        "account": job.account,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus and job.gpus,
        "cpus-per-task": job.cpus or CPUS_PER_GPU * gpus or processes,
        "mem": job.mem != LEFT_TO_CLUSTER and job.mem,
        "time": job.time,
        "signal": f"USR1@{margin}",
        "output": log.replace(special, 2 * special),
        "open-mode": "append",
    }
    return [*(f"--{name}={value}" for name, value in ours.items() if value), "--requeue", *theirs]  # the last wins


def _directive(option: str) -> str:
    """Quote an option for an #SBATCH line. sbatch knows quotes, backslashes and #, but no variables."""
    if re.search(r"[\r\n]", option):
        raise UserError(f"sbatch cannot take a line break, as in {option!r}. Take it out.")
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--?[\w-]+", name):
        raise UserError(f"--sbatch is '{option}'. Give one option each time, as in --sbatch mem=64G.")
    is_plain = re.fullmatch(r"[\w@%+=:,./-]*", value)
    return name + equals + (value if is_plain else '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"')


def _changed(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    differing = {key: value for key, value in tree.items() if value != defaults[key]}
    return {
        key: _changed(value, defaults[key]) if defaults[key] and isinstance(value, dict) else value
        for key, value in differing.items()
    }
