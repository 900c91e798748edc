"""Put runs side by side: one table with the settings that differ, and one page of their curves.

Finished runs are ranked, unless their validation losses do not measure the same thing.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.shared import command_parser
from pipeline.experiments.comparison import LOSS, Comparison, read_runs
from pipeline.experiments.comparison_page import PAGE_FILE, entries, is_page, refusal, table, write_page
from pipeline.runs.folder import RUN_FILE

MOST_COLUMNS = 12


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain compare", __doc__)
    parser.add_argument("runs", nargs="+", type=user_path, metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--metric", default=LOSS, metavar="KEY", help="what to rank by (default: %(default)s)")
    page = f"the page to write (default: {PAGE_FILE}, in the folder of runs if one is given alone)"
    parser.add_argument("--out", type=user_path, metavar="FILE", help=page)
    parser.add_argument("--json", action="store_true", help="print one object")
    options = parser.parse_intermixed_args(arguments)
    if not (folders := [run for place in options.runs for run in _runs_in(place)]):
        raise UserError(f"{options.runs[0]} is not a run folder. Name the out of a run, or of a sweep.")
    home = options.runs[0] if len(options.runs) == 1 and folders != options.runs else Path()
    show(Comparison.of(read_runs(folders), options.metric), options.out or home / PAGE_FILE, options.json)


def show(comparison: Comparison, page: Path, as_json: bool) -> None:
    if as_json:
        print(
            json.dumps(
                {"metric": comparison.metric, "not_comparable": comparison.obstacles, "runs": entries(comparison)}
            )
        )
    else:
        _print_table(table(comparison))
        for line in refusal(comparison):
            print(line)
    write_page(comparison, page)
    log.info(f"Curves: {page}")


def _runs_in(place: Path) -> list[Path]:
    if (place / RUN_FILE).exists():
        return [place]
    if is_page(place) or (place.name == "slurm" and place.is_dir()):  # `SWEEP/*` brings these along
        return []
    if inner := sorted(folder for folder in place.glob("*") if (folder / RUN_FILE).exists() or _is_queued(folder)):
        return inner
    if _is_queued(place):
        return [place]
    raise UserError(f"{place} is not a run folder, and holds none. Name the out of a run, or of a sweep.")


def _is_queued(folder: Path) -> bool:
    return [each.name for each in folder.glob("*")] == ["slurm"]


def _print_table(cells: list[dict[str, str]]) -> None:
    """A row for each run, or a column if a few runs differ in many settings."""
    lines = [list(cells[0]), *(list(row.values()) for row in cells)]
    if len(lines[0]) > max(MOST_COLUMNS, len(lines)):
        lines = [list(column) for column in zip(*lines, strict=True)]
    shown = Table(*(Column(Text(heading), overflow="fold") for heading in lines[0]), box=None, pad_edge=False)
    for line in lines[1:]:
        shown.add_row(*map(Text, line))
    Console(width=None if sys.stdout.isatty() else 100_000).print(shown)
