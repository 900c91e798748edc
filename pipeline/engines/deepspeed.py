"""DeepSpeed's ZeRO. Accelerate's own path steps inside `backward`, but the loop must see the gradient's norm first."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from data_prep.common.errors import UserError
from pipeline.config import OptimConfig
from pipeline.config.settled import Execution, Strategy
from pipeline.engines.base import Engine, joint_norm, refuse_skipped_layers
from pipeline.engines.deepspeed_settings import check_own_settings, engine_settings
from pipeline.engines.state import Holdings, Span
from pipeline.engines.zero import FlatGroups, SplitParameters
from pipeline.launch.processes import Processes
from pipeline.model.architecture import explained
from pipeline.model.fast.kernels import replaced
from pipeline.model.scorer import Scorer
from pipeline.system.hardware import DTYPES
from pipeline.system.notices import require_extra
from pipeline.system.parameters import transformer_blocks
from pipeline.system.signals import signals_blocked

_started: list[Any] = []  # DeepSpeed's hooks and globals keep an earlier run's memory until its engine is destroyed


class DeepSpeed(Engine):
    def __init__(self, scorer: Scorer, processes: Processes, execution: Execution, optim: OptimConfig) -> None:
        settings = engine_settings(execution, optim, processes.count)
        refuse_skipped_layers(scorer.model, "deepspeed", allows_idle_experts=False)
        super().__init__(scorer, processes, execution, optim)
        self.writes = True
        self.shards = execution.strategy.shards_weights
        self._is_last_pass = True
        self._has_reduced = False
        self._divisor = torch.ones((), device=processes.device)
        self._norm: Tensor | None = None
        # First among the hooks, since ZeRO hands the optimizer its gradients only inside its own step.
        self.optimizer.register_step_pre_hook(self._apply_divisor)
        self.linear: Any = functional.linear
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        weights = {name: parameter.data for parameter, name in names.items()}

        processes.ensure_group()
        with self._surroundings():
            self.engine = self._start(settings)
        self.zero = (SplitParameters if self.shards else FlatGroups)(self.engine.optimizer)
        self.holdings = self.zero.holdings(names)
        held = {span.name: (span, master) for master, spans in self.holdings.items() for span in spans}
        for name, weight in weights.items():  # DeepSpeed has made its masters from weights that it had rounded
            exact = self.from_main(weight).view(-1)
            if name in held:
                span, master = held[name]
                span.within(master).copy_(exact[span.start : span.start + span.length])
        frozen = [name for parameter, name in names.items() if not parameter.requires_grad and processes.is_main]
        self.holdings |= {weights[name]: [Span.whole(name, weights[name])] for name in frozen}

    @classmethod
    def check(cls, strategy: Strategy, optim: OptimConfig) -> None:
        if optim.name not in ("adamw", "adamw_8bit"):
            name = optim.name if optim.name in ("muon", "adafactor") else "your own optimizer"
            raise UserError(
                f"DeepSpeed flattens the weights, so it cannot run {name} (optim.name). "
                "Use train.strategy=fsdp or ddp, or optim.name=adamw."
            )
        check_own_settings(strategy.zero, optim)
        if strategy.zero.offloads_optimizer and optim.name == "adamw_8bit":
            raise UserError(
                "With train.deepspeed.offload the optimizer runs on the host, where optim.name=adamw_8bit is slow "
                "and saves no GPU memory. Use optim.name=adamw, or turn offloading off."
            )
        require_extra("deepspeed", "train.strategy=deepspeed")
        super().check(strategy, optim)

    @property
    def name(self) -> str:
        offload = " with offload" if self.engine.zero_use_cpu_optimizer() else ""
        return f"deepspeed ZeRO-{int(self.engine.zero_optimization_stage())}{offload}"

    def place(self, scorer: Scorer) -> nn.Module:
        return ThroughZero(scorer, self._forward)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        self._is_last_pass = False
        try:
            yield
        finally:
            self._is_last_pass = True

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._has_reduced:  # ZeRO would drop the earlier gradient
            raise UserError("Under DeepSpeed, every backward pass of a step but the last must be inside no_sync.")
        self._has_reduced = self._is_last_pass
        with signals_blocked(), replaced(functional, "linear", self.linear):
            self.engine.backward(self._scaled(loss), scale_wrt_gas=False, **options)
        is_compiled = self.execution.speedups.compiles_blocks
        if self.shards and is_compiled and any(p.grad is not None for p in self.model.parameters()):
            raise UserError(
                f"ZeRO-3 loses gradients of a compiled {self.model.config.model_type} model. "
                "Set train.compile=false, or use train.strategy=fsdp."
            )

    def gradient_norm(self) -> Tensor:
        self._norm = self.zero.gradient_norm().to(self.processes.device)
        return self._norm / self._divisor

    def divide_gradients(self, divisor: Tensor) -> None:
        self._divisor = self._divisor * divisor

    def weight_norm(self) -> Tensor:
        own = [span.within(holder) for holder, spans in self.holdings.items() for span in spans]
        return joint_norm(self.norm(own))

    def update(self) -> None:
        self.unscale_gradients()
        self._step(self.gradient_norm() if self._norm is None else self._norm)

    def clear_gradients(self) -> None:
        if self._has_reduced:  # a step at an infinite norm is how ZeRO drops gradients
            self._step(torch.tensor(torch.inf))
        self._divisor = torch.ones_like(self._divisor)
        self._norm = None
        self._is_unscaled = False

    def weight_holdings(self) -> Holdings:
        return self.holdings

    def create_state(self, holders: list[Tensor]) -> None:
        groups = self.optimizer.param_groups
        masters = self.zero.masters()
        shown = [group["params"] for group in groups]
        gradients = [master.grad for _, master in masters]
        for number, group in enumerate(groups):
            group["params"] = [master for own, master in masters if own == number and master in set(holders)]
            for master in group["params"]:
                master.grad = torch.zeros_like(master)
        self.optimizer.step()
        for group, parameters in zip(groups, shown, strict=True):
            group["params"] = parameters
        for (_, master), gradient in zip(masters, gradients, strict=True):
            master.grad = gradient

    def _forward(self, *args: Any, **batch: Tensor) -> Any:
        linear = functional.linear
        if torch.is_grad_enabled():
            self.engine.set_gradient_accumulation_boundary(self._is_last_pass)
            linear = self.linear
        with self._surroundings(), replaced(functional, "linear", linear):
            return self.engine(*args, **batch)

    def _step(self, norm: Tensor) -> None:
        self.zero.assume_norm(norm)
        with self._surroundings():
            self.engine.step()
        self._has_reduced = False

    def _apply_divisor(self, optimizer: Optimizer, *_: Any) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if gradients:
            torch._foreach_div_(gradients, self._divisor.to(gradients[0].device))  # the host's, with offload

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        """Keep DeepSpeed off standard output, and make LOCAL_RANK the GPU's number, which under srun it is not."""
        index = self.processes.device.index
        local_rank = os.environ.get("LOCAL_RANK", 0) if index is None else index
        with redirect_stdout(sys.stderr), patch_environment(local_rank=local_rank):
            yield

    def _start(self, settings: dict[str, Any]) -> Any:
        import deepspeed

        logging.getLogger("DeepSpeed").handlers = [logging.lastResort]  # type: ignore[list-item]  # not standard output
        warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated", FutureWarning)  # at every step
        # Else it takes seconds to probe for compilers, and 35 s to build deepspeed_shm_comm. gloo does as well.
        deepspeed.ops.__compatible_ops__ = {}
        accelerator = deepspeed.get_accelerator()
        found, ours = accelerator.device_name(), self.device.type
        if found != ours:
            raise UserError(f"DeepSpeed would train on {found}, not {ours}. Set DS_ACCELERATOR={ours}.")
        if ours == "cpu":
            accelerator.is_fp16_supported = lambda: True  # torch emulates it
        while _started:
            _started.pop().destroy()
        deepspeed.init_distributed(dist.get_backend(), timeout=self.processes.timeout, verbose=False)
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD  # a copy would not have our timeout
        with explained("apply train.deepspeed"):
            deepspeed.DeepSpeedConfig(settings)
        if self.shards:
            self._split_parameters(deepspeed, settings)
        engine = deepspeed.initialize(model=self.scorer, optimizer=self.optimizer, config=settings)[0]
        _started.append(engine)
        if self.shards and self.execution.speedups.compiles_blocks:
            for block in transformer_blocks(self.model):
                for hooks in (block._forward_pre_hooks, block._forward_hooks):  # else they are compiled with the block
                    hooks.update({key: torch.compiler.disable(hook) for key, hook in hooks.items()})
        if engine.dp_world_size != self.processes.count:
            raise UserError(f"DeepSpeed sees {engine.dp_world_size} processes, not {self.processes.count}.")
        return engine

    def _split_parameters(self, deepspeed: Any, settings: dict[str, Any]) -> None:
        """Shard the parameters one by one. Left to itself, DeepSpeed first moves the whole model to the device."""
        dtype = DTYPES[self.execution.precision]
        for parameter in self.model.parameters():  # zero.Init sends each from the first process
            if not self.processes.is_main:
                parameter.data = torch.empty_like(parameter, dtype=dtype)
            parameter.data = parameter.data.to(dtype)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.processes.device)
        if self.execution.speedups.compiles_blocks:  # gather them whole, since a hook inside one breaks its graph
            for block in transformer_blocks(self.model):
                deepspeed.utils.set_z3_leaf_module(block, True)
            if not all(parameter.requires_grad for parameter in self.model.parameters()):
                # A block is let go when its input's gradient arrives or, if that needs none, before its backward pass.
                self.model.enable_input_require_grads()
        on_host = self.execution.strategy.zero.offloads_parameters
        stock = functional.linear
        deepspeed.zero.Init(self.scorer, config_dict_or_path=settings, remote_device="cpu" if on_host else None)
        # It has put in a linear that lets go of gathered weights. Only our uncompiled training passes should use it.
        self.linear = stock if self.execution.speedups.compiles_blocks else functional.linear
        functional.linear = stock


class ThroughZero(nn.Module):
    """The prepared model: the scorer's parameters and modes, with a forward pass by way of DeepSpeed's engine."""

    def __init__(self, scorer: Scorer, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.scorer = scorer
        self.forward = forward
