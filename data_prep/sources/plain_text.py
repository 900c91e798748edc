"""Text and Markdown, a record per passage, file, paragraph or line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.sources.decoding import BOM, find_bad_character, split_lines, text_chunks
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, Advance, ReadOptions, Record

PASSAGE_CHARS = 4_000  # a passage ends at the first blank line after this many characters
MAX_PASSAGE_CHARS = 20_000  # or, failing that, at the last line end or space before this many
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


class PlainText(dict[str, str]):
    """The fields of a record that has no structure: only `text`."""


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    chunks = text_chunks(path, options.encoding, advance)
    pieces: Iterable[tuple[int, str | None]]
    if options.document == "passage":
        pieces = _passages(chunks)
    elif options.document == "line":
        pieces = enumerate(split_lines(chunks), 1)
    else:
        pieces = _joined(split_lines(chunks), end_at_blank=options.document == "paragraph")
    source = str(path)
    for number, text in pieces:
        if text is None:
            yield Record(source, number, {}, f"{TOO_LARGE}, as --document passage does")
            continue
        bad = find_bad_character(text)
        text = text.rstrip().removesuffix("\x1a").rstrip().lstrip(BOM)  # \x1a: DOS's end of file
        if bad:
            yield Record(source, number + text.count("\n", 0, bad[0]), {}, bad[1])
        elif text:
            start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1  # keep the first line's indentation
            yield Record(source, number + text.count("\n", 0, start), PlainText(text=text[start:]))


def _passages(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    text = ""
    start = 0
    number = 1
    while True:
        while len(text) - start <= MAX_PASSAGE_CHARS:
            chunk = next(chunks, None)
            if chunk is None:
                break
            text = text[start:] + chunk
            start = 0
        if start == len(text):
            return
        end = _passage_end(text, start)
        yield number, text[start:end]
        number += text.count("\n", start, end)
        start = end


def _passage_end(text: str, start: int) -> int:
    earliest, latest = start + PASSAGE_CHARS, start + MAX_PASSAGE_CHARS
    blank = _BLANK_LINE.search(text, earliest, latest)
    if blank:
        return blank.end()
    if len(text) <= latest:
        return len(text)
    return text.rfind("\n", earliest, latest) + 1 or text.rfind(" ", earliest, latest) + 1 or latest


def _joined(lines: Iterable[str | None], end_at_blank: bool) -> Iterator[tuple[int, str | None]]:
    held: list[str] = []
    first = 1
    size = 0
    for number, line in enumerate(lines, 1):
        if end_at_blank and line is not None and not line.strip():
            if held:
                yield first, "\n".join(held)
            held = []
            first = number + 1
            size = 0
        elif size <= MAX_RECORD_CHARS:
            size += MAX_RECORD_CHARS + 1 if line is None else len(line) + 1
            held.append(line or "")
            if size > MAX_RECORD_CHARS:
                held = []
                yield first, None
    if held:
        yield first, "\n".join(held)
