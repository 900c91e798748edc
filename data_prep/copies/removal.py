"""Writes the finished shards again without their copies.

Copies are found last, once every document's hashes are on disk, so the tasks of an array never wait for each other.
"""

from collections import Counter
from typing import Any

import numpy as np

from data_prep.building.settings import Settings
from data_prep.building.workspace import Workspace
from data_prep.copies.search import KEPT, REASONS, read_rows, row_type
from data_prep.corpus import store


def remove_copies(
    workspace: Workspace, receipt: dict[str, Any], verdicts: np.ndarray, token_counts: np.ndarray, settings: Settings
) -> None:
    """Updates the receipt and the token counts, in memory only: after a kill, this starts from the same shards."""
    if not verdicts.any():
        return
    rows = read_rows(store.hashes_path(workspace.folder, receipt["hashes"]), row_type(settings))
    splits = np.concatenate([some["split"].copy() for some in rows])
    for index, split in enumerate(store.SPLITS):
        if not (is_kept := verdicts[splits == index] == KEPT).all():
            stem = workspace.stem(split, receipt["part"], receipt["number"])
            writer = store.ShardWriter(stem, token_counts.shape[1], separator=0)
            _copy(workspace, receipt["splits"][split], is_kept, writer)
            receipt["splits"][split] = writer.finish()
            token_counts[index] = writer.token_counts
    dropped = {REASONS[verdict]: int(count) for verdict, count in enumerate(np.bincount(verdicts)) if verdict and count}
    receipt["tally"]["dropped"] = Counter(receipt["tally"]["dropped"]) + Counter(dropped)


def _copy(workspace: Workspace, shard: dict[str, Any], is_kept: np.ndarray, writer: store.ShardWriter) -> None:
    stem = workspace.folder / store.SHARDS / shard["name"]
    for suffix, checksum in store.shard_hashes(shard).items():  # or damage would get a new, valid checksum
        store.verify_file(stem.with_suffix(f".{suffix}"), checksum)
    ends = np.fromfile(stem.with_suffix(".ends"), store.ENDS_DTYPE).astype(np.int64)
    lengths = np.diff(ends, prepend=0)
    origins = np.fromfile(stem.with_suffix(".origins"), store.ORIGINS_DTYPE)
    cuts = np.flatnonzero(np.diff(ends // store.WRITE_IDS)) + 1
    with stem.with_suffix(".ids").open("rb") as file:
        for sizes, kept, places in zip(*(np.split(each, cuts) for each in (lengths, is_kept, origins)), strict=True):
            ids = np.fromfile(file, writer.dtype, sizes.sum())
            writer.add_framed(ids[np.repeat(kept, sizes)], sizes[kept], places[kept])
