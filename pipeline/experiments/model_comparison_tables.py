"""The summary of `finetune compare` as text, Markdown and a page."""

import re
from pathlib import Path
from typing import Any

import jinja2

from data_prep.common import durable
from pipeline.finetuning.settings import REGRESSION

Table = tuple[str, list[list[str]]]  # a title, and rows of which the first is the header
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!@#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")


def tables(summary: dict[str, Any]) -> list[Table]:
    metrics = summary["metrics"]
    seeds = len(summary["seeds"])
    rest = list(metrics[summary["baseline"]])
    by_set = []
    for name, count in summary["sets"].items():
        by_set.append((name, count, [key for key in rest if key.startswith(f"eval/{name}/")]))
        rest = [key for key in rest if key not in by_set[-1][2]]
    found = []
    for name, count, keys in [("validation", summary["examples"], rest), *by_set]:
        rows = [
            [model, *("{mean:.4f} ± {std:.4f}".format(**own[key]) for key in keys)] for model, own in metrics.items()
        ]
        guesses = [f"{summary['majority'][key]:.4f}" if key in summary["majority"] else "" for key in keys]
        rows.append(["(the mean)" if summary["task"] == REGRESSION else "(majority class)", *guesses])
        title = f"Mean ± standard deviation over {seeds} seeds, on {count:,} {name} examples"
        found.append((title, [["model", *keys], *rows]))
    for model, differences in summary["differences"].items():
        rows = [
            [key, f"{d['mean']:+.4f}", f"[{d['low']:+.4f}, {d['high']:+.4f}]", d["verdict"]]
            for key, d in differences.items()
        ]
        title = f"{model} minus {summary['baseline']}, with a {summary['confidence']:.0%} interval"
        found.append((title, [["metric", "mean", "interval", "verdict"], *rows]))
    return found


def as_text(summary: dict[str, Any]) -> str:
    parts = ["\n".join([title, *_aligned(rows)]) for title, rows in tables(summary)]
    return "\n\n".join([*parts, *summary["warnings"]])


def as_markdown(summary: dict[str, Any]) -> str:
    parts = []
    for title, (header, *rows) in tables(summary):
        lines = [f"| {' | '.join(map(_plain, row))} |" for row in (header, ["---"] * len(header), *rows)]
        parts += [f"## {_plain(title)}", "\n".join(lines)]
    return "\n\n".join([*parts, *map(_plain, summary["warnings"])]) + "\n"


def as_page(summary: dict[str, Any]) -> str:
    source = Path(__file__).with_name("model_comparison.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(task=summary["task"], tables=tables(summary), warnings=summary["warnings"])


def save(summary: dict[str, Any], folder: Path) -> None:
    durable.write_json(folder / "comparison.json", summary)
    for name, text in (("comparison.md", as_markdown(summary)), ("comparison.html", as_page(summary))):
        durable.write_bytes(folder / name, text.encode(errors="replace"))  # a path need not be Unicode


def _plain(text: str) -> str:
    """The user's names stay text."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
