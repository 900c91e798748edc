"""JSON Lines, JSON arrays, and objects spread over several lines, whatever the file's extension says."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError
from data_prep.sources.decoding import BOM, split_lines, text_chunks
from data_prep.sources.fields import MISSING, is_name, lookup
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, Advance, ReadOptions, Record

MAX_DEPTH = 200
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels; flatten it"
_AS_RECORDS = "save the records as one array of objects (in pandas, orient='records')"
_WRAPPERS = {"data", "records", "rows", "items", "documents", "examples", "results"}
_CONTAINERS = (dict, list)
_GAP = re.compile(rf"[\s{BOM}\x1a]*")
# Raw tabs in strings are common and harmless; int() refuses over 4,300 digits.
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits) if len(digits) < 99 else Decimal(digits))


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    chunks = text_chunks(path, options.encoding, advance)
    head = ""
    for chunk in chunks:
        head += chunk
        if len(head) >= 1 << 16:
            break
    reader = _lines if _is_line_by_line(head.strip()) else _values
    records = reader(str(path), chain([head], chunks))
    start = list(islice(records, 1))
    if start and any(type(value) in _CONTAINERS for value in start[0].fields.values()):
        start += islice(records, 1)
        items = _items(path, start[0].fields, options.columns) if len(start) == 1 else None
        if items is not None:
            return (replace(_record(str(path), number, item), unit="item") for number, item in enumerate(items, 1))
    return chain(start, records)


def _is_line_by_line(head: str) -> bool:
    first, _, rest = head.partition("\n")
    first = first.strip()
    has_object_lines = bool(re.search(r'^\{ *".*\} *$', rest, re.MULTILINE))
    if first.startswith("["):
        return first.endswith("]") and has_object_lines
    if first.startswith("{") and rest and not first.endswith("}"):  # indented, or a first line that was cut off
        return has_object_lines and not first.endswith(("[", "{"))
    return True


def _lines(source: str, chunks: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(split_lines(chunks), 1):
        if line is None:
            yield Record(source, number, {}, TOO_LARGE)
            continue
        line = line.strip(f" \t{BOM}\x1a\xa0")
        if line:
            try:
                value, end = _DECODER.raw_decode(line)
                if end < len(line) and line[end:] != ",":
                    raise json.JSONDecodeError("Extra data", line, end)
                yield _record(source, number, value)
            except json.JSONDecodeError as error:
                yield Record(source, number, {}, _invalid(error, error.colno))
            except RecursionError:
                yield Record(source, number, {}, TOO_DEEP)


def _invalid(error: json.JSONDecodeError, column: int | None = None) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')}{f' at column {column}' if column else ''})"


def _record(source: str, number: int, value: Any) -> Record:
    if isinstance(value, str):
        return Record(source, number, {"text": value})
    if not isinstance(value, dict):
        return Record(source, number, {}, f"the record is neither a JSON object nor a string; {_AS_RECORDS}")
    level = [item for item in value.values() if type(item) in _CONTAINERS]
    for _ in range(MAX_DEPTH):
        if not level:
            return Record(source, number, value)
        inner = (item for outer in level for item in (outer.values() if type(outer) is dict else outer))
        level = [item for item in inner if type(item) in _CONTAINERS]
    return Record(source, number, {}, TOO_DEEP)


def _values(source: str, chunks: Iterator[str]) -> Iterator[Record]:
    scanner = _Scanner(source, chunks)
    while scanner.peek():
        if scanner.peek() == "[":
            yield from scanner.array()
        else:
            yield _record(source, scanner.line, scanner.value())


def _items(path: Path, whole: Mapping[str, Any], wanted: tuple[str, ...]) -> list[Any] | None:
    """Return the records inside a file's only object, or None if that object is itself the record."""
    name = wanted[0] if wanted else "text"
    if isinstance(lookup(whole, name), str):
        return None
    first, *others = whole.values()
    # An object of objects with the same keys is a table: by column, as pandas saves one by default, or by row.
    if all(type(value) is dict and value and value.keys() == first.keys() for value in whole.values()):
        if all(map(str.isdecimal, first)) or (others and lookup(whole, name) is not MISSING):
            return [{title: column[key] for title, column in whole.items()} for key in first]
        if all(map(str.isdecimal, whole)) or (others and lookup(first, name) is not MISSING):
            return [first, *others]
    lists = {key: items for key, items in _lists(whole) if any(type(item) in (str, dict, list) for item in items)}
    found = [items for key, items in lists.items() if key.lower() in _WRAPPERS]
    found = found or [items for items in lists.values() if lookup(items[0], name) is not MISSING]
    if len(found) == 1:
        return found[0]
    if not lists or any(lookup(whole, each) is not MISSING for each in wanted):
        return None
    only, *more = lists.values()
    if not more and type(only[0]) is dict and "role" not in only[0] and str not in map(type, whole.values()):
        return only  # and not the turns of one conversation, or a part of one document
    raise UserError(
        f"{path} holds either one document in parts, or a document for each item of a list "
        f"({', '.join(filter(is_name, islice(lists, 10)))}). Give --text-field the field of that document or of those "
        f"items, or {_AS_RECORDS}."
    )


def _lists(value: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, item in value.items():
        if isinstance(item, list):
            yield prefix + key, item
        elif isinstance(item, dict):
            yield from _lists(item, f"{prefix}{key}.")


class _Scanner:
    """Decodes one value at a time, so that an array of any length takes bounded memory."""

    def __init__(self, source: str, chunks: Iterator[str]) -> None:
        self.source = source
        self.chunks = chunks
        self.text = ""
        self.index = 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not blank, or nothing at the end of the file."""
        while True:
            gap = _GAP.match(self.text, self.index)
            self._move(gap.end() if gap else self.index)
            if self.index < len(self.text) or not self._read_more():
                return self.text[self.index : self.index + 1]

    def array(self) -> Iterator[Record]:
        self.index += 1
        while self.peek() != "]":
            yield _record(self.source, self.line, self.value())
            if self.peek() == ",":
                self.index += 1
            elif self.peek() != "]":
                raise self._error("the JSON array is cut off or lacks a comma")
        self.index += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.index)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_partial = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_partial and len(self.text) - self.index > MAX_RECORD_CHARS:
                    raise self._error(f"{TOO_LARGE}, or save the records as JSON Lines") from None
                if may_be_partial and self._read_more():
                    continue
                self._move(error.pos)
                raise self._error(_invalid(error)) from None
            if end - self.index > MAX_RECORD_CHARS:
                raise self._error(TOO_LARGE)
            if end < len(self.text) - 16 or not self._read_more():  # a number may go on in the next chunk
                self._move(end)
                return value

    def _move(self, index: int) -> None:
        self.line += self.text.count("\n", self.index, index)
        self.index = index

    def _read_more(self) -> bool:
        """Double what is held, so that retrying a long value takes linear time."""
        pieces = []
        wanted = len(self.text) - self.index
        for chunk in filter(None, self.chunks):
            pieces.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        if pieces:
            self.text = self.text[self.index :] + "".join(pieces)
            self.index = 0
        return bool(pieces)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.source}, line {self.line}: {problem}. Mend the file: nothing after this can be read.")
