"""Train every combination of the values to try, each in a folder of its own under out, and compare the runs.

Run the same command again to resume, also with more values. For a SLURM array, give the same to `pretrain submit`.
"""

import math
import time
from collections.abc import Sequence
from itertools import takewhile

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.pretrain.compare import show
from pipeline.cli.shared import command_parser
from pipeline.experiments.comparison import LOSS, Comparison, read_runs
from pipeline.experiments.comparison_page import PAGE_FILE, check_is_free_or_ours
from pipeline.experiments.grid import TRY_HELP, Sweep, load_sweep
from pipeline.launch.ranks import own_place
from pipeline.system.imports import importing
from pipeline.system.signals import STOPPED_STATUS, Stop, signals_blocked


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain sweep", __doc__)
    parser.usage = "%(prog)s [CONFIG] --try KEY=A,B [--try ...] --out DIR [--section.key=value ...] [--json]"
    parser.add_argument("--try", dest="tries", action="append", required=True, metavar="KEY=A,B", help=TRY_HELP)
    parser.add_argument("--json", action="store_true", help="print the comparison as one object")
    options, settings = parser.parse_known_args(arguments or ["--help"])
    sweep = load_sweep(settings, options.tries)
    if own_place().count > 1:
        raise UserError("A sweep starts its own processes. Use --train.processes, or `pretrain submit` with --try.")
    check_is_free_or_ours(sweep.folder / PAGE_FILE)

    if (failed := _train(sweep)) is None:
        log.info("The sweep has stopped. Run the same command to resume.")
        raise SystemExit(STOPPED_STATUS)
    runs = read_runs([config.folder for config in sweep.runs])
    metric = sweep.runs[0].eval.best_metric
    if sweep.folder.is_dir():  # else no run got as far as its first step
        is_known = any(metric in run.evaluation for run in runs)
        show(Comparison.of(runs, metric if is_known else LOSS), sweep.folder / PAGE_FILE, options.json)
    if failed:
        log.info(f"error: {', '.join(failed)} failed, for the reason given above. The same command tries again.")
    if failed or not any(run.state == "finished" for run in runs):
        raise SystemExit(1)


def _train(sweep: Sweep) -> list[str] | None:
    limit = sweep.runs[0].train.time_limit_minutes  # it is for the whole command
    deadline = time.monotonic() + 60 * (limit or math.inf)
    with Stop(limit) as stop:
        with importing(), signals_blocked():
            from pipeline.experiments.sweeps import open_runs, train_each
        log.info(f"Checking {len(sweep.runs)} runs.")
        runs = [config for config, _ in takewhile(lambda _: not stop.reason, open_runs(sweep))]
        return None if stop.reason else train_each(runs, stop, deadline)
