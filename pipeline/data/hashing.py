"""All randomness of the data, from one integer hash: numpy and torch do not promise stable streams.

Any change to a result here changes every run's batches, and needs a new HASH_VERSION.
"""

from array import array
from enum import IntEnum
from functools import lru_cache

import numpy as np

HASH_VERSION = 1
_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST_FACTOR = 0xBF58476D1CE4E5B9
_SECOND_FACTOR = 0x94D049BB133111EB
_ROUNDS = 6


class Purpose(IntEnum):
    EXTENTS = 1
    WINDOW = 2
    SAMPLE = 3
    VALIDATION = 4
    DROPOUT = 5
    UNSEEN = 6


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = ((value ^ (value >> 30)) * _FIRST_FACTOR) & _MASK
    value = ((value ^ (value >> 27)) * _SECOND_FACTOR) & _MASK
    return value ^ (value >> 31)


def _scramble_each(values: np.ndarray) -> np.ndarray:
    """The same for a uint64 array, which it overwrites."""
    values ^= values >> 30
    values *= _FIRST_FACTOR
    values ^= values >> 27
    values *= _SECOND_FACTOR
    values ^= values >> 31
    return values


def mix(*parts: int, after: int = 0) -> int:
    """`mix(b, after=mix(a))` is `mix(a, b)`, for when many hashes begin alike."""
    state = after
    for part in parts:
        state = _scramble((state + _GOLDEN + int(part)) & _MASK)
    return state


def uniform(keys: np.ndarray, stream: int, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each uint64 key. Different streams are independent."""
    return uniform_at(keys[:, None], stream, np.arange(count))


def uniform_at(keys: np.ndarray, stream: int, positions: np.ndarray) -> np.ndarray:
    """Of each key's `uniform` numbers, only the one at its position."""
    counters = (positions.astype(np.uint64) + ((stream << 32) + 1)) * _GOLDEN
    bits = _scramble_each(keys + counters)
    bits >>= 11
    return bits.view(np.int64) * 2.0**-53  # signed integers convert faster


def lowest(draws: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Marks in each row as many of its lowest draws as its count says. Of equal draws, the earlier goes first."""
    rounded = draws.astype(np.float32)  # it sorts faster, and rounding can make a tie but cannot swap two draws
    last = np.sort(rounded, axis=1)[np.arange(len(draws)), counts - 1]
    marked = rounded <= last[:, None]
    if np.count_nonzero(marked) != counts.sum():  # a tie or a count of 0: rare enough for the slow way
        order = draws.argsort(axis=1, kind="stable")
        np.put_along_axis(marked, order, np.arange(draws.shape[1]) < counts[:, None], axis=1)
    return marked


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in a shuffle of range(size): a Feistel network, repeated until in range."""
    half, rounds = _network(size, key)
    low = (1 << half) - 1
    while True:
        left = index >> half
        right = index & low
        for outputs in rounds:
            left, right = right, left ^ outputs[right]
        index = left << half | right
        if index < size:
            return index


def permute_each(indices: np.ndarray, size: int, key: int) -> np.ndarray:
    """`permute` for an int64 array."""
    half, rounds = _network(size, key)
    left = indices >> half
    right = indices & ((1 << half) - 1)
    for outputs in rounds:
        left, right = right, left ^ np.asarray(outputs)[right]
    places = left << half | right
    outside = places >= size
    if outside.any():
        places[outside] = permute_each(places[outside], size, key)
    return places


@lru_cache(maxsize=1024)  # each source of a mixture has two in use
def _network(size: int, key: int) -> tuple[int, list[array]]:
    """The bits in half an index, and each round's output for every such half: about the root of `size` of them."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    outputs = _scramble_each(key + np.arange(_ROUNDS << half, dtype=np.uint64) * _GOLDEN) & ((1 << half) - 1)
    return half, [array("I", outputs[number::_ROUNDS].tolist()) for number in range(_ROUNDS)]
