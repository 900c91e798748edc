"""Bytes to text and lines. A bad byte becomes a lone surrogate, so that only the record that uses it is refused."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_prep.errors import UserError
from data_prep.sources.compression import byte_chunks
from data_prep.sources.record import MAX_RECORD_CHARS, Advance

BAD_BYTE = "\udc80"
BOM = "\ufeff"
_MARKED = [  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
]

codecs.register_error("blocktrain", lambda error: (BAD_BYTE, error.end))


def evident_encoding(head: bytes) -> str | None:
    """From a byte-order mark, or from the zero bytes that UTF-16 puts beside ASCII characters."""
    for mark, name in _MARKED:
        if head.startswith(mark):
            return name
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(min(len(head), 4096) / 40, 4 * min(even, odd), 1):
        name = "utf-16-le" if odd > even else "utf-16-be"
        if not _has_controls(head[:4096].decode(name, "ignore")):
            return name
    return None


def is_binary(head: bytes) -> bool:
    return evident_encoding(head) is None and _has_controls(head[:4096].decode("latin-1"))


def _has_controls(text: str) -> bool:
    return len(re.findall("[\0-\x06\x0e-\x19]", text)) > max(2, len(text) / 50)


def text_chunks(path: Path, encoding: str | None, advance: Advance | None = None) -> Iterator[str]:
    """The text with every kind of line end as \\n. `encoding` is for files that are not evidently Unicode."""
    chunks = byte_chunks(path, advance)
    head = b""
    while len(head) < 4096 and (chunk := next(chunks, b"")):
        head += chunk
    if is_binary(head):
        raise UserError(f"{path} holds binary data, not text. Unpack or convert it, or leave it out.")
    name = evident_encoding(head) or (encoding if encoding and not _shows_utf8(path) else "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)("blocktrain"), translate=True)
    try:
        yield decoder.decode(head).lstrip(BOM)
    except UnicodeError:  # "utf-16" and "utf-32" insist on a mark
        raise UserError(f"{path} is not in the encoding {name}. Check --encoding.") from None
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def _shows_utf8(path: Path) -> bool:
    """Text in a legacy encoding is almost never valid UTF-8, so one folder may hold both kinds of file."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        return any(not decoder.decode(chunk).isascii() for chunk in byte_chunks(path))
    except UnicodeDecodeError:
        return False


def split_lines(chunks: Iterable[str]) -> Iterator[str | None]:
    """Lines without their ends. None stands for one over the limit, as soon as that is known."""
    pieces: list[str] = []
    size = 0
    for chunk in chunks:
        first, *lines = chunk.split("\n")
        if size <= MAX_RECORD_CHARS:
            pieces.append(first)
            size += len(first)
            if size > MAX_RECORD_CHARS:
                yield None
        if lines:
            if size <= MAX_RECORD_CHARS:
                yield "".join(pieces)
            pieces = [lines.pop()]
            size = len(pieces[0])
            yield from lines
    if 0 < size <= MAX_RECORD_CHARS:
        yield "".join(pieces)


def find_bad_character(text: str) -> tuple[int, str] | None:
    """The index of the first character that cannot be stored, and what is wrong with it."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if text[error.start] != BAD_BYTE:
            return error.start, "the text holds half of a surrogate pair, which is not Unicode; mend or remove it"
        return error.start, (
            "a byte is not valid in the file's encoding (UTF-8 unless marked or named); "
            "if it was saved in another, name that, as in --encoding cp1252"
        )
    return None
