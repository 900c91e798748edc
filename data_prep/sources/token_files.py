"""Token ids in binary files: Megatron's, with its `.idx`; llm.c's and numpy's, with a header; and nanoGPT's."""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from data_prep.common.errors import UserError
from data_prep.sources.record import MAX_RECORD_CHARS, Advance, ReadOptions, Record

FIELD = "input_ids"
MAX_IDS = MAX_RECORD_CHARS // 4  # of a document; a longer one is cut
CHUNK_IDS = 1 << 18
MIN_IDS_FOR_WIDTH = 8
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats, in either order
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the header's 256 integers
_LLMC_HEADER_BYTES = 1024
_OTHER_FORMAT = re.compile(
    rb"PAR1|ARROW1|\xff{4}|PK\x03\x04|%PDF|\x1f\x8b\x08|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|\x93NUMPY|\x89HDF|LITPKDS|MMIDIDX"
)


def is_token_file(path: Path) -> bool:
    """Recognise a .bin file of ids. Those can pass for UTF-16, so ask this before the content is tried as text."""
    if path.suffix.lower() != ".bin":
        return False
    index = index_of(path)
    if index and _head(index).startswith(_INDEX_MAGIC):
        return True
    head = _head(path)
    controls = len(re.findall(rb"[\0-\x06\x0e-\x19]", head))
    return (
        not _OTHER_FORMAT.match(head) and not head.startswith((b"\xff\xfe", b"\xfe\xff")) and controls > len(head) / 50
    )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def index_of(path: Path) -> Path | None:
    index = path.with_suffix(".idx")
    return index if index.is_file() else None


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    if not options.vocab_size:
        raise UserError(f"{path} is not text. If it holds token ids, only `prep` can take it, as an input.")
    index = index_of(path) if options.format == "bin" else None
    try:
        with path.open("rb") as file:
            documents = _indexed(file, path, index, advance) if index else _flat(file, path, options, advance)
            for number, ids in enumerate(documents, 1):
                yield Record(str(path), number, {FIELD: ids}, unit="document")
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def _indexed(file: BinaryIO, path: Path, index: Path, advance: Advance) -> Iterator[np.ndarray]:
    """Read Megatron's format: a document is a run of sequences, which are its sentences or, more often, all of it."""
    damaged = UserError(f"{path} and {index.name} do not match, or one is cut off. Copy or write both again.")
    header = _head(index)[: _INDEX_HEADER.size]
    if not header.startswith(_INDEX_MAGIC + struct.pack("<Q", 1)):
        raise UserError(
            f"{index} is not an index in Megatron's mmap format. To read {path.name} without it, as ids with "
            "end-of-text tokens between documents, pass --format uint16 or uint32."
        )
    if len(header) < _INDEX_HEADER.size:
        raise damaged
    _, _, code, count, boundary_count = _INDEX_HEADER.unpack(header)
    if code not in _INDEX_TYPES:
        raise UserError(f"{index} says that {path.name} does not hold integers, so they are not token ids.")
    dtype = np.dtype(_INDEX_TYPES[code])
    table = np.asarray(np.memmap(index, mode="r"))[_INDEX_HEADER.size :]
    # A multimodal index has one more byte a sequence. fairseq's has the same magic and no boundaries.
    if len(table) - 8 * boundary_count not in (12 * count, 13 * count):
        raise damaged
    lengths = table[: 4 * count].view("<i4")
    offsets = table[4 * count : 12 * count].view("<i8")
    boundaries = table[12 * count : 12 * count + 8 * boundary_count].view("<i8")
    if lengths.sum(dtype=np.int64) * dtype.itemsize != path.stat().st_size:
        raise damaged
    if count and (not boundary_count or boundaries[0] != 0 or boundaries[-1] != count):
        raise UserError(f"{index} does not say where each document ends. Write it again, ending every document.")
    for first, last in pairwise(map(int, boundaries)):
        left = int(lengths[first:last].sum(dtype=np.int64))
        if not first <= last <= count or left < 0 or (left and offsets[first] != file.tell()):
            raise damaged
        for done in range(0, left or 1, MAX_IDS):
            data = file.read(min(left - done, MAX_IDS) * dtype.itemsize)
            advance(len(data))
            yield np.frombuffer(data, dtype)


def _flat(file: BinaryIO, path: Path, options: ReadOptions, advance: Advance) -> Iterator[np.ndarray]:
    """Yield the ids between end-of-text tokens, which some writers put after each document and others before."""
    head = _head(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype = _skip_numpy_header(file, path)
    elif _OTHER_FORMAT.match(head):
        raise UserError(f"{path} begins with another format's header. Save only its ids, as numpy's tofile does.")
    else:
        dtype = _skip_header(file, path) or _width(file, path, options)
    if (path.stat().st_size - file.tell()) % dtype.itemsize:
        raise UserError(f"{path} is cut off, or does not hold {dtype.name} token ids. Copy or write it again.")
    rest = np.empty(0, dtype)
    is_divided = options.document == "file"
    for data in iter(lambda: file.read(CHUNK_IDS * dtype.itemsize), b""):
        advance(len(data))
        ids = np.concatenate([rest, np.frombuffer(data, dtype, len(data) // dtype.itemsize)])
        stops = np.flatnonzero(np.isin(ids, options.boundaries)).tolist()
        is_divided |= bool(stops)
        if not is_divided and (len(ids) > MAX_IDS or file.tell() == path.stat().st_size):
            raise UserError(
                f"{path} has no separator in {len(ids):,} tokens. Name the token that ends its documents with "
                "--separator or, if it is one long text, pass --document file."
            )
        start = 0
        for stop in [*stops, len(ids)]:
            while stop - start > MAX_IDS:
                yield ids[start : start + MAX_IDS]
                start += MAX_IDS
            if stop == len(ids):
                rest = ids[start:]
            elif stop > start:
                yield ids[start:stop]
            start = stop + 1
    if len(rest):
        yield rest


def _skip_numpy_header(file: BinaryIO, path: Path) -> np.dtype:
    """Return the type of a .npy file's array, whatever --format says."""
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError:
        raise UserError(f"{path} is cut off, or does not hold an array of numbers. Copy or write it again.") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} of shape {array.shape}. Save the ids as one row of integers.")
    file.seek(array.offset)
    return array.dtype


def _skip_header(file: BinaryIO, path: Path) -> np.dtype | None:
    """Return the type that llm.c's header gives, if the file has one."""
    magic, _, count = struct.unpack("<3i", file.read(12).ljust(12, b"\0"))
    if magic not in _LLMC_TYPES:
        file.seek(0)
        return None
    dtype = np.dtype(_LLMC_TYPES[magic])
    if path.stat().st_size != _LLMC_HEADER_BYTES + count * dtype.itemsize:
        raise UserError(f"{path} does not hold the {count:,} tokens that its header gives. Copy or write it again.")
    file.seek(_LLMC_HEADER_BYTES)
    return dtype


def _width(file: BinaryIO, path: Path, options: ReadOptions) -> np.dtype:
    """Find the widest type in which the first ids are small: two narrow ids read as one make a huge number."""
    if options.format != "bin":
        return np.dtype(options.format).newbyteorder("<")
    head = file.read(CHUNK_IDS * 8)
    file.seek(0)
    # Above the vocabulary, so that ids of a larger tokenizer are refused as such and not read as twice as many.
    limit = max(options.vocab_size, 1 << 20) if options.vocab_size > 256 else options.vocab_size
    narrowest = np.dtype("<u2" if options.vocab_size <= 1 << 16 else "<u4")
    for dtype in map(np.dtype, ("<u8", "<u4")):
        ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        if dtype != narrowest and len(ids) and ids.max() < limit:
            if np.count_nonzero(ids) < MIN_IDS_FOR_WIDTH:
                raise UserError(f"{path} does not show how wide its ids are. Pass --format uint16 or uint32.")
            return dtype
    return narrowest
