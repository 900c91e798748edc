"""DeepSpeed's ZeRO, driven directly: the loop must see the gradient's norm before it decides to step."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.nn import functional

from data_prep.errors import UserError
from pipeline.config import OptimConfig, TrainConfig
from pipeline.data.batches import Tensors
from pipeline.engines.base import Engine
from pipeline.engines.deepspeed_settings import check_own_settings, engine_settings, zero_settings
from pipeline.engines.processes import Processes
from pipeline.engines.sharding import ensure_process_group, joint_norm, refuse_skipped_layers
from pipeline.engines.state import Holdings, Span
from pipeline.engines.zero import FlatGroups, SplitParameters
from pipeline.extras import require_extra
from pipeline.hardware import DTYPES
from pipeline.model.architecture import explained
from pipeline.model.scorer import Scorer
from pipeline.model.speedups import transformer_blocks

_started: list[Any] = []  # DeepSpeed's hooks and globals keep an earlier run's memory until its engine is destroyed


class DeepSpeed(Engine):
    module: "UnderAutocast"

    def __init__(self, scorer: Scorer, processes: Processes, train: TrainConfig, optim: OptimConfig) -> None:
        settings = engine_settings(train, optim, processes.count)
        refuse_skipped_layers(scorer.model, "deepspeed", allows_idle_experts=False)
        super().__init__(scorer, processes, train, optim)
        self.writes, self.shards = True, settings["zero_optimization"]["stage"] == 3
        self.linear: Any = functional.linear
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        weights = {name: parameter.data for parameter, name in names.items()}

        ensure_process_group(processes)
        with self._surroundings():
            self.engine = self._start(settings)
        self.zero = (SplitParameters if self.shards else FlatGroups)(self.engine.optimizer)
        self.holdings, self._norm = self.zero.holdings(names), torch.zeros(())
        for master, spans in self.holdings.items():  # DeepSpeed made them from weights that it had rounded
            for span in spans:
                span.within(master).copy_(weights[span.name].reshape(-1)[span.start : span.start + span.length])
        frozen = [name for parameter, name in names.items() if not parameter.requires_grad and processes.is_main]
        self.holdings |= {weights[name]: [Span.whole(name, weights[name])] for name in frozen}

    @classmethod
    def check(cls, train: TrainConfig, optim: OptimConfig) -> None:
        if optim.name not in ("adamw", "adamw_8bit"):
            name = optim.name if optim.name in ("muon", "adafactor") else "your own optimizer"
            raise UserError(
                f"DeepSpeed flattens the weights, so it cannot run {name} (optim.name). "
                "Use train.strategy=fsdp or ddp, or optim.name=adamw."
            )
        check_own_settings(train, optim)
        if zero_settings(train.deepspeed)["offload_optimizer"]["device"] == "cpu" and optim.name == "adamw_8bit":
            raise UserError(
                "With train.deepspeed.offload the optimizer runs on the host, where optim.name=adamw_8bit is slow "
                "and saves no GPU memory. Use optim.name=adamw, or turn offloading off."
            )
        require_extra("deepspeed", "train.strategy=deepspeed")
        super().check(train, optim)

    @property
    def name(self) -> str:
        offload = " with offload" if self.engine.zero_use_cpu_optimizer() else ""
        return f"deepspeed ZeRO-{int(self.engine.zero_optimization_stage())}{offload}"

    def place(self, scorer: Scorer) -> nn.Module:
        return UnderAutocast(scorer, self.autocast)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self.engine.set_gradient_accumulation_boundary(last)
        stock, functional.linear = functional.linear, self.linear
        try:
            yield
        finally:
            functional.linear = stock

    def forward(self, batch: Tensors, function: Callable[[Any], Any] | None = None) -> Any:
        self.module.calls = [function] if function else []
        with self._surroundings():
            score = self.engine(batch)
        return self.module.calls.pop() if function else score

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.processes.count, scale_wrt_gas=False)
        if self.shards and self.config.compile and any(p.grad is not None for p in self.model.parameters()):
            raise UserError(
                f"ZeRO-3 loses gradients of a compiled {self.model.config.model_type} model. "
                "Set train.compile=false, or use train.strategy=fsdp."
            )

    def gradient_norm(self) -> Tensor:
        self._norm = self.zero.gradient_norm().to(self.processes.device)
        return self._norm

    def weight_norm(self) -> Tensor:
        own = [span.within(holder) for holder, spans in self.holdings.items() for span in spans]
        return joint_norm(self.norm(own))

    def step(self) -> None:
        self.zero.assume_norm(self._norm)
        with self._surroundings():
            self.engine.step()

    def discard(self) -> None:
        self._norm = torch.tensor(torch.inf)
        self.step()

    def weight_holdings(self) -> Holdings:
        return self.holdings

    def create_state(self, holders: list[Tensor]) -> None:
        groups, masters = self.optimizer.param_groups, self.zero.masters()
        shown, gradients = [group["params"] for group in groups], [master.grad for _, master in masters]
        for number, group in enumerate(groups):
            group["params"] = [master for own, master in masters if own == number and master in set(holders)]
            for master in group["params"]:
                master.grad = torch.zeros_like(master)
        self.optimizer.step()
        for group, parameters in zip(groups, shown, strict=True):
            group["params"] = parameters
        for (_, master), gradient in zip(masters, gradients, strict=True):
            master.grad = gradient

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        """DeepSpeed prints to standard output, and expects a launcher's LOCAL_RANK even in a lone process."""
        local_rank = os.environ.get("LOCAL_RANK", self.processes.device.index or 0)
        with redirect_stdout(sys.stderr), patch_environment(local_rank=local_rank):
            yield

    def _start(self, settings: dict[str, Any]) -> Any:
        deepspeed, device = _import_deepspeed(), self.processes.device
        if (found := deepspeed.get_accelerator().device_name()) != device.type:
            raise UserError(f"DeepSpeed would train on {found}, not {device.type}. Set DS_ACCELERATOR={device.type}.")
        while _started:
            _started.pop().destroy()
        deepspeed.init_distributed(dist.get_backend(), timeout=self.processes.timeout, verbose=False)
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD  # a copy would not have our timeout
        with explained("apply train.deepspeed"):
            deepspeed.DeepSpeedConfig(settings)
        if self.shards:
            self._split_parameters(deepspeed, settings)
        engine = deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=settings)[0]
        _started.append(engine)
        for block in transformer_blocks(self.model) if self.shards and self.config.compile else ():
            for hooks in (block._forward_pre_hooks, block._forward_hooks):  # else they are compiled with the block
                hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})
        if engine.dp_world_size != self.processes.count:
            raise UserError(f"DeepSpeed sees {engine.dp_world_size} processes, not {self.processes.count}.")
        return engine

    def _split_parameters(self, deepspeed: Any, settings: dict[str, Any]) -> None:
        """One by one. Left to itself, DeepSpeed first moves the whole model to the device."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(DTYPES[self.config.precision])
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.processes.device)
        if self.config.compile:  # gather whole blocks, since a hook inside one would break its graph
            for block in transformer_blocks(self.model):
                deepspeed.utils.set_z3_leaf_module(block, True)
        remote = settings["zero_optimization"].get("offload_param", {})
        on_host = remote.get("device") == "cpu"
        stock = functional.linear
        deepspeed.zero.Init(self.module, config_dict_or_path=settings, remote_device="cpu" if on_host else None)
        # It has put in a linear that lets go of gathered weights. Only our uncompiled training passes should use it.
        self.linear, functional.linear = stock if self.config.compile else functional.linear, stock


class UnderAutocast(nn.Module):
    """DeepSpeed turns off an autocast that is entered outside it."""

    def __init__(self, scorer: Scorer, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.scorer, self.autocast = scorer, autocast
        self.calls: list[Any] = []  # a function in, its result out: ZeRO-3's hooks would pick them apart

    def forward(self, batch: Tensors) -> Any:
        with self.autocast():
            if not self.calls:
                return self.scorer(batch)
            self.calls.append(self.calls.pop()(self.scorer.model))
            return ()


def _import_deepspeed() -> Any:
    import deepspeed

    logging.getLogger("DeepSpeed").handlers = [logging.lastResort]  # type: ignore[list-item]  # not standard output
    warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated", FutureWarning)  # at every step
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building it takes 35 s; gloo does as well
    if (accelerator := deepspeed.get_accelerator()).device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True  # torch emulates it
    return deepspeed
