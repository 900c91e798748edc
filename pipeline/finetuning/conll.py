"""CoNLL and CoNLL-U files -> sentences. A line holds a word and its annotations, and a blank line ends a sentence."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from statistics import mode
from typing import Any

from data_prep.common.errors import UserError
from data_prep.sources import conllu
from data_prep.sources.decoding import BOM, split_lines, text_chunks
from data_prep.sources.record import Advance, BadRecord, Record
from pipeline.finetuning.settings import LabelledData

SUFFIX = re.compile(r"\.(conll\w*|iob2?|bio|bmes)(\.\w{2,4})?$", re.IGNORECASE)
WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("tags", "ner_tags", "labels", "upos", "pos_tags")
SAMPLE_LINES = 1000
_HEADER = re.compile(r"(word|token)s?\s+(\w+\s+)*(tag|label|ner|pos|ner_tag)s?", re.IGNORECASE)
_METADATA = re.compile(r"# ?(new(doc|par)\b|[\w.]+ ?=)")
_ENTITY_TAG = re.compile(r"O|[BIESLUM]-.+")


class Sentence(dict[str, Any]):
    """`words`, `tags` if there are any, and `document`, which counts -DOCSTART- and `# newdoc` lines."""

    lines: tuple[int, ...]


def read_conll(path: Path, config: LabelledData, advance: Advance) -> Iterator[Record]:
    columns = _Columns(path, _first_lines(path, config.encoding), config)
    document = 1
    for paragraph in conllu.paragraphs(path, config.encoding, advance):
        rows: dict[int, list[str]] = {}
        for number, line in conllu.numbered_lines(paragraph).items():
            starts_document = line.startswith("-DOCSTART-")
            if starts_document and rows:
                yield columns.sentence(rows, document)
                rows = {}
            if starts_document or (not rows and columns.is_comment(number, line)):
                document += line.startswith(("-DOCSTART-", "# newdoc"))
            elif line:
                cells = columns.cells(number, line)
                if not columns.is_conllu or cells[0].isdecimal():  # other ids are of contractions and elided words
                    rows[number] = cells
        if rows:
            yield columns.sentence(rows, document)


def holds_running_text(path: Path, encoding: str | None) -> bool:
    """Tell prose from columns, which have tabs, or are equally many in each line of a sentence."""
    if SUFFIX.search(path.name):
        return False
    sample = _first_lines(path, encoding)
    lines = [line for line in sample if line and not line.startswith(("#", "-DOCSTART-"))]
    widths = {len(line.split()) for line in lines}
    is_regular = widths == {1} or (len(widths) == 1 and "" in sample and any(map(all, pairwise(sample))))
    return not is_regular and 2 * sum("\t" in line for line in lines) <= len(lines)


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    lines = islice(split_lines(text_chunks(path, encoding)), SAMPLE_LINES)
    return [line.lstrip(BOM).rstrip(" \t\x1a") for line in lines if line is not None]


class _Columns:
    """How a file's lines are split, and which cells are the word and its tag."""

    def __init__(self, path: Path, sample: list[str], config: LabelledData) -> None:
        self.path = path
        lines = [line for line in sample if line.strip() and not line.startswith(("#", "-DOCSTART-"))] or ["-"]
        self.has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        rows = [conllu.split_cells(line, self.has_tabs) for line in lines]
        self.width = mode(map(len, rows))
        is_numbered = self.width > 2 and all(conllu.ID.fullmatch(row[0]) for row in rows)
        self.is_conllu = is_numbered and self.width == len(conllu.COLUMNS)
        self.word = self._chosen("text_field", config.text_field, ("text", *WORD_FIELDS), int(is_numbered))
        columns = zip(
            *(row for row in rows if len(row) == self.width and not _HEADER.fullmatch(" ".join(row))), strict=True
        )
        self.entity_columns = [n for n, cells in enumerate(columns) if all(map(_ENTITY_TAG.fullmatch, cells))]
        usual: int | None = self.width - 1
        if self.is_conllu:
            usual = conllu.COLUMNS.index("upos")
        elif len(self.entity_columns) == 1 and self.entity_columns != [self.word]:
            usual = self.entity_columns[0]
        elif len(self.entity_columns) > 1 and (is_numbered or usual not in self.entity_columns):
            usual = None  # only in CoNLL-2003's layout is the last of them known to be the entity
        self.tag = self._chosen("label_field", config.label_field, ("label", "tags"), usual)

    def is_comment(self, number: int, line: str) -> bool:
        """Judge a line before a sentence's first word. A hashtag, or a # with its tag, is a word."""
        if number == 1 and _HEADER.fullmatch(line):
            return True
        if not line.startswith("#"):
            return False
        cells = conllu.split_cells(line, self.has_tabs)
        is_tagged = len(cells) == self.width and all(_ENTITY_TAG.fullmatch(cells[n]) for n in self.entity_columns)
        is_remark = line.startswith("# id ") or (line.startswith("# ") and not is_tagged)
        is_metadata = _METADATA.match(line) and not (self.has_tabs and "\t" in line)
        return self.is_conllu or is_remark or bool(is_metadata)

    def cells(self, number: int, line: str) -> list[str]:
        cells = conllu.split_cells(line, self.has_tabs)
        if len(cells) != self.width:
            problem = f"the line has {len(cells)} columns where the others have {self.width}"
            raise BadRecord(f"{self.path}, line {number}", f"{problem}; give each word its tag, on a line of its own")
        return cells

    def sentence(self, rows: dict[int, list[str]], document: int) -> Record:
        sentence = Sentence(words=[cells[self.word] for cells in rows.values()])
        tags = [cells[self.tag] for cells in rows.values()]
        is_unfilled = self.is_conllu and conllu.COLUMNS[self.tag] in ("upos", "deprel") and set(tags) == {"_"}
        if self.tag != self.word and not is_unfilled:
            sentence["tags"] = tags
        sentence["document"] = document
        sentence.lines = tuple(rows)
        return Record(str(self.path), sentence.lines[0], sentence)

    def _chosen(self, setting: str, name: str | None, usual_names: tuple[str, ...], usual: int | None) -> int:
        if name is None or name in usual_names:
            if usual is None:
                numbers = " or ".join(str(column + 1) for column in self.entity_columns)
                raise UserError(f"{self.path} has tags in several columns. Choose with --data.{setting} {numbers}.")
            return usual
        if self.is_conllu and name.lower() in conllu.COLUMNS:
            return conllu.COLUMNS.index(name.lower())
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        choices = ", ".join(conllu.COLUMNS) if self.is_conllu else f"a column's number, from 1 to {self.width}"
        raise UserError(f"{self.path} has no column '{name}'. Give --data.{setting} one of: {choices}.")
