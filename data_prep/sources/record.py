"""What every reader takes and yields."""

import codecs
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from data_prep.common.errors import UserError

MAX_RECORD_CHARS = 32_000_000
SAMPLE_RECORDS = 50  # at the start of a file, by which its fields are chosen
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARS:,} characters; split it"
TOKEN_FORMATS = ("bin", "uint16", "uint32")  # the last two are flat files whose width the user names
DELIMITERS = {  # that each format of table may have
    "csv": ",;\t|",
    "tsv": "\t,;|",
    "comma-csv": ",",
    "semicolon-csv": ";",
    "pipe-csv": "|",
    "unquoted-tsv": "\t",
    "quoted-tsv": "\t",
}
FORMATS = ("text", "json", *DELIMITERS, "conllu", "parquet", "arrow", *TOKEN_FORMATS)
TEXT_UNITS = ("passage", "file", "paragraph", "line")

Advance = Callable[[int], None]  # told how many bytes of the file on disk were just consumed


@dataclass(slots=True)
class Record:
    """One row, object or stretch of plain text. An unreadable one has a `problem` and no fields."""

    source: str
    number: int
    fields: Mapping[str, Any]
    problem: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


class TableRow(dict[str, str]):
    """The fields of a row under a header. Their names are not corpus text, however long they are."""


class BadRecord(UserError):
    """A fault in one record, after which reading can go on."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}.")


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    encoding: str | None = None
    document: str = "passage"
    columns: tuple[str, ...] = ()  # fields that the caller will ask for: they help to find a table's header
    vocab_size: int = 0  # of the tokenizer, if the caller takes token ids
    boundaries: tuple[int, ...] = ()  # the ids that stand between the documents of a flat file
    all_splits: bool = False  # whether a folder's test and validation files are read too

    def __post_init__(self) -> None:
        require_choice("--format", self.format, FORMATS)
        require_choice("--document", self.document, TEXT_UNITS)
        try:
            codecs.decode(b"", self.encoding or "utf-8").encode()
        except (LookupError, AttributeError):
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1252 or gb18030.") from None


def require_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} cannot be '{value}'. Choose from: {', '.join(choices)}.")
