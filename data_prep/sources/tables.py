"""CSV and TSV. Every cell stays the text it is, and a table with two readings is refused."""

import csv
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from data_prep.common.errors import UserError
from data_prep.sources.decoding import find_bad_character, line_blocks, text_chunks
from data_prep.sources.layout import SAMPLE_LINES, TableLayout, csv_reader, find_layout, is_blank, names
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, Advance, ReadOptions, Record, TableRow

_CELL_OR_ROWS = (
    "either a quoted cell runs over several lines (--format quoted-tsv), or quotes are ordinary text and each line "
    "is a row (--format unquoted-tsv). Choose one"
)
_FROM_R = "from R, save with write.csv"  # write.table separates by spaces, escapes quotes and adds a nameless column


class _Feed:
    """Hands lines to the csv reader. In a quoted cell it measures ahead: parsing up to the limit takes seconds."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.row_start = math.inf  # the first line of the row that the reader is in

    def batches(self, chunks: Iterable[str]) -> Iterator[list[str]]:
        number = 1  # of the next line to hand out
        held: list[str] = []
        size = 0  # since the last quote that is not doubled
        for block in line_blocks(chunks):
            is_in_a_cell = self.row_start < number
            stretches = (block or "").replace('""', "_").split('"')
            size += len(stretches[0]) + 1
            if block is None or (is_in_a_cell and size > MAX_RECORD_CHARS + 1):
                raise UserError(f"{self.source}, line {min(self.row_start, number)}: {TOO_LARGE}.")
            held.append(block)
            if len(stretches) > 1:
                size = len(stretches[-1]) + 1
            elif is_in_a_cell:
                continue
            for each in held:
                yield (lines := [line + "\n" for line in each.split("\n")])
                number += len(lines)
            held.clear()
        if held:  # the cell is never closed, which the reader reports
            yield ["\n"]


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    source = str(path)
    feed = _Feed(source)
    lines = chain.from_iterable(feed.batches(text_chunks(path, options.encoding, advance)))
    sample = []
    size = 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > 1 << 20 and len(sample) > 2:
            break
    if not any(line.strip() for line in sample):
        return
    layout = find_layout(sample, options)
    if layout is None:
        raise UserError(f"{source} has no header row. Add a first line that names the columns; {_FROM_R}.")
    if bad := find_bad_character("".join(layout.header)):
        raise UserError(f"{source}, line {layout.line}: {bad[1]}.")
    if layout.doubt:
        raise UserError(f"{source} {layout.doubt}.")
    yield from _records(feed, chain(sample[layout.line :], lines), layout, options)


def _records(feed: _Feed, lines: Iterator[str], layout: TableLayout, options: ReadOptions) -> Iterator[Record]:
    source = feed.source
    header = _distinct(layout.header)
    width = max((index for index, name in enumerate(layout.header, 1) if name), default=0)
    rows = csv_reader(lines, layout.delimiter, layout.quoted, layout.is_padded)
    while True:
        number = feed.row_start = layout.line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = TOO_LARGE if "limit" in str(error) else _bad_quote(layout.delimiter)
            if layout.line + rows.line_num > number:  # skipping would lose the rows that the quote swallowed
                raise UserError(f"{source}, line {number}: {problem}.") from None
            yield Record(source, number, {}, problem)
            continue
        if layout.delimiter == "\t" and layout.line + rows.line_num > number and _could_be_rows(row, header, options):
            raise UserError(f"{source}, line {number}: {_CELL_OR_ROWS}.")
        if is_blank(row) or (len(header) > 1 and names(row) == layout.header):
            continue
        if len(row) < width or not is_blank(row[len(header) :]):
            problem = f"the row has {len(row)} cells and the header (line {layout.line}) has {len(header)}"
            mend = f"quote cells that hold {layout.delimiter!r} or, {_FROM_R}"
            yield Record(source, number, {}, f"{problem}; {mend if len(row) > len(header) else 'mend or remove it'}")
        else:
            yield Record(source, number, TableRow(zip(header, row, strict=False)))


def _could_be_rows(row: list[str], header: list[str], options: ReadOptions) -> bool:
    """Many TSV writers never quote, so two stray quotes look like one cell that swallows the rows between them."""
    if options.format == "quoted-tsv" or (options.format == "csv" and "\n" in row[-1]):
        return False
    lines = "\t".join(row).split("\n")
    if len(header) == 1:  # any lines would fit, so only a quote on a line of its own counts
        return not lines[0]
    return all(line.count("\t") == len(header) - 1 for line in lines if line)


def _bad_quote(delimiter: str) -> str:
    mend = "double the quotes inside a quoted cell"
    if delimiter == "\t":
        mend += ", or pass --format unquoted-tsv if quotes are ordinary text in this file"
    return f"a quote opens a cell and is not closed at its end; {mend}; {_FROM_R}"


def _distinct(header: list[str]) -> list[str]:
    """Numbers repeated names, so that asking for one is an error and not a silent choice."""
    counts = Counter(header)
    return [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(header, 1)]
