"""Turn on gradient checkpointing, the fast head and compile, around an unchanged model."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from pipeline.model.scorer import Scorer, Scoring


@dataclass(frozen=True)
class Speedups:
    fast_head: bool = False
    gradient_checkpointing: bool = False
    compile: bool = False


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the members of the outermost module lists."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in transformer_blocks(child)]


def build_scorer(model: Any, scoring: Scoring, speedups: Speedups, backend: str = "inductor") -> Scorer:
    scorer = Scorer(model, scoring, speedups.fast_head)
    if speedups.gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # only reentrant checkpointing needs that, and it costs a graph
    if speedups.compile:
        dynamo: Any = torch._dynamo.config
        # Past the default of 8 shapes and modes, torch silently falls back to eager.
        dynamo.recompile_limit = max(dynamo.recompile_limit, 64)
        # Without this, a checkpointed block is not compiled at all.
        dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        # Block by block: one graph serves every layer, and attention keeps its maskless kernel.
        for block in transformer_blocks(model):
            block.compile(backend=backend, dynamic=False)
        if scorer.fast_head:
            scorer.fast_head.softmax_pass = torch.compile(scorer.fast_head.softmax_pass, backend=backend, dynamic=False)
    return scorer


def missing_compiler(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if shutil.which(os.environ.get("CXX", "g++")) else "no C++ compiler is installed (install g++)"
    if device.type != "cuda" or not find_spec("triton") or torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton is missing or does not support this device"
    return None if shutil.which(os.environ.get("CC", "gcc")) else "no C compiler is installed (install gcc)"
