"""In a batch script: run the command, and requeue the job until the run in OUT is finished."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.shared import command_parser, positive
from pipeline.launch.job_script import ATTEMPTS
from pipeline.launch.slurm import ask, own_job
from pipeline.runs.folder import RunFolder
from pipeline.system.signals import STOPPED_STATUS

ATTEMPTS_HELP = f"give up after this many starts in a row without a new checkpoint (default: {ATTEMPTS})"


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain supervise", __doc__)
    parser.usage = "pretrain supervise [--attempts N] OUT -- COMMAND..."
    parser.add_argument("out", type=durable.user_path, metavar="OUT", help="the run folder")
    parser.add_argument("--attempts", type=positive, default=ATTEMPTS, metavar="N", help=ATTEMPTS_HELP)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:end])
    command = arguments[end + 1 :]
    if not command:
        parser.error("give the command after --")
    raise SystemExit(supervise(options.out, command, options.attempts))


RETRY_AFTER_S = (1, 5, 20)


def supervise(out: Path, command: Sequence[str], attempts: int) -> int:
    """The job's exit status. Progress is read from the run folder, since torchrun hides its workers' statuses."""
    job = own_job()
    if not job:
        raise UserError("This is not a SLURM job. Call supervise from a batch script, or use `pretrain submit`.")
    folder = RunFolder(out)
    record = out / "slurm" / f"{job}.starts"
    starts = record.read_text().split() if record.exists() else []  # the saved step at each start of this job

    def saved_step() -> str:
        status = folder.read_status()
        return str(status.saved_step if status else 0)

    def gives_up() -> bool:
        is_stuck = starts[-attempts:] == [saved_step()] * attempts
        if is_stuck:
            log.info(f"Job {job} does not return: {attempts} starts in a row saved nothing after step {saved_step()}.")
        return is_stuck

    if gives_up():  # SLURM itself requeues a job whose node fails
        return 1
    starts.append(saved_step())
    with durable.writing(record):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(" ".join(starts) + "\n")
    log.info(f"Job {job}, start {len(starts)}, on {os.environ.get('SLURM_JOB_NODELIST')}, from step {starts[-1]}.")

    status = _run(command, job, may_return=lambda: not gives_up())
    if status == 0 and folder.is_finished():
        return 0
    if status == 2:
        log.info(f"Job {job} does not return: mend the error above, then submit it again.")
    elif _facts(job).get("JobState") != "RUNNING":
        log.info(f"SLURM has ended job {job} or put it back itself. The run is saved at step {saved_step()}.")
    elif not gives_up():
        _requeue(job)
        return STOPPED_STATUS
    return status or 1


def _run(command: Sequence[str], job: str, may_return: Callable[[], bool]) -> int:
    """SLURM signals the tasks itself. We only stay alive, because the job ends with us and they may be saving."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        raise UserError(f"Cannot start {command[0]}: {error.strerror}.") from None
    while process.poll() is None or signals:
        # Past the time limit we are about to be killed, so the job must be put back now.
        if signals and signals.pop() == signal.SIGTERM and _facts(job).get("Reason") == "TimeLimit" and may_return():
            _requeue(job)
        time.sleep(0.1)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _requeue(job: str) -> None:
    log.info(f"Requeueing job {job}.")
    _insist("scontrol", "requeue", job)


def _facts(job: str) -> dict[str, str]:
    lines = _insist("scontrol", "show", "job", job)
    found = re.search(r"^\s+JobState=(?P<JobState>\S+) Reason=(?P<Reason>\S+)", lines, re.MULTILINE)
    return found.groupdict() if found else {}


def _insist(*command: str) -> str:
    """A busy controller drops requests."""
    for pause in RETRY_AFTER_S:
        with suppress(UserError):
            return ask(*command)
        time.sleep(pause)
    return ask(*command)
