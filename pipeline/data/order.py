"""The order of the data: which source each sample of a run comes from, and which of that source's blocks it is."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np

from pipeline.data.hashing import Purpose, mix, permute, permute_each

EXTENT_TOKENS = 2**19  # about 1 MB: a read that network file systems serve well
WINDOW_EXTENTS = 512
_shared_key = lru_cache(maxsize=1024)(mix)  # one serves a whole window or epoch


@dataclass(frozen=True)
class BlockOrder:
    """Each epoch permutes extents of the corpus, then shuffles blocks within a window of many extents."""

    blocks: int
    block_size: int
    seed: int

    def __getitem__(self, position: int) -> int:
        extent_blocks = max(1, EXTENT_TOKENS // self.block_size)
        window_blocks = extent_blocks * WINDOW_EXTENTS
        epoch, position = divmod(position, self.blocks)
        start = position - position % window_blocks
        window_key = _shared_key(self.seed, Purpose.WINDOW, epoch, start)
        slot = start + permute(position - start, min(window_blocks, self.blocks - start), window_key)
        extent, offset = divmod(slot, extent_blocks)
        full_extents = self.blocks // extent_blocks
        if extent < full_extents:
            extent = permute(extent, full_extents, _shared_key(self.seed, Purpose.EXTENTS, epoch))
        return extent * extent_blocks + offset

    def unread(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """What its epoch holds from `position` on, as the starts and ends of ranges of blocks, in no order."""
        extent_blocks = max(1, EXTENT_TOKENS // self.block_size)
        window_blocks = extent_blocks * WINDOW_EXTENTS
        epoch, position = divmod(position, self.blocks)
        start = position - position % window_blocks
        end = min(start + window_blocks, self.blocks)
        window_key = mix(self.seed, Purpose.WINDOW, epoch, start)
        single = start + permute_each(np.arange(position - start, end - start), end - start, window_key)
        whole = np.arange(end, self.blocks, extent_blocks)  # later windows, extent by extent
        lengths = np.concatenate([np.ones_like(single), np.minimum(extent_blocks, self.blocks - whole)])
        extents, offsets = np.divmod(np.concatenate([single, whole]), extent_blocks)
        full_extents = self.blocks // extent_blocks
        is_full = extents < full_extents
        if is_full.any():
            extents[is_full] = permute_each(extents[is_full], full_extents, mix(self.seed, Purpose.EXTENTS, epoch))
        starts = extents * extent_blocks + offsets
        return starts, starts + lengths


@dataclass(frozen=True)
class Segment:
    """Steps in a row with one batch size, block size and mixture. Sources are keyed by corpus fingerprint."""

    batch_size: int
    weights: dict[str, float]
    start_step: int = 0
    consumed: dict[str, int] = field(default_factory=dict)  # blocks read before this segment
    block_size: int = 0  # 0 for labelled examples
    resized: dict[str, list[list[int]]] = field(default_factory=dict)
    """Of `consumed`, those from before a change of block size: each source's [size, count] pairs, oldest first."""

    @cached_property
    def _shares_of_the_rest(self) -> list[tuple[str, int, int]]:
        """Each source with the numerator and denominator of its share: exact, and too large for numpy."""
        weights = sorted((source, Fraction(weight)) for source, weight in self.weights.items() if weight)
        shares = {source: weight / sum(w for _, w in weights[i:]) for i, (source, weight) in enumerate(weights)}
        return [(source, share.numerator, share.denominator) for source, share in shares.items()]

    @cached_property
    def _first_sample(self) -> int:
        return sum(self.consumed.values())

    def samples_by(self, step: int) -> int:
        """How many blocks the run has read once `step` is done."""
        return self._first_sample + (step - self.start_step) * self.batch_size

    def locate(self, sample: int) -> tuple[str, int]:
        """The source of the run's n-th sample, and how many blocks that source gave before it, of any size.

        Each source takes its share, evenly spaced, of the samples that the sources before it left.
        """
        left = sample - self._first_sample
        for source, numerator, denominator in self._shares_of_the_rest:
            taken = left * numerator // denominator
            if (left + 1) * numerator // denominator > taken:
                return source, self.consumed.get(source, 0) + taken
            left -= taken
        raise AssertionError("the last source takes all that is left")

    def consumed_by(self, step: int) -> dict[str, int]:
        left = (step - self.start_step) * self.batch_size
        consumed = dict(self.consumed)
        for source, numerator, denominator in self._shares_of_the_rest:
            taken = left * numerator // denominator
            consumed[source] = consumed.get(source, 0) + taken
            left -= taken
        return consumed

    def reads_by(self, step: int) -> dict[str, list[list[int]]]:
        """All that each source has given once `step` is done, as [size, count] pairs."""
        reads = {}
        for source, count in self.consumed_by(step).items():
            earlier = self.resized.get(source, [])
            count -= sum(number for _, number in earlier)
            reads[source] = [*earlier, [self.block_size, count]] if count else earlier
        return reads


def begun_before(segments: list[Segment], step: int) -> list[Segment]:
    return [segment for segment in segments if segment.start_step < step]


def continued(
    segments: list[Segment], step: int, batch_size: int, weights: dict[str, float], block_size: int = 0
) -> list[Segment]:
    """The segments of a run that goes on from `step` with these settings."""
    if not segments:
        return [Segment(batch_size, weights, block_size=block_size)]
    last = segments[-1]
    if (last.batch_size, last.weights, last.block_size) == (batch_size, weights, block_size):
        return segments
    resized = {}
    for source, reads in last.reads_by(step).items():
        goes_on = bool(reads) and reads[-1][0] == block_size  # also if it has paused during another size
        earlier = reads[:-1] if goes_on else reads
        if earlier:
            resized[source] = earlier
    return [*segments, Segment(batch_size, weights, step, last.consumed_by(step), block_size, resized)]
