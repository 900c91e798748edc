"""One input file: which format it has, and which reader that takes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.errors import UserError
from data_prep.sources import columnar, json_files, plain_text, tables
from data_prep.sources.compression import SUFFIXES, first_bytes
from data_prep.sources.decoding import BOM, evident_encoding, is_binary
from data_prep.sources.record import Advance, ReadOptions, Record

_EXTENSIONS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jl"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_READERS = {
    "text": plain_text.read,
    "json": json_files.read,
    **dict.fromkeys(["csv", "tsv", "unquoted-tsv"], tables.read),
    **dict.fromkeys(["parquet", "arrow"], columnar.read),
}


@dataclass(frozen=True)
class InputFile:
    path: Path
    format: str
    size: int
    stamp: str  # changes when the file does

    @classmethod
    def at(cls, path: Path, format: str) -> "InputFile":
        status = path.stat()
        return cls(path, format, status.st_size, f"{path.resolve()} {format} {status.st_size} {status.st_mtime_ns}")

    def records(self, options: ReadOptions, advance: Advance) -> Iterator[Record]:
        return _READERS[self.format](self.path, replace(options, format=self.format), advance)


def format_by_extension(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in SUFFIXES else path
    return _EXTENSIONS.get(name.suffix.lower())


def format_by_content(path: Path, options: ReadOptions) -> str | None:
    """None for what cannot be read, such as an image or a zip file."""
    head = first_bytes(path)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if is_binary(head) or head.startswith((b"%PDF", b"PK\3\4")) or head[257:262] == b"ustar":
        return None
    text = head.decode(evident_encoding(head) or "utf-8", "ignore").lstrip(BOM)
    if re.match(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]', text):
        return "json"
    lines = [line + "\n" for line in re.split(r"\r\n?|\n", text)[: tables.SAMPLE_LINES]]
    layout = tables.find_layout(lines, replace(options, format="csv"))
    if layout and len(layout.header) > 1 and layout.fit >= (0.5 if layout.names_a_wanted_column else 0.95):
        looks_named = all(re.fullmatch(r"[\w.#-]*", name) for name in layout.header)
        if layout.names_a_wanted_column or (looks_named and len(lines) > 3):
            return "tsv" if layout.delimiter == "\t" else "csv"
    return "text"


def format_of(path: Path, options: ReadOptions) -> str:
    """For a file that the user named. Spreadsheets export tables as .txt, so naming a field looks inside those."""
    known = options.format or format_by_extension(path)
    if known and (known != "text" or options.format or not options.columns):
        return known
    if found := format_by_content(path, options):
        return found
    raise UserError(f"{path} is not text, JSON, CSV, TSV, Parquet or Arrow. Unpack or convert it first.")
