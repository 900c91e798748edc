"""CSV and TSV. Every cell stays the text it is, and a table with two readings is refused.

The header is the first row that is no title, and the delimiter is the one that gives the rows the header's width.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING

from data_prep.common.errors import UserError
from data_prep.sources.decoding import BOM, find_bad_character, split_lines, text_chunks
from data_prep.sources.fields import simplify
from data_prep.sources.record import DELIMITERS, MAX_RECORD_CHARS, TOO_LARGE, Advance, ReadOptions, Record, TableRow

if TYPE_CHECKING:
    from _csv import Reader

SAMPLE_LINES = 1000
MAX_TITLE_ROWS = 20
_NUMBER = re.compile(r"[\W_]*\d[\W\d_]*")  # dates and times too
_USUAL_NAME = re.compile(
    r"(abstract|answer|article|author|body|category|class|comment|content|customer|date|description|doc|document"
    r"|feedback|headline|id|index|input|intent|kind|label|message|name|note|output|paragraph|passage|post|prompt|query"
    r"|question|rating|response|review|score|sentence|sentiment|sequence|source|story|subject|summary|tag|target|text"
    r"|title|token|topic|tweet|type|url|user|utterance|uuid|word)s?\d*"
)
_FROM_R = "from R, save with write.csv"  # write.table separates by spaces, escapes quotes and adds a nameless column


@dataclass(frozen=True)
class TableStart:
    """One reading of a table's first lines: how they are split, and which row is taken for the header."""

    delimiter: str
    is_quoted: bool
    is_padded: bool  # a space follows each delimiter
    line: int  # the header's last
    header: list[str]
    below: list[list[str]]  # without blank rows and repeated headers; a misquoted row is empty
    wanted: set[str]  # the columns that the caller will ask for

    @property
    def fit(self) -> float:
        """The share of the rows below the header that are as wide as it."""
        fitting = sum(_width(row) <= _width(self.header) <= len(row) for row in self.below)
        return fitting / len(self.below) if self.below else 1.0

    @property
    def is_named(self) -> bool:
        """Whether the header has a wanted column, whose name is not one of that column's values."""
        return any(simplify(name) in self.wanted and name not in cells for name, cells in self._columns())

    @property
    def has_header(self) -> bool:
        """Whether the header shows that it is one, since a row of data must not be lost as a header."""
        usual = sum(map(_is_usual_name, self.header))
        if self.is_named or usual == len(self.header) > 1:
            return True
        columns = list(self._columns())
        above_numbers = [name for name, cells in columns if cells and all(map(_NUMBER.fullmatch, cells))]
        if any(name in cells for name, cells in columns) or any(map(_NUMBER.fullmatch, above_numbers)):
            return False
        if self.below and usual < sum(map(_is_usual_name, self.below[0])):
            return False
        has_index = not self.header[0] and columns[0][1][:2] == ["0", "1"]  # as pandas writes it
        is_missing = re.compile(r"|n/?a|nan|null|none|\W+", re.IGNORECASE).fullmatch
        return bool(usual) or has_index or not all(map(is_missing, above_numbers))

    @property
    def rank(self) -> tuple[bool, int, bool, bool]:
        return self.fit >= 0.5, -self.line, self.is_named, self.fit == 1

    def _columns(self) -> Iterator[tuple[str, list[str]]]:
        for index, name in enumerate(self.header):
            yield name, [row[index] for row in self.below if index < len(row) and row[index]]


def find_readings(sample: list[str], options: ReadOptions) -> list[TableStart]:
    """Return the readings that fit the first lines best: one, unless the file is ambiguous or empty."""
    delimiters = DELIMITERS[options.format or "csv"]
    hint = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None  # Excel's
    if hint:
        delimiters = hint[1]
        sample = ["\n", *sample[1:]]
    readings = list(filter(None, (_find_header(sample, delimiter, options) for delimiter in delimiters)))
    wide = [reading for reading in readings if len(reading.header) > 1]
    if not wide:  # a delimiter that splits no row leaves the only column whole
        return sorted(readings, key=lambda reading: -reading.fit)[:1]
    best = max(reading.rank for reading in wide)
    return [reading for reading in wide if reading.rank == best]


def _find_header(sample: list[str], delimiter: str, options: ReadOptions) -> TableStart | None:
    is_quoted = options.format != "unquoted-tsv"
    # Many TSV writers never quote, but one that quotes its header does.
    may_be_unquoted = delimiter == "\t" and options.format != "quoted-tsv" and not re.match(r'".*"$', sample[0])
    reader = _csv_reader(sample, delimiter, is_quoted, is_padded=True)
    rows = {}  # by last line
    while reader.line_num < len(sample):
        line = reader.line_num + 1
        try:
            row = _stripped(next(reader))
            if any(row):
                rows[reader.line_num] = row
        except csv.Error as error:  # the sample may end inside a quoted cell
            if may_be_unquoted and reader.line_num == line and "expected after" in str(error):
                return _find_header(sample, delimiter, replace(options, format="unquoted-tsv"))
            rows[reader.line_num] = []

    wanted = {simplify(name) for name in options.columns or ("text",)}
    table = list(rows.values())
    usual_width = mode([len(row) for row in reversed(table) if row] or [0])
    first = None
    for index, (line, row) in enumerate(islice(rows.items(), MAX_TITLE_ROWS)):
        if not row:
            continue
        below = [other for other in table[index + 1 :] if other != row or len(row) == 1]
        is_padded = sample[line - 1].count(f"{delimiter} ") == len(row) - 1 > 0
        reading = TableStart(delimiter, is_quoted, is_padded, line, row, below, wanted)
        first = first or reading
        is_narrow = not row[-1] and _width(row) < max(map(_width, below[:MAX_TITLE_ROWS]), default=0)
        if not reading.is_named and (len(row) != usual_width or is_narrow):
            continue
        if reading.has_header and reading.fit >= 0.5:
            return reading
        next_line = [*sample, "end"][line]
        is_set_apart = row[0].startswith("#") or not any(_stripped(next_line.split(delimiter)))
        is_sentence = is_padded or (len(row) == 1 and " " in row[0])
        is_above_names = f"{delimiter} " not in next_line and below and wanted & set(map(simplify, below[0]))
        if not is_set_apart and not (is_sentence and is_above_names):
            # Rows that are all split alike are a table, though one without a header, unless by prose's punctuation.
            return reading if reading.fit == 1 and below and len(row) > 1 and not is_padded else first
    return first


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    lines = _lines(path, options, advance)
    sample = []
    size = 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > 1 << 20 and len(sample) > 2:
            break
    if not any(_stripped(sample)):
        return
    readings = find_readings(sample, options)
    if len(readings) > 1:
        formats = {delimiters: name for name, delimiters in DELIMITERS.items()}
        choices = " or ".join(f"--format {formats[each.delimiter]}" for each in readings)
        raise UserError(f"{path} can be split into columns at more than one delimiter. Choose with {choices}.")
    bad = readings and find_bad_character("".join(readings[0].header))
    if bad:
        raise UserError(f"{path}, line {readings[0].line}: {bad[1]}.")
    if not readings or not readings[0].has_header:
        raise UserError(
            f"{path} may have no header row: line {readings[0].line if readings else 1} could be data. If it names "
            "the columns, name the one to read with --text-field. If not, make the first line one that does, and "
            f"quote the cells that hold a delimiter; {_FROM_R}."
        )
    yield from _records(str(path), chain(sample[readings[0].line :], lines), readings[0], options)


def _lines(path: Path, options: ReadOptions, advance: Advance) -> Iterator[str]:
    for number, line in enumerate(split_lines(text_chunks(path, options.encoding, advance)), 1):
        if line is None:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line + "\n"


def _records(source: str, lines: Iterator[str], start: TableStart, options: ReadOptions) -> Iterator[Record]:
    # Repeated names are numbered, so that asking for one is an error and not a silent choice.
    counts = Counter(start.header)
    names = [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(start.header, 1)]
    width = _width(start.header)
    rows = _csv_reader(lines, start.delimiter, start.is_quoted, start.is_padded)
    while True:
        number = start.line + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            mend = "double the quotes inside a quoted cell"
            if start.delimiter == "\t":
                mend += ", or pass --format unquoted-tsv if quotes are ordinary text in this file"
            problem = f"a quote opens a cell and is not closed at its end; {mend}; {_FROM_R}"
            if "limit" in str(error):
                problem = TOO_LARGE
            if start.line + rows.line_num > number:  # skipping would lose the rows that the quote swallowed
                raise UserError(f"{source}, line {number}: {problem}.") from None
            yield Record(source, number, {}, problem)
            continue
        if start.delimiter == "\t" and start.line + rows.line_num > number and _could_be_rows(row, len(names), options):
            raise UserError(
                f"{source}, line {number}: either a quoted cell runs over several lines (--format quoted-tsv), or "
                "quotes are ordinary text and each line is a row (--format unquoted-tsv). Choose one."
            )
        cells = _stripped(row)
        if not any(cells) or (len(names) > 1 and cells == start.header):
            continue
        if len(row) < width or any(cells[width:]):
            problem = f"the row has {len(row)} cells and the header (line {start.line}) names {width}"
            mend = f"quote cells that hold {start.delimiter!r}, or name their column; {_FROM_R}"
            yield Record(source, number, {}, f"{problem}; {mend if len(row) > width else 'mend or remove it'}")
        else:
            yield Record(source, number, TableRow(zip(names, row, strict=False)))


def _could_be_rows(row: list[str], width: int, options: ReadOptions) -> bool:
    """Tell whether two stray quotes may have made one cell of several rows, since many TSV writers never quote."""
    if options.format == "quoted-tsv" or (options.format == "csv" and "\n" in row[-1]):
        return False
    lines = "\t".join(row).split("\n")
    if width == 1:  # any lines would fit, so only a quote on a line of its own counts
        return not lines[0]
    return all(line.count("\t") == width - 1 for line in lines if line)


def _csv_reader(lines: Iterable[str], delimiter: str, is_quoted: bool, is_padded: bool) -> "Reader":
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    quotechar = '"' if is_quoted else None
    return csv.reader(lines, delimiter=delimiter, quotechar=quotechar, skipinitialspace=is_padded, strict=True)


def _is_usual_name(name: str) -> bool:
    """Recognise `review`, `Review Text` and `my_review`, but not `good review`."""
    words = simplify(name[:100]).split("_")
    return all(map(_USUAL_NAME.fullmatch, words if " " in name else words[-1:]))


def _stripped(row: list[str]) -> list[str]:
    return [cell.lstrip(BOM).strip().strip("\x1a") for cell in row]


def _width(row: list[str]) -> int:
    """Count the cells up to the last that is filled."""
    return max((number for number, cell in enumerate(row, 1) if cell), default=0)
