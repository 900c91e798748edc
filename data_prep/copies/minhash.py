"""Near-copies: texts whose sets of five-word runs overlap, as their MinHash signatures estimate it."""

from collections.abc import Sequence

import numpy as np
import xxhash

from data_prep.copies.words import Words, batched, mixed

THRESHOLD = 0.8  # the usual one: the runs that two texts share, over the runs in either
RUN_WORDS = 5
SLOTS = 128
SLOT_DTYPE = "<u2"  # two slots then agree by chance once in 65,536, which changes no estimate
SEED = 1


def version() -> list[int]:
    """Return our version and the library's. Signatures of different versions cannot be compared."""
    from rensa import RMinHash

    return [1, RMinHash.ALGORITHM_VERSION]


def near_copies(texts: Sequence[str], among: Sequence[str], threshold: float = THRESHOLD) -> np.ndarray:
    """Tell for each of `texts` whether `among` holds a copy or near-copy of it."""
    is_copy = np.zeros(len(texts), bool)
    if not len(among):
        return is_copy
    ours = signatures(texts)
    theirs = signatures(among)
    for keys, other_keys in zip(band_keys(ours, threshold), band_keys(theirs, threshold), strict=True):
        order = other_keys.argsort(kind="stable")
        other_keys = other_keys[order]
        for place in (other_keys.searchsorted(keys), other_keys.searchsorted(keys, side="right") - 1):
            is_copy |= are_similar(ours, theirs[order.take(place, mode="clip")], threshold)
    return is_copy


def signatures(texts: Sequence[str]) -> np.ndarray:
    """Return a row of MinHash values for each text."""
    return np.concatenate([np.empty((0, SLOTS), SLOT_DTYPE), *map(_signatures, batched(texts))])


def _signatures(texts: Sequence[str]) -> np.ndarray:
    from rensa import RMinHash  # here, so that reading a corpus does not load it

    words = Words(texts)
    starts, stops = words.runs(RUN_WORDS)
    hashes = mixed(words.hash(starts, stops))
    bounds = starts.searchsorted(words.bounds)
    # A text without words, such as a row of emoji, is a copy only of itself.
    wordless = np.flatnonzero(np.diff(bounds) == 0)
    if wordless.size:
        own = [xxhash.xxh3_64_intdigest(texts[index].encode("utf-8", "surrogatepass")) for index in wordless.tolist()]
        hashes = np.insert(hashes, bounds[wordless], np.array(own, np.uint64))
        bounds += wordless.searchsorted(np.arange(len(bounds)))
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(hashes, bounds.astype(np.uint64), SLOTS, SEED)
    return np.array(matrix.to_rows(), np.uint32).astype(SLOT_DTYPE)


def are_similar(first: np.ndarray, second: np.ndarray, threshold: float) -> np.ndarray:
    return np.count_nonzero(first == second, axis=1) >= threshold * SLOTS


def band_keys(signatures: np.ndarray, threshold: float) -> np.ndarray:
    """Return a row of keys for each band of slots. Only texts that share a key are worth comparing."""
    # The widest bands in one of which nine in ten pairs at the threshold still agree.
    width = max(width for width in range(1, SLOTS + 1) if (1 - threshold**width) ** (SLOTS // width) <= 0.1)
    count = SLOTS // width
    keys = np.zeros((len(signatures), count), np.uint64)
    for slot in range(width):
        keys = mixed(keys + signatures[:, slot * count : (slot + 1) * count])
    return keys.T


def group_near_copies(texts: Sequence[str], together: Sequence[tuple[int, int]] = ()) -> np.ndarray:
    """Return for each text the index of the first that it is linked to, through near-copies and `together`."""
    found = signatures(texts)
    links = [np.array(together, dtype=np.int64).reshape(-1, 2)]
    for keys in band_keys(found, THRESHOLD):
        order = keys.argsort(kind="stable")
        pairs = np.column_stack([order[:-1], order[1:]])[np.diff(keys[order]) == 0]
        links.append(pairs[are_similar(found[pairs[:, 0]], found[pairs[:, 1]], THRESHOLD)])
    return first_linked(len(texts), np.concatenate(links))


def first_linked(count: int, links: np.ndarray) -> np.ndarray:
    """Return for each of `count` items the lowest that these pairs of items connect it to."""
    first = np.arange(count)
    while len(links):
        np.minimum.at(first, links.max(axis=1), links.min(axis=1))
        while not np.array_equal(first, first[first]):
            first = first[first]
        links = first[links]
        links = links[links[:, 0] != links[:, 1]]
    return first
