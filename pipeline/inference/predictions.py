"""`finetune predict`: a chunk of rows at a time, from the input files through the model into one file."""

import csv
import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError
from data_prep.common.notices import log, progress
from data_prep.sources.discovery import InputFile
from data_prep.sources.record import Record
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.kind import Answer, Reader
from pipeline.inference.predictor import Predictor
from pipeline.runs import owned

CHUNK_ROWS = 1024
CHUNK_CHARS = 1 << 22
OURS = ("prediction", "score")
DIALECTS = {".csv": "excel", ".tsv": "excel-tab"}
NO_TEXT = "have no text, and so no prediction"
UNKNOWN_LABEL = "have a label that the model lacks, and count as mistakes"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def predict(predictor: Predictor, reader: Reader, inputs: list[str], out: Path) -> dict[str, float]:
    """Write `out`, which appears only once it is complete. Returns the metrics over the rows that have a label."""
    kind = predictor.kind
    sources = [source for name in inputs for source in reader.sources(name)]
    if out.exists() and any(isinstance(each, InputFile) and each.path.samefile(out) for each in sources):
        raise UserError(f"{out} is one of the inputs. Give another --out.")
    sizes = [source.size or 0 for source in sources]
    columns: dict[str, None] = {}
    parts = []
    count = 0
    odd_rows: Counter[str] = Counter()
    first_places: dict[str, str] = {}

    def note(oddity: str, place: str) -> None:
        odd_rows[oddity] += 1
        first_places.setdefault(oddity, place)

    with (
        owned.writing_file(out) as draft,
        # A table's columns are known only after the last row.
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", dir=out.parent) as lines,
        progress("Predicting", sum(sizes) if all(sizes) else None) as advance,
    ):
        read: list[int] = []  # the bar moves when rows are done, not when their bytes are read
        for chunk in _chunks(reader.rows(sources, read.append)):
            answers = iter(predictor([example for _, example in chunk if example.text.strip()]))
            labelled = []
            for record, example in chunk:
                answer = Answer(None)
                if not example.text.strip():
                    note(NO_TEXT, record.place)
                else:
                    answer = next(answers)
                    if example.label is not None:
                        labelled.append((example, answer))
                        if set(kind.classes_in(example)) - kind.numbers.keys():
                            note(UNKNOWN_LABEL, record.place)
                row = _row(record, answer)
                columns |= dict.fromkeys(name for name in row if name not in OURS)
                print(json.dumps(row, ensure_ascii=False), file=lines)
            if labelled:
                parts.append(kind.score(*zip(*labelled, strict=True)))
            count += len(chunk)
            advance(sum(read))
            read.clear()
        if not count:
            raise UserError(f"There are no rows in {', '.join(inputs)}.")

        lines.seek(0)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if out.suffix.lower() in DIALECTS:
                table = csv.writer(file, DIALECTS[out.suffix.lower()])
                header = [*columns, *OURS]
                table.writerow(map(_cell, header))
                table.writerows([_cell(row.get(name)) for name in header] for row in map(json.loads, lines))
            else:
                file.writelines(lines)

    scores = Scores.joined(parts) if parts else None
    log.info(f"{count:,} rows are in {out}." + (f" {len(scores.loss):,} of them have labels." if scores else ""))
    if predictor.truncated:
        log.info(f"{predictor.truncated:,} texts were truncated to {predictor.encoder.max_length} tokens.")
    for oddity, number in odd_rows.items():
        log.warning(f"{number:,} rows {oddity} (the first: {first_places[oddity]}).")
    metrics = scores.metrics() if scores else {}
    if odd_rows[UNKNOWN_LABEL]:
        del metrics["loss"]
    return metrics


def _chunks(rows: Iterable[tuple[Record, Example]]) -> Iterator[list[tuple[Record, Example]]]:
    chunk = []
    size = 0
    for record, example in rows:
        chunk.append((record, example))
        size += len(example.text)
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_CHARS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _row(record: Record, answer: Answer) -> dict[str, Any]:
    """Return the input's own fields, then ours. One of the same name as ours is kept under another."""
    row = dict(record.fields)
    for name in OURS:
        if name in row:
            free = name
            while free in row:
                free = f"input_{free}"
            row[free] = row.pop(name)
    return _as_json(row | {"prediction": answer.label, "score": answer.score})


def _as_json(value: object) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | None) else str(value)


def _cell(value: object) -> str:
    """Spell a value for a table. A spreadsheet would run a text that starts like a formula, but for an apostrophe."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
