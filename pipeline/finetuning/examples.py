"""What every task needs to turn the records of labelled files into examples."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.sources import fields
from data_prep.sources.columnar import HubFile
from data_prep.sources.decoding import find_bad_character
from data_prep.sources.discovery import InputFile, Source
from data_prep.sources.plain_text import PlainText
from data_prep.sources.record import BadRecord, Record
from pipeline.finetuning.settings import LabelledData

PLACES_SHOWN = 5
Label = str | float | tuple[str, ...]  # a class or a text to generate; a value; several classes, or a tag for each word
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')
_ITEM = rf"({_QUOTED.pattern}|\d+)"
_NUMPY_ITEM = re.compile(rf"np\.\w+\({_ITEM}\)")
_TUPLE_OR_SET = re.compile(rf"set\(\)|[({{]({_ITEM}, )*({_ITEM},?)?[)}}]")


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
    def group_key(self) -> str:
        """What is equal for examples that stay on one side of a split."""
        return self.group or "\0".join(self.texts)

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


def class_names(source: Source) -> dict[str, list[str]]:
    """Find the columns that `datasets` stores as the numbers of a ClassLabel, or lists of them, with their names."""
    features = {}
    if isinstance(source, HubFile) and source.dataset.features:
        features = source.dataset.features.to_dict()
    elif isinstance(source, InputFile) and source.format in ("parquet", "arrow"):
        from pyarrow import ArrowException, ipc, parquet

        for schema_of in (parquet.read_schema, lambda file: ipc.open_stream(file).schema):
            with suppress(ArrowException, OSError, KeyError, TypeError, ValueError), source.path.open("rb") as file:
                features = json.loads(schema_of(file).metadata[b"huggingface"])["info"]["features"]
    items = {name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()}
    return {name: each["names"] for name, each in items.items() if each.get("_type") == "ClassLabel"}


def named(value: object, names: list[str]) -> object:
    """Replace a ClassLabel's numbers with their names. Any other number, such as -1, stands for no label."""
    if isinstance(value, list):
        return [named(item, names) for item in value]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None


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
    cell = _NUMPY_ITEM.sub(r"\1", value.strip())
    if _TUPLE_OR_SET.fullmatch(cell) and "," in cell + separator:  # "(12)" may be a word
        cell = f"[{cell.removeprefix('set')[1:-1]}]"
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


def meaning(label: str) -> tuple[float, str]:
    """Sort numbers by value and before words. The key is equal for 1 and 1.0, and for 'Spam.' and 'spam'."""
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    words = unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split()
    return (number, "") if math.isfinite(number) else (math.inf, " ".join(words))


def ordered_classes(labels: Iterable[str]) -> list[str]:
    return sorted(set(labels), key=lambda label: (meaning(label), label))


def shown(label: str) -> str:
    """Quote a label for a message, unless it looks like a text rather than a name."""
    return f" '{label}'" if fields.is_name(label) and label.isprintable() else ""
