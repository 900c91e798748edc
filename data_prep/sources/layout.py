"""Find a table's delimiter and header. Where its first lines have two readings, the layout names them as a doubt."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

from data_prep.sources.decoding import BOM
from data_prep.sources.fields import is_name, simplify
from data_prep.sources.record import MAX_RECORD_CHARS, ReadOptions

SAMPLE_LINES = 1000
MAX_TITLE_ROWS = 20
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "quoted-tsv": "\t", "unquoted-tsv": "\t"}  # the format's own is first
_NUMBER = re.compile(r"[\W_]*\d[\W\d_]*")  # dates and times too

_HEADER_OR_DATA = (
    "may have no header row: line {} looks like the rows below it. Add a first line that names the columns or, if "
    "that line does, name the column to read with --text-field"
)
_TWO_HEADERS = (
    "has its header in either line {} or line {}. Remove what stands above the header or, if that is nothing, name "
    "the column to read with --text-field"
)
_COLUMN_OR_TITLE = (
    "has either one column whose cells hold {!r}, or a title and then a header in line {}. Quote the cells, or "
    "remove the title"
)


@dataclass(frozen=True)
class TableLayout:
    """One reading of a table's first lines: how they are split, and which row is taken for the header."""

    delimiter: str
    quoted: bool
    is_padded: bool  # a space follows each delimiter
    line: int  # the header's last
    header: list[str]
    is_named: bool  # the header has a column that is asked for
    below: list[list[str]]  # a misquoted row is empty
    doubt: str | None = None

    @property
    def fit(self) -> float:
        """The share of the rows below the header that are as wide as it."""
        width = len(self.header)
        fitting = sum(len(row) == width or (self.is_padded and len(row) > width) for row in self.below)
        return fitting / len(self.below) if self.below else float(self.line == 1)

    @property
    def rank(self) -> tuple[bool, bool, float, int]:
        return self.is_named, len(self.header) > 1 and self.fit >= 0.5, self.fit, -self.line

    @property
    def kinds(self) -> set[str]:
        return {_kind(name) for name in self.header if name}

    def columns(self) -> Iterator[tuple[str, list[str]]]:
        """Each name with the filled cells below it, if there are any."""
        rows = [row for row in self.below if len(row) >= len(self.header) and row != self.header]
        for index, name in enumerate(self.header):
            if cells := [row[index] for row in rows if row[index]]:
                yield name, cells


def find_layout(sample: list[str], options: ReadOptions) -> TableLayout | None:
    """The delimiter and header row that fit the first lines best; the format's own delimiter wins a tie."""
    delimiters = _DELIMITERS[options.format or "csv"]
    if len(delimiters) > 1 and (hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):  # Excel's
        delimiters = hint[1]
        sample = ["\n", *sample[1:]]
    readings = [_readings(sample, delimiter, options) for delimiter in delimiters]
    layouts = [_judged(_pick_header(each, sample), sample, options) for each in readings if each]
    return max(filter(None, layouts), key=lambda layout: layout.rank, default=None)


def _readings(sample: list[str], delimiter: str, options: ReadOptions) -> list[TableLayout]:
    """Each of the first rows taken for the header, except those whose form shows them to be titles."""
    quoted = options.format != "unquoted-tsv"
    # Many TSV writers never quote, but one that quotes its header does.
    may_be_unquoted = delimiter == "\t" and options.format != "quoted-tsv" and not re.match(r'".*"$', sample[0])
    reader = csv_reader(sample, delimiter, quoted)
    rows = {}  # by last line
    while (line := reader.line_num + 1) <= len(sample):
        try:
            if not is_blank(row := next(reader)):
                rows[reader.line_num] = row
        except csv.Error as error:  # the sample may end inside a quoted cell
            if may_be_unquoted and reader.line_num == line and "expected after" in str(error):
                return _readings(sample, delimiter, replace(options, format="unquoted-tsv"))
            rows[reader.line_num] = []
    table = [names(row) for row in rows.values()]
    wanted = {simplify(name) for name in options.columns or ("text",)}
    readings = []
    for index, (line, row) in enumerate(list(rows.items())[:MAX_TITLE_ROWS]):
        is_named = any(simplify(name[:200]) in wanted for name in row)
        is_padded = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
        if is_named or (row and not _is_title(table[index], table)):
            readings.append(TableLayout(delimiter, quoted, is_padded, line, table[index], is_named, table[index + 1 :]))
    return readings


def _is_title(row: list[str], table: list[list[str]]) -> bool:
    """A comment, or narrower than the table, or one cell padded to its width."""
    usual_width = mode(len(other) for other in reversed(table) if other)
    is_lone = _filled(row) == 1 and (len(row) == 1 or not row[-1])  # pandas leaves the first of two names empty
    is_narrow = len(row) < usual_width - 1 or (is_lone and max(map(_filled, table)) > 1)
    return is_narrow or bool(re.match("#.*:", row[0]))


def _pick_header(readings: list[TableLayout], sample: list[str]) -> TableLayout:
    """The first row counts, unless a lower one shows that it is the header and not data."""
    upper = readings[0]
    set_apart = [each for each in readings[1:] if not _line(sample, each.line - 1) and _line(sample, each.line + 1)]
    fuller = [each for each in readings[1:2] if _filled(each.header) > _filled(upper.header)]  # under group names
    unnamed = [each for each in [*set_apart, *filter(_stands_above_numbers, fuller)] if each.kinds == {"word"}]
    rivals = [each for each in readings if each.is_named] or unnamed
    lower = rivals[0] if rivals else upper
    if lower is upper or "sentence" in lower.kinds:
        return upper
    if len(upper.header) == len(lower.header) and _stands_above_numbers(upper):
        return upper
    if _stands_above_numbers(lower) or (lower.is_named and (lower in set_apart or _is_title_of(upper, lower))):
        return lower
    if upper.kinds == {"word"} and not _is_title_of(upper, lower):
        return upper
    return replace(lower, doubt=_TWO_HEADERS.format(upper.line, lower.line))


def _is_title_of(upper: TableLayout, lower: TableLayout) -> bool:
    """Whether `upper` is no header under which `lower` could be a row."""
    if len(upper.header) == 1 and len(upper.below) == len(lower.below) + 1:
        return not upper.header[0].islower()
    is_split_alike = len(upper.header) == len(lower.header) and upper.is_padded <= lower.is_padded
    return not is_split_alike or _filled(upper.header) < _filled(lower.header) or "sentence" in upper.kinds


def _judged(layout: TableLayout, sample: list[str], options: ReadOptions) -> TableLayout | None:
    """None if the row is no header, and with a doubt if it need not be one."""
    if layout.is_named or _stands_above_numbers(layout):
        return layout
    if "sentence" in layout.kinds or ("question" in layout.kinds and not _is_a_survey(layout)):
        return None
    if options.format == "csv" and len(layout.header) == 1 and layout.delimiter != "," and "," in layout.header[0]:
        return None  # a row that is no header does not become one by being left unsplit
    above = _line(sample, layout.line - 1)
    if len(layout.header) > 1 and above and layout.delimiter not in above:  # that line may name the only column
        is_foreign = options.format == "tsv" and layout.delimiter != "\t"
        if is_foreign and layout.is_padded:
            return None  # the punctuation of prose
        if layout.is_padded or (is_foreign and _kind(above) == "word"):
            return replace(layout, doubt=_COLUMN_OR_TITLE.format(layout.delimiter, layout.line))
    return replace(layout, doubt=_HEADER_OR_DATA.format(layout.line)) if _could_be_data(layout) else layout


def _stands_above_numbers(layout: TableLayout) -> bool:
    """No row of data has a word in a column of numbers."""
    words = [cells for name, cells in layout.columns() if name not in ("", "NA") and _kind(name) != "number"]
    return any(all(map(_NUMBER.fullmatch, cells)) for cells in words)


def _is_a_survey(layout: TableLayout) -> bool:
    kinds_below = {_kind(cell) for row in layout.below[:10] for cell in row}
    return "word" in layout.kinds and bool(kinds_below) and "question" not in kinds_below


def _could_be_data(layout: TableLayout) -> bool:
    """Whether a name recurs in its column, or the row is more than single words and like most of those below."""
    columns = list(layout.columns())
    if not columns or {"text", "label"} & set(" ".join(layout.header).lower().split()):
        return False
    is_alike = all(_kind(name) == mode(map(_kind, cells)) for name, cells in columns)
    return any(name in cells for name, cells in columns) or (is_alike and layout.kinds != {"word"})


def _kind(cell: str) -> str:
    if _NUMBER.fullmatch(cell):
        return "number"
    if cell.endswith("?") and " " in cell:
        return "question"
    if not is_name(cell):
        return "sentence"
    if " " in cell:
        return "heading" if cell.istitle() else "phrase"
    return "word"


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _line(sample: list[str], number: int) -> str:
    return sample[number - 1].strip() if 0 < number <= len(sample) else ""


def csv_reader(lines: Iterable[str], delimiter: str, quoted: bool, is_padded: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True)


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip().strip("\x1a") for cell in cells)


def names(row: list[str]) -> list[str]:
    return [cell.lstrip(BOM).strip() for cell in row]
