"""How much of the validation split has a near-copy in training, at little cost beside tokenizing.

One pass over the training ids finds the documents that share many runs of four ids with one of a sample of validation
documents. Only those are decoded and compared by their words.
"""

from collections.abc import Callable, Iterator

import numpy as np

from data_prep.copies.minhash import near_copies
from data_prep.corpus.blocks import Stream

SAMPLE = 100  # validation documents
SEARCHED_TOKENS = 1 << 30  # of a larger training split, an even sample of about this size is searched
CHUNK = 1 << 19  # ids at a time
RUN = 4  # ids, whose last 16 bits fill one 64-bit number
SOUGHT_TOKENS = 512  # at the start of each validation document
COMPARED_TOKENS = 8192  # at the start of each decoded document
PROBES = 24  # runs of a typical document that are enough to look at
SUSPECT_SHARE = 0.35  # of the runs that are sought
SUSPECTS = 3  # for each document of the sample
SLOT_BITS = 20


def measure_overlap(train: Stream, validation: Stream, decode: Callable[[list[int]], str]) -> dict[str, int]:
    """Count the `sampled` validation documents `found` to have a near-copy in `searched` of the training tokens."""
    count = min(SAMPLE, validation.document_count)
    if not count:
        return {"sampled": 0, "found": 0, "searched": 0}
    numbers = [index * validation.document_count // count for index in range(count)]
    sample = [validation.document(number, limit=COMPARED_TOKENS) for number in numbers]
    slots = [np.concatenate([_slots(ids[start:SOUGHT_TOKENS]) for start in range(RUN)]) for ids in sample]
    owners = np.zeros(1 << SLOT_BITS, np.uint8)  # 0 for none
    for owner, own in enumerate(slots, 1):
        owners[own] = owner
    sizes = np.array([1, *(len(ids) + 1 for ids in sample)])
    step = max(1, min(int(np.median(sizes)), SOUGHT_TOKENS) // (RUN * PROBES))
    suspects: list[list[tuple[float, int]]] = [[] for _ in sizes]
    searched = 0
    for ids, first, bounds in train.chunks(CHUNK, every=len(train) // SEARCHED_TOKENS + 1):
        searched += len(ids)
        for share, document, owner in _suspects(ids, bounds, step, owners, sizes):
            suspects[owner] = sorted([*suspects[owner], (share, first + document)])[-SUSPECTS:]
    # A run that several of the sample share has only one owner, whose suspects then stand for theirs too.
    has_suspects = np.array(list(map(bool, suspects)))
    compared = [ids for ids, own in zip(sample, slots, strict=True) if 2 * has_suspects[owners[own]].sum() > len(own)]
    numbers = sorted({number for each in suspects for _, number in each})
    others = [decode(train.document(number, limit=COMPARED_TOKENS).tolist()) for number in numbers]
    found = near_copies([decode(ids.tolist()) for ids in compared], others)
    return {"sampled": count, "found": int(found.sum()), "searched": searched}


def _slots(ids: np.ndarray, step: int = 1) -> np.ndarray:
    """Hash one in `step` of the runs that lie end to end."""
    runs = ids[: len(ids) // RUN * RUN].astype("<u2", copy=False).view("<u8")[::step]
    return ((runs * np.uint64(0x9E3779B97F4A7C15)) >> (64 - SLOT_BITS)).view(np.int64)


def _suspects(
    ids: np.ndarray, bounds: np.ndarray, step: int, owners: np.ndarray, sizes: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """Yield a share, a document of the chunk that has so much of one of the sample, and which one that is."""
    hits = owners.take(_slots(ids, step))
    runs = np.flatnonzero(hits != 0)
    documents = bounds.searchsorted(RUN * step * runs, side="right") - 1
    pairs, votes = np.unique(documents * len(sizes) + hits[runs], return_counts=True)
    documents, owner = np.divmod(pairs, len(sizes))
    lengths = np.minimum(np.diff(bounds)[documents], COMPARED_TOKENS)
    longer = np.maximum(lengths, sizes[owner])
    shares = RUN * step * votes / np.minimum(longer, SOUGHT_TOKENS)
    found = np.flatnonzero((shares >= SUSPECT_SHARE) & (2 * np.minimum(lengths, sizes[owner]) >= longer))
    found = found[np.lexsort((-shares[found], owner[found]))]
    best = found[np.arange(len(found)) - owner[found].searchsorted(owner[found]) < SUSPECTS]
    return zip(shares[best].tolist(), documents[best].tolist(), owner[best].tolist(), strict=True)
