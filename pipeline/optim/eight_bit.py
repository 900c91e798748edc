"""AdamW with 8-bit moments, and one description of such moments that fits both libraries.

Both store a moment as codes into a table of 256 values, with one scale for each block of 256 elements.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipeline.config import OptimConfig
from pipeline.system.notices import require_extra

BLOCK = 256
BLOCKS_AT_ONCE = 2**14
TORCH_KEYS = {"state1": "exp_avg", "state2": "exp_avg_sq"}  # from bitsandbytes' names
DESCRIBING_KEYS = {"absmax1", "absmax2", "qmap1", "qmap2"}


def adamw_8bit(groups: list[dict[str, Any]], config: OptimConfig, distributed_tensors: bool) -> Optimizer:
    require_extra("torchao" if distributed_tensors else "bitsandbytes", "optim.name=adamw_8bit")
    if distributed_tensors:  # bitsandbytes cannot take them
        from torchao.optim import AdamW8bit
    else:
        from bitsandbytes.optim import AdamW8bit
    return AdamW8bit(groups, lr=config.lr, betas=config.betas, eps=config.eps)


class Quantized(NamedTuple):
    """Flat views of a moment. Element i is table[codes[i]] * scales[i // BLOCK]."""

    codes: Tensor
    scales: Tensor
    table: Tensor

    @classmethod
    def of(cls, state: Mapping[str, Any], key: str, local: Tensor) -> "Quantized | None":
        """View a moment, if it is quantized. `local` is this process's part of `state[key]`."""
        if hasattr(local, "codes"):
            moment: Any = local
            return cls(moment.codes.view(-1), moment.scale, moment.qmap)
        if local.dtype == torch.uint8 and key in TORCH_KEYS:
            return cls(local.view(-1), state[f"absmax{key[-1]}"], state[f"qmap{key[-1]}"])
        return None

    def fill(self, units: Tensor, scales: Tensor) -> None:
        """Store units * scales, given per element. Exact where the scales already follow these blocks."""
        table = self.table.cpu()
        midpoints = (table[1:] + table[:-1]) / 2
        size = BLOCK * BLOCKS_AT_ONCE
        for own_units, own_scales, codes, block_scales in zip(
            units.split(size),
            scales.split(size),
            self.codes.split(size),
            self.scales.split(BLOCKS_AT_ONCE),
            strict=True,
        ):
            largest = torch.nn.functional.pad(own_scales, (0, -len(own_scales) % BLOCK)).view(-1, BLOCK).amax(dim=1)
            shares = (own_scales / largest.repeat_interleave(BLOCK)[: len(codes)]).nan_to_num()
            codes.copy_(torch.bucketize(own_units * shares, midpoints))
            block_scales.copy_(largest)
