"""What every task needs to turn the records of labelled files into examples."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.sources import fields
from data_prep.sources.decoding import find_bad_character
from data_prep.sources.plain_text import PlainText
from data_prep.sources.record import BadRecord, Record
from pipeline.finetuning.settings import LabelledData

PLACES_SHOWN = 5
Label = str | float | tuple[str, ...]  # a class or a text to generate; a value; several classes, or a tag for each word
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True, slots=True)
class Example:
    texts: tuple[str, ...]  # one text, a pair, or the words to tag
    label: Any  # a `Label`, or None if there is none
    place: str
    group: str = ""  # by data.validation_group
    lines: tuple[int, ...] = ()  # of each word, in a file with one on each line

    @property
    def text(self) -> str:
        return " ".join(self.texts)

    @property
    def is_grouped_by_text(self) -> bool:
        texts = (*self.texts[:2], self.text) if self.group else ()
        return any(self.group == unicodedata.normalize("NFC", text).strip() for text in texts)


def refuse(faulty: Sequence[Example], problem: str, mend: str) -> None:
    """Name all examples with the same fault in one message, so that they can be mended in one go."""
    if faulty:
        first, *others = faulty
        places = "; ".join(example.place for example in others[:PLACES_SHOWN])
        more = f" Likewise {len(others):,} more: {places}{'; ...' * (len(others) > PLACES_SHOWN)}" if others else ""
        raise UserError(f"{first.place}: {problem}. {mend}, or remove the record.{more}")


def fingerprint(examples: Sequence[Example]) -> str:
    """Hash the content alone, so that a file may be moved or saved in another format."""
    digest = xxhash.xxh3_64()
    for example in examples:
        label = example.label if isinstance(example.label, str) else json.dumps(example.label)
        for part in (*example.texts, label):
            digest.update(part.encode() + b"\xff")
    return digest.hexdigest()


@contextmanager
def naming_our_flags() -> Iterator[None]:
    """Reword the readers' errors, which name the flags of `prep`."""
    try:
        yield
    except UserError as error:
        message = re.sub(r"--(format|encoding)\b", r"--data.\1", str(error))
        raise UserError(message.replace("--text-field", "--data.text_field")) from None


def text_fields(sample: list[Record], config: LabelledData, labels: Sequence[str], needs_labels: bool) -> list[str]:
    """Name the one text or two of the file that begins with `sample`. `labels` are the fields that hold labels."""
    source = sample[0].source
    if isinstance(sample[0].fields, PlainText):
        if not needs_labels and not config.pair_field:
            return ["text"]
        raise UserError(
            f"{source} reads as plain text, without a field '{labels[0] if needs_labels else config.pair_field}'. "
            "Give a table with a header row, or JSON Lines; data.format names the format. For CoNLL, set task=tokens."
        )
    required = [("label_field", name) for name in labels if needs_labels]
    for setting, name in [*required, ("text_field", config.text_field), ("pair_field", config.pair_field)]:
        if name:
            fields.require_field(sample, name, f"--data.{setting}")
    pair = [config.pair_field] if config.pair_field else []
    if config.text_field:
        return [config.text_field, *pair]
    taken = {fields.simplify(name) for name in (*labels, *pair)}
    free = [name for name in fields.field_names(sample) if fields.simplify(name) not in taken]
    rest = [replace(record, fields={name: fields.lookup(record.fields, name) for name in free}) for record in sample]
    found = fields.find_text_field(rest, "--data.text_field")
    if found != "text":
        log.info(f"{source}: the texts are taken from the field '{found}'.")
    return [found, *pair]


def is_missing(value: object) -> bool:
    return value is fields.MISSING or value is None or value != value


def spelling(value: object, record: Record, name: str) -> str:
    """Spell a label, or "" for none. The numbers 1 and 1.0 and the text "1" are one, since tools convert them."""
    if isinstance(value, list | Mapping):
        raise BadRecord(record.place, f"the field '{name}' holds several values where one is expected")
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = value.decode("utf-8", "blocktrain") if isinstance(value, bytes) else str(value)
    bad = find_bad_character(text)
    if bad:
        raise BadRecord(record.place, bad[1])
    return unicodedata.normalize("NFC", text).strip()


def items_in(value: object, separator: str) -> list[object]:
    """Split a list, or a cell that holds one: as JSON, as Python or numpy print it, or between separators."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    cell = value.strip()
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        if re.fullmatch(r"[\d\s,]*", cell[1:-1]):
            return re.findall(r"\d+", cell)
        if not _QUOTED.sub("", cell[1:-1]).strip(", \n"):
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(item) for item in _QUOTED.findall(cell)]
        if "," in separator:
            cell = cell[1:-1]
    return [item for item in re.split(separator, cell) if item.strip()]


def shown(label: str) -> str:
    """Quote a label for a message, unless it looks like a text rather than a name."""
    return f" '{label}'" if fields.is_name(label) and label.isprintable() else ""
