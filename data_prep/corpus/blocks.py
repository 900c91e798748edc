"""A split as one stream of ids, and blocks as a view of it."""

import mmap
import operator
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import overload

import numpy as np
import xxhash

from data_prep.common.errors import UserError
from data_prep.corpus import store
from data_prep.corpus.store import CHUNK_BYTES, ENDS_DTYPE, ORIGINS_DTYPE, SHARDS, Framing, Shard

# Without .sums files, a split up to this size has each shard hashed whole when a process first reads it.
HASH_WHOLE_BYTES = 1 << 31
_ZEROED = bytes(512)


@lru_cache(maxsize=128)  # each map holds a file descriptor
def _mapped(path: str, dtype: str | np.dtype) -> np.ndarray:
    try:
        with Path(path).open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
    except FileNotFoundError:
        raise _gone(path) from None


def _gone(path: str) -> UserError:
    return UserError(f"{path} is gone: the corpus was moved or replaced while in use.")


@lru_cache(maxsize=1024)  # a run draws from hundreds of shards at once
def _checksums(stem: str) -> bytes:
    try:
        return Path(stem + ".sums").read_bytes()
    except FileNotFoundError:
        return b""


class Stream:
    """A split's shards end to end, checked as they are read. It holds names only, so it pickles small."""

    def __init__(self, folder: Path, shards: list[Shard], dtype: str) -> None:
        self._stems = [str(folder / SHARDS / shard.name) for shard in shards]
        self._hashes = [shard.checksums for shard in shards]
        self._dtype = dtype
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._first_documents = [0, *accumulate(shard.documents for shard in shards)]
        self._verified: set[str] = set()

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def document_count(self) -> int:
        return self._first_documents[-1]

    def document(self, number: int, skip: int = 0, limit: int = sys.maxsize) -> np.ndarray:
        """Return a document without the separator and the first `skip` ids, and cut after `limit`."""
        shard, index = self._locate(number)
        ends = self._verified_array(shard, "ends", ENDS_DTYPE)
        start = (int(ends[index - 1]) if index else 0) + skip
        ids = np.empty(min(limit, int(ends[index]) - 1 - start), np.int64)
        self.copy_ids(self._starts[shard] + start, ids)
        return ids

    def origin(self, number: int) -> tuple[int, int, int] | None:
        """Return the number of the document's input, its line or row there, and the records before it on that line."""
        shard, index = self._locate(number)
        origins = self._origins(shard)
        return None if origins is None else origins[index].item()

    def sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield for each shard its documents' lengths as stored, and their origins."""
        for shard in range(len(self._stems)):
            ends = self._verified_array(shard, "ends", ENDS_DTYPE)
            yield np.diff(ends.astype(np.int64), prepend=0), self._origins(shard)

    def chunks(self, size: int, every: int) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
        """Yield one in `every` chunks of ids, unchecked, with its first document's number and its documents' bounds."""
        lengths = enumerate(np.diff(self._starts))
        pieces = ((shard, start) for shard, length in lengths for start in range(0, length, size))
        for shard, starts in groupby(islice(pieces, 0, None, every), operator.itemgetter(0)):
            # Read and not mapped, so that what has been passed takes no memory.
            bounds = np.insert(np.fromfile(self._stems[shard] + ".ends", "<i8"), 0, 0)
            for _, start in starts:
                offset = start * np.dtype(self._dtype).itemsize
                ids = np.fromfile(self._stems[shard] + ".ids", self._dtype, size, offset=offset)
                first, last = bounds.searchsorted([start, start + len(ids) - 1], side="right").tolist()
                yield ids, self._first_documents[shard] + first - 1, bounds[first - 1 : last + 1] - start

    def documents(self, skip: int = 0) -> Iterator[np.ndarray]:
        """Yield each document without the separator and its first `skip` ids."""
        for shard in range(len(self._stems)):
            ids = self._verified_array(shard, "ids", self._dtype)
            start = 0
            for end in map(int, self._verified_array(shard, "ends", ENDS_DTYPE)):
                yield ids[start + skip : end - 1].astype(np.int64)
                start = end

    def copy_ids(self, start: int, into: np.ndarray) -> None:
        for shard, offset, piece in self._pieces(start, into):
            stop = offset + len(piece)
            ids = _mapped(self._stems[shard] + ".ids", self._dtype)
            if not self._looks_intact(shard, ids, offset, stop):
                ids = self._verified_array(shard, "ids", self._dtype)
            piece[:] = ids[offset:stop]

    def copy_document_numbers(self, start: int, into: np.ndarray) -> None:
        for shard, offset, piece in self._pieces(start, into):
            ends = self._verified_array(shard, "ends", ENDS_DTYPE)
            positions = np.arange(offset, offset + len(piece), dtype=ENDS_DTYPE)  # another dtype would copy `ends`
            piece[:] = ends.searchsorted(positions, side="right") + self._first_documents[shard]

    def _locate(self, number: int) -> tuple[int, int]:
        if not 0 <= number < self.document_count:
            raise IndexError(f"document {number} of {self.document_count}")
        shard = bisect_right(self._first_documents, number) - 1
        return shard, number - self._first_documents[shard]

    def _origins(self, shard: int) -> np.ndarray | None:
        return self._verified_array(shard, "origins", ORIGINS_DTYPE) if "origins" in self._hashes[shard] else None

    def _looks_intact(self, shard: int, ids: np.ndarray, start: int, stop: int) -> bool:
        """Judge only the chunks around these ids: every rank hashing whole shards would read far more than it uses."""
        sums = _checksums(self._stems[shard])
        if not sums and len(self) * ids.itemsize <= HASH_WHOLE_BYTES:
            return False
        size = CHUNK_BYTES // ids.itemsize
        for number in range(start // size, (stop - 1) // size + 1):
            chunk = ids[number * size : (number + 1) * size]
            if sums and xxhash.xxh3_64_digest(chunk.data) != sums[number * 8 : number * 8 + 8]:
                return False
            if not sums and _ZEROED in chunk.tobytes():
                return False
        return True

    def _verified_array(self, shard: int, kind: str, dtype: str | np.dtype) -> np.ndarray:
        path = f"{self._stems[shard]}.{kind}"
        if path not in self._verified:
            try:
                store.verify_file(Path(path), self._hashes[shard][kind])
            except FileNotFoundError:
                raise _gone(path) from None
            _mapped.cache_clear()  # it may hold a damaged file that has since been replaced
            self._verified.add(path)
        return _mapped(path, dtype)

    def _pieces(self, start: int, into: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
        """Cut `into` where the ids that it stands for cross from one shard to the next."""
        shard = bisect_right(self._starts, start) - 1
        pieces = []
        while self._starts[shard + 1] - start < len(into):
            available = self._starts[shard + 1] - start
            pieces.append((shard, start - self._starts[shard], into[:available]))
            into = into[available:]
            start += available
            shard += 1
        return [*pieces, (shard, start - self._starts[shard], into)]


class Blocks(Sequence[np.ndarray]):
    """Arrays of exactly `size` int64 ids, framing included. What is left at the end of the stream goes unused."""

    def __init__(self, stream: Stream, size: int, framing: Framing) -> None:
        if size <= framing.added:
            raise UserError(f"A block of {size} ids has no room for text. Use a block size above {framing.added}.")
        self._stream = stream
        self._size = size
        self._framing = framing
        self._stride = size - framing.added
        self._count = len(stream) // self._stride
        first = int(framing.opening is not None)
        self._body = slice(first, first + self._stride)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | list[np.ndarray]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self.stacked([index])[0]

    def stacked(self, indices: Sequence[int]) -> np.ndarray:
        """Return these blocks as the rows of one array."""
        blocks = np.empty((len(indices), self._size), np.int64)
        for index, body in zip(indices, blocks[:, self._body], strict=True):
            self._stream.copy_ids(self._start(index), body)
        if self._framing.opening is not None:
            blocks[:, 0] = self._framing.opening
        if self._framing.closing is not None:
            blocks[:, -1] = self._framing.closing
        return blocks

    def document_numbers(self, index: int) -> np.ndarray:
        """Return the number of each position's document. Opening and closing take their neighbour's."""
        numbers = np.empty(self._size, np.int64)
        body = numbers[self._body]
        self._stream.copy_document_numbers(self._start(index), body)
        numbers[0] = body[0]
        numbers[-1] = body[-1]
        return numbers

    def _start(self, index: int) -> int:
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"block {index} of {self._count}")
        return index % self._count * self._stride
