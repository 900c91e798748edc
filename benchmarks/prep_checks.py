"""What checking shards adds to reading a block: `prep_checks.py`. Divide it by the time that training spends on one."""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from data_prep.corpus import blocks, store

SHARDS = 300
SHARD_TOKENS = 500_000
BLOCK_SIZE = 512
READS = 20_000


def write_shards(folder):
    (folder / store.SHARDS).mkdir()
    ids = np.random.default_rng(0).integers(5, 30_000, SHARD_TOKENS, np.uint32)
    for number in range(SHARDS):
        writer = store.ShardWriter(folder / store.SHARDS / f"train-{number}", 30_000, 3)
        writer.add(ids, np.full(1000, SHARD_TOKENS // 1000))
        yield writer.finish()


def measure(label, folder, shards):
    """Random reads, as a new process makes them. The checks are timed by themselves, or noise would hide them."""
    spent = 0.0

    def timed(function):
        def run(*arguments):
            nonlocal spent
            began = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - began
            return result

        return run

    stream = blocks.Stream(folder, shards, "<u2")
    stream._looks_intact = timed(stream._looks_intact)
    data = blocks.Blocks(stream, BLOCK_SIZE, store.Framing(2, 3, 3))
    blocks._checksums.cache_clear()
    with patch.object(store, "verify_file", timed(store.verify_file)):
        for index in np.random.default_rng(0).integers(len(data), size=READS).tolist():
            data[index]
    print(f"{label}: {spent:.2f} s in checks, {spent / READS * 1e6:.1f} microseconds a block")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = list(write_shards(folder))
        measure("with .sums", folder, shards)
        for path in folder.glob("shards/*.sums"):
            path.unlink()
        measure("without, hashed whole", folder, shards)
        with patch.object(blocks, "HASH_WHOLE_BYTES", 0):
            measure("without, searched for zeros", folder, shards)
