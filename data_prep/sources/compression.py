"""A file's bytes in bounded chunks, decompressed according to its first bytes."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from io import BufferedReader
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from data_prep.sources.record import Advance

CHUNK_BYTES = 1 << 18
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def byte_chunks(path: Path, advance: Advance | None = None) -> Generator[bytes]:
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


def first_bytes(path: Path, count: int = 1 << 16) -> bytes:
    head = b""
    with closing(byte_chunks(path)) as chunks:
        while len(head) < count and (chunk := next(chunks, b"")):
            head += chunk
    return head[:count]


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


def _plain(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _streams(file: BufferedReader, decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Unlike bz2.open and lzma.open, which take a damaged second stream for the end of the file."""
    data = b""
    while data := data or file.read(CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # padding between streams
            continue
        stream = decompressor()
        yield stream.decompress(data, CHUNK_BYTES)
        while not stream.eof:
            data = b""
            if stream.needs_input and not (data := file.read(CHUNK_BYTES)):
                raise EOFError
            yield stream.decompress(data, CHUNK_BYTES)
        data = stream.unused_data


def _zstd_frames(file: BufferedReader) -> Iterator[bytes]:
    """Unlike zstandard.open, which takes a cut-off frame for the end of the file."""
    import zstandard

    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    step = 2048  # the output of a call cannot be limited, so its input is
    data = b""
    while data := data or file.read(step):
        frame = context.decompressobj()
        try:
            yield frame.decompress(data)
            while not frame.eof:
                if not (data := file.read(step)):
                    raise EOFError
                yield frame.decompress(data)
        except zstandard.ZstdError:
            raise EOFError from None
        data = frame.unused_data
