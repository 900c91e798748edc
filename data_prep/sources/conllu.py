"""CoNLL-U: a sentence is comments and then a line of ten columns for each word, and a blank line ends it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from data_prep.sources import plain_text
from data_prep.sources.decoding import BOM
from data_prep.sources.record import Advance, BadRecord, ReadOptions, Record

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# 3-4 is a contraction, whose words follow it, and 3.1 is an elided word.
ID = re.compile(r"(\d+)(?:-(\d+)|(\.\d+))?")


def paragraphs(path: Path, encoding: str | None, advance: Advance) -> Iterator[Record]:
    """Yield what stands between blank lines: a sentence, in any file of the CoNLL family."""
    return plain_text.read(path, ReadOptions(encoding=encoding, document="paragraph"), advance)


def numbered_lines(paragraph: Record) -> dict[int, str]:
    if paragraph.problem:
        raise BadRecord(paragraph.place, paragraph.problem)
    lines = enumerate(paragraph.fields["text"].split("\n"), paragraph.number)
    return {number: line.lstrip(BOM).rstrip(" \t\x1a") for number, line in lines}  # joined files keep their marks


def split_cells(line: str, has_tabs: bool) -> list[str]:
    """Split at tabs, or else at spaces too. Not at any white space: a no-break space may be a word."""
    return [cell.strip(" ") for cell in re.split("\t+" if has_tabs else "[ \t]+", line.lstrip(" "))]


def parse_row(line: str) -> list[str] | None:
    """Return the ten cells of a line, or None if it is not a row of CoNLL-U."""
    cells = split_cells(line, "\t" in line)
    return cells if len(cells) == len(COLUMNS) and ID.fullmatch(cells[0]) else None


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    """Yield each sentence's text: its `# text` comment, or else its words as they were written."""
    for paragraph in paragraphs(path, options.encoding, advance):
        if paragraph.problem:
            yield paragraph
            continue
        lines = numbered_lines(paragraph).values()
        text = next((line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")), None)
        if text is None:
            text = ""
            covered = 0
            for cells in filter(None, map(parse_row, lines)):
                first, last, elision = ID.findall(cells[0])[0]
                if int(first) > covered and not elision:
                    text += cells[1] if "SpaceAfter=No" in cells[-1] else f"{cells[1]} "
                    covered = int(last or first)
        if text:
            yield replace(paragraph, fields=plain_text.PlainText(text=text.rstrip()))
        elif not all(line.startswith("#") for line in lines):
            yield replace(paragraph, fields={}, problem="the sentence has neither a `# text` line nor ten columns")
