"""Finds the copies among all documents of a corpus, from their hashes on disk. Memory holds a byte for each."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from data_prep.common.notices import progress
from data_prep.copies import minhash, sketches

KEPT, DUPLICATE, NEAR_DUPLICATE, IN_VALIDATION, IN_TRAINING = range(5)
REASONS = ("duplicate", "near duplicate", "also in validation", "also in training")  # for the verdicts after KEPT
SORT_KEYS = 1 << 19  # in memory at once
READ_ROWS = 1 << 13
_ENTRY = np.dtype([("key", "<u8"), ("document", "<i8")])


def row_type(threshold: float, has_sketch: bool) -> np.dtype:
    """Describe what a .hashes file holds for each document, in the order of reading."""
    signature = [("minhash", minhash.SLOT_DTYPE, minhash.SLOTS)] if threshold else []
    sketch = [("sketch", "<u2", sketches.SLOTS)] if has_sketch else []
    return np.dtype([("split", "u1"), ("hash", "<u8", 2), *signature, *sketch])


def find_copies(rows: "HashRows", threshold: float, within_a_split: bool, scratch: Path) -> np.ndarray:
    """Return a verdict for each document. With a threshold of 0, only exact copies count.

    A verdict depends only on earlier documents, dropped ones included. So appending changes none.
    """

    def keys(some: np.ndarray) -> list[np.ndarray]:
        return [some["hash"][:, 1], *(minhash.band_keys(some["minhash"], threshold) if threshold else ())]

    paths = _write_keys(rows, keys, scratch)
    verdicts = np.zeros(rows.count, np.uint8)
    with progress("Finding copies", 8 * rows.count * len(paths)) as advance:
        for band, path in enumerate(paths):
            if band:
                _mark_near(rows, path, verdicts, threshold)
            else:
                _mark_exact(rows, path, verdicts, within_a_split)
            advance(8 * rows.count)
    return verdicts


def regroup(rows: "HashRows", verdicts: np.ndarray, fixed: int, share: float, scratch: Path) -> np.ndarray:
    """Return each document's split, such that near-copies are on one side. The first `fixed` keep theirs.

    A group goes where its first document was drawn, so about `share` of the groups are held out. One that is larger
    than that share of the documents goes to training. One that is most of the corpus is a template, and stays as drawn.
    """
    pairs = np.empty(0, np.uint64)  # as one number each, so that those of several bands are compared once
    for path in _write_keys(rows, lambda some: sketches.band_keys(some["sketch"]), scratch):
        found = [pairs]
        for later, first, latest in _sharing_a_key(path, verdicts):
            found += [later.astype(np.uint64) * rows.count + earlier.astype(np.uint64) for earlier in (first, latest)]
        pairs = np.unique(np.concatenate(found))
    links = np.column_stack(np.divmod(pairs, max(1, rows.count))).astype(np.int64)
    chunks = np.array_split(links, len(links) // READ_ROWS + 1)
    links = np.concatenate([some[sketches.are_similar(*(rows.take(n)["sketch"] for n in some.T))] for some in chunks])
    members, links = np.unique(links.ravel(), return_inverse=True)
    groups = minhash.first_linked(len(members), links.reshape(-1, 2))
    sizes = np.bincount(groups)[groups]
    splits = rows.splits()
    is_in_training = np.bincount(groups, (members < fixed) & (splits[members] == 0))[groups] > 0
    is_small = (sizes <= share * rows.count) | (members[groups] < fixed)
    is_movable = (members >= fixed) & (2 * sizes <= rows.count)
    splits[members[is_movable]] = (splits[members[groups]] & is_small & ~is_in_training)[is_movable]
    return splits


def _mark_exact(rows: "HashRows", keys: Path, verdicts: np.ndarray, within_a_split: bool) -> None:
    for later, first, _ in _sharing_a_key(keys, verdicts):
        ours = rows.take(later)
        theirs = rows.take(first)
        is_copy = (ours["hash"] == theirs["hash"]).all(axis=1)
        if within_a_split:
            verdicts[later[is_copy]] = DUPLICATE
        else:
            is_copy &= ours["split"] != theirs["split"]
            verdicts[later[is_copy]] = np.where(theirs["split"][is_copy], IN_VALIDATION, IN_TRAINING)


def _mark_near(rows: "HashRows", keys: Path, verdicts: np.ndarray, threshold: float) -> None:
    """Compare with only the first and the latest of the same key, or documents from one template would cost n²."""
    for later, first, latest in _sharing_a_key(keys, verdicts):
        for earlier, is_new in ((latest, True), (first, first != latest)):
            is_open = is_new & (verdicts[later] == KEPT)
            ours = rows.take(later[is_open])
            theirs = rows.take(earlier[is_open])
            is_copy = minhash.are_similar(ours["minhash"], theirs["minhash"], threshold)
            verdicts[later[is_open][is_copy]] = NEAR_DUPLICATE


def read_rows(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        for data in iter(lambda: file.read(READ_ROWS * dtype.itemsize), b""):
            yield np.frombuffer(data, dtype)


class HashRows:
    """The files end to end. They are read and not mapped, so that they take no memory of this process."""

    def __init__(self, paths: list[Path], dtype: np.dtype) -> None:
        self._paths = paths
        self._dtype = dtype
        self.starts = np.array([0, *accumulate(path.stat().st_size // dtype.itemsize for path in paths)])
        self.count = int(self.starts[-1])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (rows for path in self._paths for rows in read_rows(path, self._dtype))

    def splits(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint8), *(some["split"].copy() for some in self)])

    def take(self, documents: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(documents, return_inverse=True)
        size = self._dtype.itemsize
        found = []
        for index, chosen in _grouped(wanted, self.starts.searchsorted(wanted, side="right") - 1):
            offsets = (chosen - self.starts[index]) * size
            with self._paths[index].open("rb", buffering=0) as file:
                found += [os.pread(file.fileno(), size, offset) for offset in offsets.tolist()]
        return np.frombuffer(b"".join(found), self._dtype)[places]


def _write_keys(rows: HashRows, keys_of: Callable[[np.ndarray], Iterable[np.ndarray]], scratch: Path) -> list[Path]:
    """Write a file for each of the keys that every document has."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    for some in rows:
        for band, keys in enumerate(keys_of(some)):
            _append(scratch / f"{band:03d}", keys)
    return sorted(scratch.iterdir())


def _sharing_a_key(path: Path, verdicts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the documents whose key occurred before, and the first and the latest earlier document with that key."""
    for entries in _piles(path, verdicts):
        keys = np.sort(entries["key"])  # many times faster than argsort, which then gets only the keys that repeat
        repeated = keys[1:][keys[1:] == keys[:-1]]
        if not len(repeated):
            continue
        entries = entries[repeated.take(repeated.searchsorted(entries["key"]), mode="clip") == entries["key"]]
        order = entries["key"].argsort(kind="stable")
        keys = entries["key"][order]
        documents = entries["document"][order]
        repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
        for start in range(0, len(repeats), READ_ROWS):
            later = repeats[start : start + READ_ROWS]
            yield documents[later], documents[keys.searchsorted(keys[later])], documents[later - 1]


def _piles(path: Path, verdicts: np.ndarray) -> Iterator[np.ndarray]:
    """Deal the keys into piles that fit in memory, equal keys into the same. Exact copies add nothing to a search."""
    count = len(verdicts) // SORT_KEYS + 1
    for start in range(0, len(verdicts), SORT_KEYS):
        keys = np.fromfile(path, "<u8", SORT_KEYS, offset=8 * start)
        wanted = np.flatnonzero(verdicts[start : start + SORT_KEYS] != DUPLICATE)
        entries = np.empty(len(wanted), _ENTRY)
        entries["key"] = keys[wanted]
        entries["document"] = wanted + start
        if count == 1:
            yield entries
            return
        for pile, some in _grouped(entries, (entries["key"] % count).astype(np.min_scalar_type(count))):
            _append(path.with_suffix(f".{pile}"), some)
    for pile_path in sorted(path.parent.glob(f"{path.name}.*")):
        yield np.fromfile(pile_path, _ENTRY)
        pile_path.unlink()


def _grouped(values: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = labels.argsort(kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return zip(found.tolist(), np.split(values[order], starts)[1:], strict=True)


def _append(path: Path, array: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(array.tobytes())
