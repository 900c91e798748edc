"""How a comparison is shown: its table, and compare.html, with every run's curves on the same axes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from data_prep.common.durable import write_bytes
from data_prep.common.errors import UserError
from pipeline.experiments.comparison import Comparison, RunSummary, as_text
from pipeline.monitor import charts
from pipeline.runs.history import latest
from pipeline.system.notices import duration, figure, short

PAGE_FILE = "compare.html"
MARK = '<meta name="generator" content="pretrain compare">'
LARGEST_DRAWN = 1e100
HEADROOM = 1.1
PALETTE = ("#2f6fde", "#e8710a", "#1e9e6a", "#b04fd1", "#d62728", "#0aa2c0", "#c9a400", "#8c564b", "#e377c2", "#8a8f98")
GOLDEN_ANGLE = 137.5
X_LABELS = {"train/tokens": "tokens trained on", "perf/elapsed_s": "seconds"}


@dataclass(frozen=True)
class Plot:
    chart: charts.Chart
    x_label: str
    y_label: str


def entries(comparison: Comparison) -> list[dict[str, Any]]:
    """One for each run, as --json prints them."""
    return [
        {
            "run": str(run.path),
            "rank": comparison.ranks.get(run.name),
            "value": run.evaluation.get(comparison.metric),
            "state": run.state,
            "step": (last := latest(run.rows)).get("step", 0),
            "steps": run.status.run.steps if run.status else None,
            "tokens": last.get("train/tokens"),
            "seconds": last.get("perf/elapsed_s"),
            "settings": comparison.settings[run.name],
            "metrics": run.evaluation,
        }
        for run in comparison.runs
    ]


def table(comparison: Comparison) -> list[dict[str, str]]:
    """For each run, heading -> cell."""

    def cell(value: Any, form: Callable[[Any], str]) -> str:
        return "-" if value is None else form(value)

    return [
        {
            "run": as_text(run.name),
            **({"rank": cell(entry["rank"], str)} if comparison.ranks else {}),
            as_text(comparison.metric): cell(entry["value"], figure),
            **{as_text(key): cell(value, as_text) for key, value in entry["settings"].items()},
            "state": as_text(entry["state"]),
            "step": f"{entry['step']:,}" + (f" of {entry['steps']:,}" if entry["step"] < (entry["steps"] or 0) else ""),
            "tokens": cell(entry["tokens"], short),
            "time": cell(entry["seconds"], duration),
        }
        for run, entry in zip(comparison.runs, entries(comparison), strict=True)
    ]


def refusal(comparison: Comparison) -> list[str]:
    """Why nothing is ranked, if that is so, and what can be done."""
    if not comparison.obstacles:
        return []
    mend = "To measure them alike, run `pretrain eval` on each with the same settings."
    if others := comparison.other_metrics():
        mend = f"They share a validation set: rank them with --metric {as_text(others[0])}."
    opening = f"Not ranked: {as_text(comparison.metric)} does not measure the same thing in these runs, which differ in"
    return [opening, *(f"  {line}" for line in comparison.obstacles), mend]


def is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(1000)


def check_is_free_or_ours(path: Path) -> None:
    if path.exists() and not is_page(path):
        raise UserError(f"{path} exists, and is not a page that `pretrain compare` wrote. Move it, or choose another.")


def write_page(comparison: Comparison, path: Path) -> None:
    check_is_free_or_ours(path)
    source = Path(__file__).with_name("compare.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    page = template.render(
        mark=MARK,
        table=table(comparison),
        refusal=refusal(comparison),
        plots=_plots(comparison),
        colours={as_text(run.name): _colour(number) for number, run in enumerate(comparison.runs)},
        box=charts,
    )
    write_bytes(path, page.encode(errors="replace"))


def _colour(number: int) -> str:
    return PALETTE[number] if number < len(PALETTE) else f"hsl({number * GOLDEN_ANGLE % 360:.1f} 60% 50%)"


def _plots(comparison: Comparison) -> list[Plot]:
    """By tokens, since steps of two batch sizes are not alike."""
    runs = comparison.runs
    metric = comparison.metric
    plots = [
        _plot("Validation", runs, metric),
        _plot("Validation, second half", runs, metric, since=0.5),
        _plot("Validation by time", runs, metric, "perf/elapsed_s"),
        _plot("Training loss", runs, "train/loss"),
        _plot("Learning rate", runs, "train/lr"),
        _plot("Gradient norm", runs, "train/grad_norm"),
    ]
    return [plot for plot in plots if plot]


def _plot(title: str, runs: list[RunSummary], y_key: str, x_key: str = "train/tokens", since: float = 0) -> Plot | None:
    """`since` is the share of the x axis to leave out."""
    curves = {as_text(run.name): points for run in runs if (points := _curve(run, x_key, y_key))}
    end = max((x for points in curves.values() for x, _ in points), default=0)
    if not end:
        return None
    # A diverging loss runs along the top, or it would flatten all the other curves.
    top = HEADROOM * max(abs(points[0][1]) for points in curves.values()) if y_key.endswith("/loss") else LARGEST_DRAWN
    shown = {name: [(x, min(y, top)) for x, y in points if x >= since * end] for name, points in curves.items()}
    chart = charts.chart(title, {name: points for name, points in shown.items() if points}, end, {})
    return Plot(chart, X_LABELS[x_key], as_text(y_key))


def _curve(run: RunSummary, x_key: str, y_key: str) -> charts.Points:
    rows = [row for row in run.rows if row.get(y_key) is not None and abs(row[y_key]) < LARGEST_DRAWN]
    return [(row.get(x_key) or 0, row[y_key]) for row in rows]  # the row of step 0 has neither tokens nor time
