"""CSV and TSV. Every cell stays the text it is."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from data_prep.sources.decoding import BOM, find_bad_character, split_lines, text_chunks
from data_prep.sources.fields import is_name, simplify
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, Advance, ReadOptions, Record

DELIMITERS = ",;\t|"
SAMPLE_LINES = 1000
MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoted: bool
    header: list[str]
    header_line: int
    names_a_wanted_column: bool
    fit: float  # share of the sampled rows below the header that are as wide as it
    is_padded: bool  # a space follows each delimiter

    @property
    def rank(self) -> tuple[bool, bool, float, int]:
        return self.names_a_wanted_column, len(self.header) > 1 and self.fit >= 0.5, self.fit, -self.header_line


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    source = str(path)
    lines = _bounded(source, split_lines(text_chunks(path, options.encoding, advance)))
    sample, size = [], 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > 1 << 20 and len(sample) > 2:
            break
    if not any(line.strip() for line in sample):
        return
    layout = find_layout(sample, options)
    if layout is None:
        raise UserError(f"{source} has no header row. Add a first line that names the columns.")
    if bad := find_bad_character("".join(layout.header)):
        raise UserError(f"{source}, line {layout.header_line}: {bad[1]}.")
    header = _distinct(layout.header)
    rows = _reader(chain(sample[layout.header_line :], lines), layout.delimiter, layout.quoted, layout.is_padded)
    while True:
        number = layout.header_line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = TOO_LARGE if "limit" in str(error) else _bad_quote(layout)
            if layout.header_line + rows.line_num > number:  # skipping would lose the rows that the quote swallowed
                raise UserError(f"{source}, line {number}: {problem}.") from None
            yield Record(source, number, {}, problem)
            continue
        if _is_blank(row) or (len(header) > 1 and _names(row) == layout.header):
            continue
        if len(row) < _width(layout.header) or not _is_blank(row[len(header) :]):
            problem = f"the row has {len(row)} cells and the header (line {layout.header_line}) has {len(header)}"
            mend = f"quote cells that hold {layout.delimiter!r}" if len(row) > len(header) else "mend or remove it"
            yield Record(source, number, {}, f"{problem}; {mend}")
        else:
            yield Record(source, number, dict(zip(header, row, strict=False)))


def find_layout(sample: list[str], options: ReadOptions) -> Layout | None:
    """The delimiter and header row that fit the first lines best; the format's own delimiter wins a tie."""
    delimiters = DELIMITERS if options.format == "csv" else "\t,;|"
    if options.format == "unquoted-tsv":
        delimiters = "\t"
    elif hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0]):  # Excel's
        delimiters, sample = hint[1], ["\n", *sample[1:]]
    wanted = {simplify(name) for name in options.columns or ("text",)}
    layouts = [_layout(sample, delimiter, options.format != "unquoted-tsv", wanted) for delimiter in delimiters]
    return max(filter(None, layouts), key=lambda layout: layout.rank, default=None)


def _layout(sample: list[str], delimiter: str, quoted: bool, wanted: set[str]) -> Layout | None:
    rows: list[tuple[int, list[str]]] = []
    reader = _reader(sample, delimiter, quoted)
    misquoted = 0
    while reader.line_num < len(sample):
        first_line = reader.line_num + 1
        try:
            if not _is_blank(row := next(reader)):
                rows.append((reader.line_num, row))
        except csv.Error as error:  # the sample may end inside a quoted cell
            if delimiter == "\t" and reader.line_num == first_line and "expected after" in str(error):
                return _layout(sample, delimiter, False, wanted)  # many TSV writers never quote
            misquoted += 1
    if not rows:
        return None
    usual_width = Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0]
    filled = max(sum(map(bool, row)) for _, row in rows)
    top = list(enumerate(rows[:MAX_TITLE_ROWS]))
    named = [index for index, (_, row) in top if wanted & set(map(simplify, row))]
    # A title is narrower than the table, or padded to its width with empty cells.
    wide = [index for index, (_, row) in top if len(row) >= usual_width - 1 and sum(map(bool, row)) >= min(2, filled)]
    for index in named[:1] or wide[:1]:
        line, header = rows[index]
        if named or all(is_name(name) for name in _names(header)):
            is_padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
            below = [row for _, row in rows[index + 1 :]]
            fitting = sum(len(row) == len(header) or (is_padded and len(row) > len(header)) for row in below)
            fit = fitting / (len(below) + misquoted) if below else float(index == 0)
            return Layout(delimiter, quoted, _names(header), line, bool(named), fit, is_padded)
    return None


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, is_padded: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True)


def _bounded(source: str, lines: Iterable[str | None]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line is None:
            raise UserError(f"{source}, line {number}: {TOO_LARGE}.")
        yield line + "\n"


def _bad_quote(layout: Layout) -> str:
    mend = "double the quotes inside a quoted cell"
    if layout.delimiter == "\t":
        mend += ", or pass --format unquoted-tsv if quotes are ordinary text in this file"
    return f"a quote opens a cell and is not closed at its end; {mend}"


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip().strip("\x1a") for cell in cells)


def _names(row: list[str]) -> list[str]:
    return [cell.lstrip(BOM).strip() for cell in row]


def _width(header: list[str]) -> int:
    return max((index for index, name in enumerate(header, 1) if name), default=0)


def _distinct(header: list[str]) -> list[str]:
    """Numbers repeated names, so that asking for one is an error and not a silent choice."""
    counts = Counter(header)
    return [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(header, 1)]
