"""A split as one stream of ids, and blocks as a view of it."""

import mmap
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

import numpy as np

from data_prep.errors import UserError
from data_prep.store import ENDS_DTYPE, SHARDS, Framing


@lru_cache(maxsize=128)  # each map holds a file descriptor
def _mapped(path: str, dtype: str) -> np.ndarray:
    try:
        with Path(path).open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
    except FileNotFoundError:
        raise UserError(f"{path} is gone: the corpus was moved or replaced while in use.") from None


class Stream:
    """A split's shards end to end. It holds names only, so it pickles small and opens files when they are read."""

    def __init__(self, folder: Path, shards: list[dict[str, Any]], dtype: str) -> None:
        self._stems = [str(folder / SHARDS / shard["name"]) for shard in shards]
        self._dtype = dtype
        self._starts = [0, *accumulate(shard["tokens"] for shard in shards)]
        self._first_documents = [0, *accumulate(shard["documents"] for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def documents(self) -> Iterator[np.ndarray]:
        for stem in self._stems:
            ids, start = _mapped(stem + ".ids", self._dtype), 0
            for end in map(int, _mapped(stem + ".ends", ENDS_DTYPE)):
                yield ids[start : end - 1].astype(np.int64)
                start = end

    def copy_ids(self, start: int, into: np.ndarray) -> None:
        for shard, offset, piece in self._pieces(start, into):
            piece[:] = _mapped(self._stems[shard] + ".ids", self._dtype)[offset : offset + len(piece)]

    def copy_document_numbers(self, start: int, into: np.ndarray) -> None:
        for shard, offset, piece in self._pieces(start, into):
            ends = _mapped(self._stems[shard] + ".ends", ENDS_DTYPE)
            positions = np.arange(offset, offset + len(piece), dtype=ENDS_DTYPE)  # another dtype would copy `ends`
            piece[:] = ends.searchsorted(positions, side="right") + self._first_documents[shard]

    def _pieces(self, start: int, into: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Cuts `into` where the stretch that it stands for crosses from one shard to the next."""
        shard = bisect_right(self._starts, start) - 1
        while len(into):
            available = self._starts[shard + 1] - start
            yield shard, start - self._starts[shard], into[:available]
            into, start, shard = into[available:], start + available, shard + 1


class Blocks(Sequence[np.ndarray]):
    """Arrays of exactly `size` int64 ids, framing included. What is left at the end of the stream goes unused."""

    def __init__(self, stream: Stream, size: int, framing: Framing) -> None:
        if size <= framing.added:
            raise UserError(f"A block of {size} ids has no room for text. Use a block size above {framing.added}.")
        self._stream, self._size, self._framing = stream, size, framing
        self._stride = size - framing.added
        first = int(framing.opening is not None)
        self._body = slice(first, first + self._stride)

    def __len__(self) -> int:
        return len(self._stream) // self._stride

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | list[np.ndarray]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        block = np.empty(self._size, np.int64)
        self._stream.copy_ids(self._start(index), block[self._body])
        if self._framing.opening is not None:
            block[0] = self._framing.opening
        if self._framing.closing is not None:
            block[-1] = self._framing.closing
        return block

    def document_numbers(self, index: int) -> np.ndarray:
        """For each position, its document's number in the split. Opening and closing take their neighbour's."""
        numbers = np.empty(self._size, np.int64)
        body = numbers[self._body]
        self._stream.copy_document_numbers(self._start(index), body)
        numbers[0], numbers[-1] = body[0], body[-1]
        return numbers

    def _start(self, index: int) -> int:
        index, count = operator.index(index), len(self)
        if not -count <= index < count:
            raise IndexError(f"block {index} of {count}")
        return index % count * self._stride
