"""`finetune predict`: a stretch of rows at a time, from the input files through the model into one file."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import log, progress
from data_prep.sources.discovery import InputFile
from data_prep.sources.record import Record
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.kind import Answer, Reader
from pipeline.inference.predictor import Predictor

STRETCH_ROWS = 1024
STRETCH_CHARS = 1 << 22
OURS = ("prediction", "score")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass
class Tally:
    """Rows of one kind."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count += 1
        self.first = self.first or place

    def warn(self, what: str) -> None:
        if self.count:
            log.warning(f"{self.count:,} rows {what} (the first: {self.first}).")


def predict(predictor: Predictor, reader: Reader, inputs: list[str], out: Path) -> dict[str, float]:
    """The metrics over the rows that have a label. `out` appears only once it is complete."""
    kind = predictor.kind
    sources = [source for name in inputs for source in reader.sources(name)]
    if out.exists() and any(isinstance(each, InputFile) and each.path.samefile(out) for each in sources):
        raise UserError(f"{out} is one of the inputs. Give another --out.")
    sizes = [source.size or 0 for source in sources]
    parts = []
    empty = Tally()
    unknown = Tally()
    count = 0
    draft = durable.unfinished(out)
    try:
        with durable.writing(out), progress("Predicting", sum(sizes) if all(sizes) else None) as advance:
            out.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                writer = _Table(file, out) if out.suffix.lower() in (".csv", ".tsv") else _JsonLines(file)
                read: list[int] = []  # the bar moves when rows are done, not when their bytes are read
                for stretch in _stretches(reader.rows(sources, read.append)):
                    examples = [example for _, example in stretch if example.text.strip()]
                    answers = predictor(examples)
                    writer.write(list(_rows(stretch, iter(answers), empty)))
                    if labelled := [pair for pair in zip(examples, answers, strict=True) if pair[0].label is not None]:
                        parts.append(kind.score(*zip(*labelled, strict=True)))
                    for example, _ in labelled:
                        if not kind.numbers.keys() >= set(kind.classes_in(example)):
                            unknown.add(example.place)
                    count += len(stretch)
                    advance(sum(read))
                    read.clear()
            if not count:
                raise UserError(f"There are no rows in {', '.join(inputs)}.")
            durable.commit(out)
    finally:
        if draft.exists():
            draft.unlink()

    scores = Scores.joined(parts) if parts else None
    log.info(f"{count:,} rows are in {out}." + (f" {len(scores.loss):,} of them have labels." if scores else ""))
    if predictor.truncated:
        log.info(f"{predictor.truncated:,} texts were truncated to {predictor.encoder.max_length} tokens.")
    empty.warn("have no text, and so no prediction")
    unknown.warn("have a label that the model lacks, and count as mistakes")
    writer.left_out.warn("have fields that the first rows lack, and that only JSON Lines would keep")
    metrics = scores.metrics() if scores else {}
    return {name: value for name, value in metrics.items() if name != "loss" or not unknown.count}


def _stretches(rows: Iterable[tuple[Record, Example]]) -> Iterator[list[tuple[Record, Example]]]:
    stretch = []
    size = 0
    for row in rows:
        stretch.append(row)
        size += len(row[1].text)
        if len(stretch) == STRETCH_ROWS or size >= STRETCH_CHARS:
            yield stretch
            stretch = []
            size = 0
    if stretch:
        yield stretch


def _rows(
    stretch: list[tuple[Record, Example]], answers: Iterator[Answer], empty: Tally
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each input's own fields, then ours. One of the same name as ours is kept under another."""
    for record, example in stretch:
        if not (has_text := bool(example.text.strip())):
            empty.add(record.place)
        answer = next(answers) if has_text else Answer(None)
        row = dict(record.fields)
        for name in OURS:
            if name in row:
                free = name
                while free in row:
                    free = f"input_{free}"
                row[free] = row.pop(name)
        yield record.place, _as_json(row | {"prediction": answer.label, "score": answer.score})


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | None) else str(value)


class _JsonLines:
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.left_out = Tally()

    def write(self, rows: list[tuple[str, dict[str, Any]]]) -> None:
        self.file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for _, row in rows)


class _Table:
    def __init__(self, file: TextIO, out: Path) -> None:
        self.writer = csv.writer(file, "excel-tab" if out.suffix.lower() == ".tsv" else "excel")
        self.columns: list[str] = []
        self.left_out = Tally()

    def write(self, rows: list[tuple[str, dict[str, Any]]]) -> None:
        if not self.columns:
            self.columns = [*dict.fromkeys(name for _, row in rows for name in row if name not in OURS), *OURS]
            self.writer.writerow(map(_cell, self.columns))
        for place, row in rows:
            self.writer.writerow(_cell(row.get(name)) for name in self.columns)
            if row.keys() - self.columns:
                self.left_out.add(place)


def _cell(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula. Behind an apostrophe it stays text."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
