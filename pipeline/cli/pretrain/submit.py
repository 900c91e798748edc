"""Check a run, fetch its model, and submit it as a SLURM job that returns until the run is finished."""

import argparse
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

from data_prep.common import durable
from data_prep.common.notices import log
from pipeline.cli.pretrain.plan import UTILISATION, described, warn
from pipeline.cli.pretrain.supervise import ATTEMPTS_HELP
from pipeline.cli.shared import command_parser, positive
from pipeline.config import PretrainConfig
from pipeline.experiments.grid import TRY_HELP, load_sweep
from pipeline.experiments.sweeps import Sweep, open_runs, without_repeats
from pipeline.launch.job_script import CPUS_PER_GPU, LOG, SAVE_MARGIN_S, Job, job_folder, render
from pipeline.launch.slurm import ask, require, would_accept
from pipeline.runs.settings import config_from_arguments
from pipeline.system.notices import report

MEMORY_MARGINS = (2, 1.5, 1.2, 1)  # a job that outgrows its memory is killed, and the estimate may be low


def main(arguments: Sequence[str]) -> None:
    options, settings = _parser().parse_known_args(arguments or ["--help"])
    is_dry = vars(options).pop("dry_run", False)
    sweep = load_sweep(settings, vars(options).pop("tries")) if "tries" in options else None
    runs = sweep.runs if sweep else [config_from_arguments(PretrainConfig, settings)]
    sweep_folder = sweep.folder if sweep else None
    out = sweep_folder or runs[0].folder
    job = Job(**vars(options))
    render(job, runs, sweep_folder)  # a mistake in the options shows before the slow checks
    if not is_dry:
        require("sbatch")
    runs, needed = _check(job, runs[0], sweep)
    if not runs:
        log.info(f"{out} is already finished. Nothing was submitted.")
        return

    def script_with(mem: str | None) -> str:
        return render(replace(job, mem=mem), runs, sweep_folder)

    # With as much room to spare as the nodes have. If they lack even the estimate, the cluster's default stands.
    sizes = []
    if not job.has_memory and job.other_hardware:
        log.info(
            f"The estimate knows nothing of {job.other_hardware}, so no memory is asked for. For some, give --mem SIZE."
        )
    elif not job.has_memory:
        sizes = [f"{ceil(margin * needed / 2**30)}G" for margin in MEMORY_MARGINS]
    mem = next((size for size in sizes if is_dry or would_accept(script_with(size))), job.mem)
    if sizes and mem:
        log.info(f"Asking for {mem} of memory on each node. --mem SIZE changes that, and --mem default asks for none.")
    folders = [job_folder(place) for place in dict.fromkeys([out, *(run.folder for run in runs)])]
    if is_dry:
        log.info(f"Nothing was submitted. To do that yourself, first: mkdir -p {shlex.join(map(str, folders))}")
        report(script_with(mem).rstrip("\n"))
        return

    number = _submit(script_with(mem), folders)
    if sizes and not mem:
        log.warning(
            f"SLURM refuses this job {sizes[-1]} of memory on each node, so it gets the cluster's default, "
            "which may be too little. Choose a partition with more, or give --mem SIZE."
        )
    if sweep:
        log.info(f"Submitted array {number}, of {len(runs)} runs. Each has its log in slurm/{LOG} of its folder.")
        log.info(f"`pretrain compare {shlex.quote(str(out))}` shows them; `scancel {number}` ends them for good.")
    else:
        log.info(f"Submitted job {number}. Its log is {folders[0] / LOG}; `scancel {number}` ends it for good.")
    report(number)


def _check(job: Job, config: PretrainConfig, sweep: Sweep[PretrainConfig] | None) -> tuple[list[PretrainConfig], int]:
    """Check the runs and print their estimate. Returns those with work left, and the bytes that a node needs."""
    from pipeline.experiments.dry_runs import preflight
    from pipeline.experiments.estimates import estimate, named_machine
    from pipeline.training.announcement import forecast

    runs = []
    estimates = []
    with without_repeats():
        for run, start in open_runs(sweep) if sweep else [(config, preflight(config))]:
            if not start.is_finished:
                forecast(start.startup.task, start.run)
                machine = named_machine(run, job.nodes, job.gpus)
                runs.append(run)
                estimates.append(estimate(start.startup, start.run, machine, UTILISATION, start.step))
    if not runs:
        return [], 0

    largest = max(estimates, key=lambda found: found["host_memory_bytes"])
    if len(runs) > 1:
        log.info(f"Of the {len(runs)} runs, the one that needs most memory:")
    log.info(described(largest))
    hours = [found["hours"] or 0 for found in estimates]
    if len(runs) > 1 and all(hours):
        log.info(f"All runs together take about {sum(hours):,.2f} hours.")
    together = largest.copy()
    together["peak_memory_bytes"] = max(found["peak_memory_bytes"] for found in estimates)
    together["disk_bytes"] = sum(found["disk_bytes"] for found in estimates)
    warn(together)
    return runs, largest["host_memory_bytes"]


def _submit(script: str, folders: list[Path]) -> str:
    """Make the folders, submit the script and keep it in the first. Returns the job's number."""
    with durable.writing(folders[0]):
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folders[0]) as drafts:
            draft = Path(drafts) / "job.sbatch"
            draft.write_text(script, "utf-8", "surrogateescape")
            job = ask("sbatch", "--parsable", str(draft)).rpartition("\n")[2].partition(";")[0]
            draft.rename(folders[0] / f"{job}.sbatch")
    return job


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("pretrain submit", __doc__)
    parser.usage = "pretrain submit [CONFIG] [--section.key=value ...] [options]"
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add("--nodes", type=positive, metavar="N", help="default: 1")
    add("--gpus", metavar="[TYPE:]N", help="on each node (default: none)")
    add("--cpus", type=positive, metavar="N", help=f"on each node (default: {CPUS_PER_GPU} a GPU, else 1 a process)")
    memory = "on each node, as 64G, or 'default' for the cluster's (default: up to twice the estimate)"
    add("--mem", metavar="SIZE", help=memory)
    add("--time", metavar="HH:MM:SS", help="limit of each start, in any form of sbatch's (default: the partition's)")
    add("--partition", metavar="NAME")
    add("--account", metavar="NAME")
    add("--setup", action="append", metavar="LINE", help="a line of bash to run first; may be repeated")
    add("--sbatch", action="append", metavar="OPTION", help="one more option of sbatch, as qos=long; may be repeated")
    margin = f"save this long before the time limit (default: {SAVE_MARGIN_S}, or a quarter of a shorter --time)"
    add("--save-margin", type=positive, metavar="SECONDS", help=margin)
    add("--attempts", type=positive, metavar="N", help=ATTEMPTS_HELP)
    add("--try", dest="tries", action="append", metavar="KEY=A,B", help=f"submit a sweep, as an array: {TRY_HELP}")
    add("--at-once", type=positive, metavar="N", help="the most runs of a sweep at a time (default: no limit)")
    add("--dry-run", action="store_true", help="print the script, and submit nothing")
    return parser
