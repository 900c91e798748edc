"""The state that each engine keeps in a process, and the speed of DDP on two threads against one process on one.

It runs on the CPU. State is weights and optimizer state between steps, counted from the memory that tensors hold.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch

from benchmarks.cases import CASES, Case, toy
from benchmarks.results import report
from benchmarks.speed import make_corpus
from blocktrain import pretrain
from pipeline.launch.local import on_every_process
from pipeline.system.parameters import embedding_weights, local, parameter_count

FSDP, EIGHT_BIT = {"train.strategy": "fsdp"}, {"optim.name": "adamw_8bit"}
SETUPS = {
    "DDP": {},
    "FSDP": FSDP,
    **{f"ZeRO-{stage}": {"train.strategy": "deepspeed", "train.deepspeed.stage": stage} for stage in (1, 2, 3)},
    "DDP, 8-bit Adam": EIGHT_BIT,
    "FSDP, 8-bit Adam": FSDP | EIGHT_BIT,
}
WARM_UP_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="bert-small", choices=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each repeat")
    parser.add_argument("--toy", action="store_true", help="tiny: only shows that the script runs")
    options = parser.parse_args()
    case = toy(CASES[options.case]) if options.toy else CASES[options.case]
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings_for(case, make_corpus(Path(scratch), case.family, offline=True).path)
        sizes = on_every_process(2, partial(measure_state, Path(scratch), settings))
        columns = ("Weights", "Optimizer state", "The same, outside embeddings")
        for name, figures in sizes.items():
            cells = {column: f"{size:.2f}" for column, size in zip(columns, figures, strict=True)}
            report("engines", [{"Engine": name} | cells])

        speeds: dict[int, list[float]] = {1: [], 2: []}
        for repeat in range(options.repeats):  # in turns, so that a noisy machine treats both alike
            for count, found in speeds.items():
                found.append(tokens_per_s(Path(scratch) / f"speed-{count}-{repeat}", settings, count, options.steps))
        one, two = median(speeds[1]), median(speeds[2])
        row = {"Work": f"`{options.case}`", "Tokens/s, one process": f"{one:,.0f}", "Two": f"{two:,.0f}"}
        report("ddp", [row | {"Ratio": f"{two / one:.2f}"}])


def settings_for(case: Case, corpus: Path) -> dict[str, Any]:
    """Both process counts take the same batch, in the same micro-batches."""
    return {
        "model.type": case.model_type,
        "model.config": case.config,
        "data.path": str(corpus),
        "data.block_size": case.block_size,
        "train.batch_size": 2 * case.batch_size,
        "train.micro_batch_size": case.batch_size,
        "train.compile": False,
        "log.every": 1,
    }


def tokens_per_s(out: Path, settings: dict[str, Any], count: int, steps: int) -> float:
    pretrain(settings | {"out": str(out), "train.processes": count, "train.steps": WARM_UP_STEPS + steps})
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return median(row["perf/tokens_per_s"] for row in rows if row["step"] > WARM_UP_STEPS)


def measure_state(scratch: Path, settings: dict[str, Any]) -> dict[str, tuple[float, ...]]:
    short = {"train.steps": 1, "train.batch_size": 2, "train.micro_batch_size": 1, "train.precision": "fp32"}
    hooks = {name: StateSize() for name in SETUPS}
    for number, (name, hook) in enumerate(hooks.items()):
        pretrain(settings | short | SETUPS[name] | {"out": str(scratch / f"state-{number}"), "hooks": [hook]})
    return {name: hook.sizes for name, hook in hooks.items()}


class StateSize:
    def on_step(self, view: Any) -> None:
        engine, parameters = view.accelerator, dict(view.model.named_parameters())
        weights = [*parameters.values(), *engine.weight_holdings()]
        weights += [parameter.ds_tensor for parameter in parameters.values() if hasattr(parameter, "ds_tensor")]
        embeddings, state, hidden = embedding_weights(view.model), 0, 0.0
        for holder, spans in engine.optimizer_holdings().items():
            state += (size := held_bytes(list(engine.optimizer.state[holder].values())))
            elements = sum(span.length for span in spans if parameters[span.name] not in embeddings)
            hidden += size * elements / max(1, local(holder).numel())
        total = parameter_count(view.model)
        in_embeddings = sum(getattr(weight, "ds_numel", weight.numel()) for weight in embeddings)
        own = held_bytes(weights) / total, state / total, hidden / (total - in_embeddings)
        self.sizes = tuple(map(max, zip(*engine.processes.gather(own), strict=True)))


def held_bytes(values: list[Any]) -> int:
    """Memory that several tensors share counts once."""
    tensors = [local(value) for value in values if isinstance(value, torch.Tensor)]
    plain = [part for t in tensors for part in ((t.codes, t.scale, t.qmap) if hasattr(t, "codes") else (t,))]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in plain}.values())


if __name__ == "__main__":
    main()
