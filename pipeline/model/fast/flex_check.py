"""Check flex attention against the dense mask, forward and backward, on the run's device and in its precision."""

import copy
import re
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from pipeline.batch import Tensors
from pipeline.config.settled import Precision, Speedups
from pipeline.model.architecture import first_position, overridden
from pipeline.model.fast.attention import BLOCK, use_flex
from pipeline.model.fast.kernels import without_hub_kernels
from pipeline.model.fast.self_check import DIFFERS, FIRST_ORDINARY_ID, VOCABULARY, small_settings, unchecked
from pipeline.model.scorer import Scorer, Scoring

# These settings decide which kernel is compiled, and whether one exists, so the small model keeps the real ones.
KERNEL_SETTINGS = re.compile("head|rotary|drop|position|^(hidden_size|embedding_size|n_embd|d_model|dim)$")
# For each weight matrix's gradient, as a share of its norm. A GPU multiplies fp32 in TF32.
TOLERANCE = {"fp32": 1e-2, "bf16": 5e-2, "fp16": 5e-2}


def flex_obstacle(
    model: PreTrainedModel,
    scoring: Scoring,
    speedups: Speedups,
    precision: Precision,
    device: torch.device,
    length: int,
) -> str | None:
    """None, or why the dense mask must stay. `model` gives only its class and config."""
    if getattr(model.config, "is_heterogeneous", False):  # the small model would not have their real heads
        return "the model's layers differ in shape"
    scoring = replace(scoring, max_targets=None)
    inductor = torch._inductor.config
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            inductor.patch(fallback_random=True),  # so that compiled blocks drop out what eager ones do
        ):
            dense = _small_model(model)
            flex = copy.deepcopy(dense)
            use_flex(flex)
            batch = {name: each.to(device) for name, each in _batch(dense, scoring, length).items()}
            ours = _results(Scorer(flex, scoring, replace(speedups, fast_head=False), precision).to(device), batch)
            stock = _results(Scorer(dense, scoring, precision=precision).to(device), batch)
            agrees = all(
                (ours[name] - each).norm() <= TOLERANCE[precision] * each.norm() for name, each in stock.items()
            )
    except Exception as error:  # whatever an unknown architecture, the compiler or the device raises
        return unchecked(error)
    finally:
        torch.compiler.reset()
    return None if agrees else DIFFERS


def _small_model(model: PreTrainedModel) -> PreTrainedModel:
    """Few layers, and a window so short that one key more or less shows."""
    changes = {key: value for key, value in small_settings(model.config).items() if not KERNEL_SETTINGS.search(key)}
    architecture = overridden(model.config, changes)
    architecture._attn_implementation = model.config._attn_implementation
    torch.default_generator.manual_seed(0)
    with without_hub_kernels():
        return type(model)._from_config(architecture, dtype=torch.float32)


def _batch(model: PreTrainedModel, scoring: Scoring, length: int) -> Tensors:
    length = min(length, 3 * BLOCK + length % BLOCK)  # a ragged last block has its own code in the kernel
    ids = torch.randint(FIRST_ORDINARY_ID, VOCABULARY, (2, length))
    batch = {"input_ids": ids, "labels": ids}
    if scoring.isolate_documents:  # short documents, and long ones that fill whole blocks
        index = torch.arange(length)
        batch["position_ids"] = first_position(model) + torch.stack([index % 7, index % (length - 5)])
    return batch


def _results(scorer: Scorer, batch: Tensors) -> Tensors:
    torch.manual_seed(0)  # the same dropout
    score = scorer.train()(**batch)
    score.loss_sum.backward()
    # Not the biases: that of the keys has no gradient but rounding.
    matrices = {name: each.grad for name, each in scorer.named_parameters() if each.ndim > 1 and each.grad is not None}
    return matrices | {"logits": score.logits.detach().float()}
