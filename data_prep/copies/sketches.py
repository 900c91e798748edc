"""Small MinHash signatures of token ids, cheap enough to take of every document."""

from itertools import pairwise

import numpy as np

VERSION = 1
RUN = 4  # ids, whose last 16 bits fill one 64-bit number
SLOTS = 24  # of 16 bits each, so that four make a band's key
MIN_AGREEING = 16  # slots; about 95% of the pairs that share 0.8 of their runs are found, and 5% at 0.5
CHUNK_IDS = 1 << 16  # at a time, so that the arrays stay in the processor's cache
_EMPTY = (1 << 32) - 1
_MULTIPLIERS = np.array([pow(0x2C9277B5, slot + 1, 1 << 32) for slot in range(SLOTS)], np.uint32)


def sketch(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return a row for each of the documents that `ids` holds end to end. None may be empty."""
    stops = np.cumsum(lengths)
    starts = stops - lengths
    rows = np.empty((len(lengths), SLOTS), "<u2")
    firsts = np.flatnonzero(np.diff(starts // CHUNK_IDS, prepend=-1)).tolist()
    for first, last in pairwise([*firsts, len(lengths)]):
        sizes = lengths[first:last]
        hashes = _hash_runs(ids[starts[first] : stops[last - 1]], sizes)
        # One pass: the top bits of a hash choose its slot, which keeps the least.
        least = np.full((len(sizes), SLOTS), _EMPTY, np.uint32)
        places = np.repeat(np.arange(len(sizes)) * SLOTS, sizes)
        places += (hashes >> 8) * SLOTS >> 24
        np.minimum.at(least.ravel(), places, hashes)
        # A short document leaves slots empty. Each of those takes the least of all its runs, in an order of its own.
        is_short = (least == _EMPTY).any(axis=1)
        if is_short.any():
            hashes = hashes[np.repeat(is_short, sizes)]
            begins = np.cumsum(sizes[is_short]) - sizes[is_short]
            others = np.column_stack([np.minimum.reduceat(hashes * each, begins) for each in _MULTIPLIERS])
            least[is_short] = np.where(least[is_short] == _EMPTY, others, least[is_short])
        rows[first:last] = least
    return rows


def _hash_runs(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Hash the run that starts at each id. Where no whole run starts, the document's first stands in."""
    ends = np.cumsum(lengths)
    begins = ends - lengths
    padded = np.zeros(len(ids) + RUN - 1, "<u2")
    padded[: len(ids)] = ids
    runs = np.ndarray(len(ids), "<u8", padded.data, strides=(2,)).copy()
    beyond = (16 * np.maximum(0, RUN - lengths)).astype(np.uint64)  # bits, past the end of a very short document
    heads = runs[begins] << beyond >> beyond
    for offset in range(1, RUN):
        runs[np.maximum(begins, ends - offset)] = heads
    runs *= np.uint64(0x9E3779B97F4A7C15)
    return runs.view("<u4")[1::2].copy()


def band_keys(sketches: np.ndarray) -> np.ndarray:
    """Return a row of keys for each band of slots. Only documents that share a key are worth comparing."""
    return np.ascontiguousarray(sketches).view("<u8").T


def are_similar(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.count_nonzero(first == second, axis=1) >= MIN_AGREEING
