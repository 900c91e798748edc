"""torch's Muon, also for devices without bf16."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Muon
from torch.overrides import TorchFunctionMode

from pipeline.config import OptimConfig
from pipeline.hardware import has_native_bf16


def muon(config: OptimConfig, parameters: list[nn.Parameter]) -> Muon:
    kind = Muon if has_native_bf16(parameters[0].device) else Fp32Muon
    # With match_rms_adamw, one rate serves both Muon and AdamW.
    return kind(parameters, lr=config.lr, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw")


class Fp32Muon(Muon):
    """Muon always orthogonalises in bf16, which takes twenty times as long where it is emulated."""

    def step(self, closure: Any = None) -> Any:
        with _KeepingPrecision():
            return super().step(closure)


class _KeepingPrecision(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.clone if function is Tensor.bfloat16 else function)(*args, **(kwargs or {}))
