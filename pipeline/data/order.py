"""The order in which one corpus's blocks are read."""

from dataclasses import dataclass

from pipeline.data.hashing import Purpose, mix, permute

EXTENT_TOKENS = 2**19  # about 1 MB: a read that network file systems serve well
WINDOW_EXTENTS = 512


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
        window_key = mix(self.seed, Purpose.WINDOW, epoch, start)
        slot = start + permute(position - start, min(window_blocks, self.blocks - start), window_key)
        extent, offset = divmod(slot, extent_blocks)
        if extent < (full_extents := self.blocks // extent_blocks):
            extent = permute(extent, full_extents, mix(self.seed, Purpose.EXTENTS, epoch))
        return extent * extent_blocks + offset
