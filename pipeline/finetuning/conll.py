"""CoNLL and CoNLL-U files -> sentences. A line holds a word and its annotations, and a blank line ends a sentence."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import mode
from typing import Any

from data_prep.common.errors import UserError
from data_prep.sources.decoding import BOM, find_bad_character, split_lines, text_chunks
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, Advance, BadRecord, Record
from pipeline.finetuning.settings import LabelledData

SUFFIX = re.compile(r"\.(conll\w*|iob2?|bio|bmes)(\.\w{2,4})?$", re.IGNORECASE)
WORD_FIELDS = ("tokens", "words")
TAG_FIELDS = ("tags", "ner_tags", "labels", "upos", "pos_tags")
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
SAMPLE_LINES = 1000
_HEADER = re.compile(r"(word|token)s?\s+(\w+\s+)*(tag|label|ner|pos|ner_tag)s?", re.IGNORECASE)
_METADATA = re.compile(r"# ?(new(doc|par)\b|[\w.]+ ?=)")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # the id of a contraction, whose words follow it, or of an elided word


class Sentence(dict[str, Any]):
    """`words`, `tags` if there are any, and `document`, which counts -DOCSTART- and `# newdoc` lines."""

    lines: tuple[int, ...]


def read_conll(path: Path, config: LabelledData, advance: Advance) -> Iterator[Record]:
    lines = _lines(path, config.encoding, advance)
    sample = list(islice(lines, SAMPLE_LINES))
    columns = _Columns(path, [line for _, line in sample], config)
    rows: dict[int, list[str]] = {}
    size = 0
    document = 1
    for number, line in chain(sample, lines, [(0, "")]):
        ends_sentence = not line.strip() or line.startswith("-DOCSTART-")
        if ends_sentence and rows:
            yield columns.sentence(rows, document)
            rows = {}
            size = 0
        if ends_sentence or (not rows and columns.is_comment(number, line)):
            document += line.startswith(("-DOCSTART-", "# newdoc"))
        elif (size := size + len(line)) > MAX_RECORD_CHARS:
            raise BadRecord(f"{path}, line {number}", TOO_LARGE)
        elif cells := columns.cells(number, line):
            rows[number] = cells


def holds_running_text(path: Path, encoding: str | None) -> bool:
    """Rather than columns, which have tabs, or are equally many in each line of a sentence."""
    if SUFFIX.search(path.name):
        return False
    sample = [line for _, line in islice(_lines(path, encoding, lambda _: None), SAMPLE_LINES)]
    lines = [line for line in sample if line and not line.startswith(("#", "-DOCSTART-"))]
    widths = {len(line.split()) for line in lines}
    is_regular = widths == {1} or (len(widths) == 1 and "" in sample and any(map(all, pairwise(sample))))
    return not is_regular and 2 * sum("\t" in line for line in lines) <= len(lines)


def _lines(path: Path, encoding: str | None, advance: Advance) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(split_lines(text_chunks(path, encoding, advance)), 1):
        if line is None:
            raise BadRecord(f"{path}, line {number}", TOO_LARGE)
        if bad := find_bad_character(line):
            raise BadRecord(f"{path}, line {number}", bad[1])
        yield number, line.lstrip(BOM).rstrip(" \t\x1a")  # files that were joined keep their marks


class _Columns:
    """How a file's lines are split, and which cells are the word and its tag."""

    def __init__(self, path: Path, sample: list[str], config: LabelledData) -> None:
        self.path = path
        lines = [line for line in sample if line.strip() and not line.startswith(("#", "-DOCSTART-"))] or ["-"]
        self.has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        rows = [self._split(line) for line in lines]
        self.width = mode(map(len, rows))
        is_numbered = self.width > 2 and all(row[0].isdecimal() or _NO_WORD.fullmatch(row[0]) for row in rows)
        self.is_conllu = is_numbered and self.width == len(CONLLU_COLUMNS)
        self.word = self._chosen("text_field", config.text_field, ("text", *WORD_FIELDS), int(is_numbered))
        usual = CONLLU_COLUMNS.index("upos") if self.is_conllu else self.width - 1
        self.tag = self._chosen("label_field", config.label_field, ("label", "tags"), usual)

    def is_comment(self, number: int, line: str) -> bool:
        """Before a sentence's first word. A hashtag, or a # with its tag, is a word."""
        if number == 1 and _HEADER.fullmatch(line):
            return True
        if not line.startswith("#"):
            return False
        is_remark = line.startswith("# ") and len(self._split(line)) != self.width
        is_metadata = _METADATA.match(line) and not (self.has_tabs and "\t" in line)
        return self.is_conllu or is_remark or bool(is_metadata)

    def cells(self, number: int, line: str) -> list[str] | None:
        """None for a line that is no word."""
        cells = self._split(line)
        if len(cells) != self.width:
            problem = f"the line has {len(cells)} columns where the others have {self.width}"
            raise BadRecord(f"{self.path}, line {number}", f"{problem}; give each word its tag, on a line of its own")
        return None if self.is_conllu and _NO_WORD.fullmatch(cells[0]) else cells

    def sentence(self, rows: dict[int, list[str]], document: int) -> Record:
        sentence = Sentence(words=[cells[self.word] for cells in rows.values()])
        tags = [cells[self.tag] for cells in rows.values()]
        is_unfilled = self.is_conllu and CONLLU_COLUMNS[self.tag] in ("upos", "deprel") and set(tags) == {"_"}
        if self.tag != self.word and not is_unfilled:
            sentence["tags"] = tags
        sentence["document"] = document
        sentence.lines = tuple(rows)
        return Record(str(self.path), sentence.lines[0], sentence)

    def _split(self, line: str) -> list[str]:
        # Not at any white space: a no-break space may be a word.
        return [cell.strip(" ") for cell in re.split("\t+" if self.has_tabs else "[ \t]+", line.lstrip(" "))]

    def _chosen(self, setting: str, name: str | None, usual_names: tuple[str, ...], usual: int) -> int:
        if name is None or name in usual_names:
            return usual
        if self.is_conllu and name.lower() in CONLLU_COLUMNS:
            return CONLLU_COLUMNS.index(name.lower())
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        choices = ", ".join(CONLLU_COLUMNS) if self.is_conllu else f"a column's number, from 1 to {self.width}"
        raise UserError(f"{self.path} has no column '{name}'. Give --data.{setting} one of: {choices}.")
