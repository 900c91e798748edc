"""A comparison for people: tables, notes and curves, as text, as Markdown and as one self-contained page."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import rich.table
from rich.console import Console
from rich.text import Text

from pipeline.monitor import charts
from pipeline.runs import owned

MOST_COLUMNS = 12
MARKUP = re.compile(r"[\\`*\[\]<>|&~$!@#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)")


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]
    """The first has the headings."""
    may_turn: bool = False
    """Whether the rows become columns in text, if they are few and long."""


@dataclass(frozen=True)
class Plot:
    chart: charts.Chart
    x_label: str
    y_label: str


@dataclass(frozen=True)
class Page:
    title: str
    tables: list[Table]
    notes: list[str]
    plots: list[Plot] = field(default_factory=list)
    colours: dict[str, str] = field(default_factory=dict)
    """Of each curve, by its name, which is also the first cell of its row."""

    def as_text(self) -> str:
        console = Console(width=None if sys.stdout.isatty() else 100_000)
        parts = []
        for table in self.tables:
            rows = table.rows
            if table.may_turn and len(rows[0]) > max(MOST_COLUMNS, len(rows)):
                rows = [list(column) for column in zip(*rows, strict=True)]
            columns = [rich.table.Column(Text(heading), overflow="fold") for heading in rows[0]]
            aligned = rich.table.Table(*columns, box=None, pad_edge=False)
            for row in rows[1:]:
                aligned.add_row(*map(Text, row))
            with console.capture() as capture:
                console.print(aligned)
            lines = [table.title, *capture.get().splitlines()]
            parts.append("\n".join(line.rstrip() for line in lines if line))
        return "\n\n".join([*parts, *self.notes])

    def as_markdown(self) -> str:
        def plain(text: str) -> str:  # the user's names stay text
            return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))

        parts = []
        for table in self.tables:
            headings, *rows = table.rows
            lines = [f"| {' | '.join(map(plain, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
            parts += [f"## {plain(table.title)}", "\n".join(lines)]
        return "\n\n".join([*parts, *map(plain, self.notes)]) + "\n"

    def as_html(self) -> str:
        source = Path(__file__).with_name("compare.html.jinja").read_text("utf-8")
        template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
        return template.render(box=charts, **vars(self))


def save(path: Path, text: str) -> None:
    """Write a result. A file there that is not as we wrote it is set aside."""
    with owned.writing_file(path) as draft:
        draft.write_bytes(text.encode(errors="replace"))  # a run's path need not be Unicode
