"""A file -> bytes -> text -> lines, in bounded chunks.

A bad byte becomes a lone surrogate, so that only the record that uses it is refused.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from pathlib import Path

from data_prep.common.errors import UserError
from data_prep.sources.record import MAX_RECORD_CHARS, Advance

CHUNK_BYTES = 1 << 18
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
BAD_BYTE = "\udc80"
BOM = "\ufeff"
_CONTROLS = "\0-\x06\x0e-\x19"

codecs.register_error("blocktrain", lambda error: (BAD_BYTE, error.end))


def byte_chunks(path: Path, advance: Advance | None = None) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            unpack = _unpacker(file.peek(16))
            if unpack is _plain and path.suffix.lower() in SUFFIXES and path.stat().st_size < 16:
                raise EOFError
            position = 0
            for chunk in unpack(file):
                if advance:
                    advance(file.tell() - position)
                    position = file.tell()
                if chunk:
                    yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        raise UserError(f"{path} is a cut-off or damaged archive. Copy or download it again.") from None


def read_head(chunks: Iterator[bytes], count: int) -> bytes:
    """Join the first chunks, until they hold `count` bytes or more."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= count:
            break
    return head


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return _unpacker(file.read(16)) is not _plain


def _unpacker(head: bytes) -> Callable[[BufferedReader], Iterator[bytes]]:
    if head.startswith(b"\x1f\x8b"):
        return lambda file: _plain(gzip.GzipFile(fileobj=file))
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return lambda file: _streams(file, bz2.BZ2Decompressor)
    if head.startswith(b"\xfd7zXZ\0"):
        return lambda file: _streams(file, lzma.LZMADecompressor)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return _zstd_frames
    return _plain


def _plain(file: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _streams(file: BufferedReader, decompressor: type[bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> Iterator[bytes]:
    """Unpack every stream. bz2.open and lzma.open take a damaged second stream for the end of the file."""
    stream = None
    for data in _plain(file):
        while data or (stream and not stream.needs_input):
            if not stream:
                data = data.lstrip(b"\0")  # padding between streams
                if not data:
                    break
                stream = decompressor()
            yield stream.decompress(data, CHUNK_BYTES)
            data = b""
            if stream.eof:
                data = stream.unused_data
                stream = None
    if stream:
        raise EOFError


def _zstd_frames(file: BufferedReader) -> Iterator[bytes]:
    """Unpack every frame. zstandard.open takes a cut-off frame for the end of the file."""
    import zstandard

    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None
    for data in iter(lambda: file.read(2048), b""):  # the output of a call cannot be limited, so its input is
        while data:
            frame = frame or context.decompressobj()
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError:
                raise EOFError from None
            data = frame.unused_data
            if frame.eof:
                frame = None
    if frame:
        raise EOFError


def is_binary(head: bytes, encoding: str | None) -> bool:
    """Tell whether the first bytes, read as text, abound in characters that no text has."""
    name = json.detect_encoding(head)
    text = head[:4096].decode(encoding if encoding and name == "utf-8" else name, "ignore")
    # Any bytes pass for UTF-16 without a mark, but then a tenth of them fall in the private use area.
    odd = f"[{_CONTROLS}\ue000-\uf8ff]" if name.endswith(("-le", "-be")) else f"[{_CONTROLS}]"
    return len(re.findall(odd, text)) > max(2, len(text) / 50)


def text_chunks(path: Path, encoding: str | None, advance: Advance | None = None) -> Iterator[str]:
    """Yield the text, with every kind of line end as \\n. `encoding` is for files that are not evidently Unicode."""
    chunks = byte_chunks(path, advance)
    head = read_head(chunks, 4096)
    if is_binary(head, encoding):
        raise UserError(f"{path} holds binary data, not text. Unpack or convert it, or leave it out.")
    name: str = json.detect_encoding(head)
    if name == "utf-8" and encoding and not _shows_utf8(path):
        name = encoding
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
    """Yield lines without their ends. None stands for one over the limit, as soon as that is known."""
    line = ""
    size = 0
    for chunk in chunks:
        first, *rest = chunk.split("\n")
        if size <= MAX_RECORD_CHARS:
            line += first  # grows in place, where joining pieces would hold a long line twice
            size += len(first)
            if size > MAX_RECORD_CHARS:
                yield None
        if rest:
            if size <= MAX_RECORD_CHARS:
                yield line
            line = rest.pop()
            size = len(line)
            yield from rest
    if 0 < size <= MAX_RECORD_CHARS:
        yield line


def find_bad_character(text: str) -> tuple[int, str] | None:
    """Return the index of the first character that cannot be stored, and what is wrong with it."""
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
