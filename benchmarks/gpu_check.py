"""`make gpu-check`: is training right on this device, and how fast? Needs no network and no extras.

Each part runs in a process of its own, is ended after 8 minutes, and writes its results to OUT/PART.txt as they come.
Without a CUDA device it runs at toy size on the CPU, which shows only that it starts.
"""

import argparse
import copy
import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from accelerate.utils import patch_environment
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PrinterCallback

from benchmarks import speed
from benchmarks.cases import GPU_CASES
from benchmarks.kills import CORPUS
from benchmarks.peers import DEVICE, best_flags, make_trainer
from blocktrain import open_corpus, pretrain, speed_up
from pipeline.model.fast.attention import uses_flex
from pipeline.system.hardware import device_name, has_native_bf16

ON_GPU = DEVICE.type == "cuda"
HALF = "bf16" if not ON_GPU or has_native_bf16(DEVICE) else "fp16"
CLOSE = 2e-3 if ON_GPU else 1e-5  # a GPU's fp32 is TF32
ROUGHLY = 3e-2
PART_S = 470
SHAPE = {
    "hidden_size": 128 if ON_GPU else 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}
MODELS = {"modernbert": SHAPE | {"local_attention": 16}, "llama": SHAPE | {"num_key_value_heads": 1}}  # grouped queries
# A name, what measures it, and the most that it may be.
Check = tuple[str, Callable[[], float], float]


class Interrupt:
    def on_step(self, view: Any) -> None:
        if view.step == 2:
            signal.raise_signal(signal.SIGUSR1)


def losses(out: Path, model: str, **settings: Any) -> torch.Tensor:
    config = {"out": out, "model.type": model, "model.config": MODELS[model], "data.path": CORPUS}
    config |= {"data.block_size": 256 if ON_GPU else 32, "optim.lr": 2e-3, "log.every": 1, "eval.max_blocks": 8}
    config |= {"train": {"steps": 8 if ON_GPU else 3, "batch_size": 8, "processes": 1, "precision": "fp32"}}
    config |= {"train.compile": False} | {key.replace("__", "."): value for key, value in settings.items()}
    return torch.tensor(
        [row[key] for row in pretrain(config).history for key in ("train/loss", "eval/loss") if key in row]
    )


def against_stock(scratch: Path, model: str, name: str, limit: float, both: dict | None = None, **ours: Any) -> Check:
    """How far the loss curve with `ours` is from that of the stock head, eager attention and one plain process."""

    def difference() -> float:
        plain = {"train__fast_head": False, "model__attention": "eager"}
        stock = losses(scratch / f"{model} {json.dumps(both)}", model, **plain, **both or {})  # made once
        if name == "resume":
            losses(scratch / f"{model} {name}", model, hooks=[Interrupt()])
        return (losses(scratch / f"{model} {name}", model, **ours, **both or {}) - stock).abs().max().item()

    return f"{model}: {name}", difference, limit


def equality(scratch: Path) -> Iterator[Check]:
    for model in MODELS:
        check = partial(against_stock, scratch, model)
        yield check("fast head", CLOSE, train__fast_head=True)
        yield check("accumulation, checkpointing", CLOSE, train__micro_batch_size=3, train__gradient_checkpointing=True)
        for precision in dict.fromkeys([HALF, "fp16"]):
            yield check(precision, ROUGHLY, train__precision=precision, train__fast_head=True)
        yield check("resume", CLOSE)
        yield check("isolation", CLOSE, {"data__isolate_documents": True})


def lacks_flex(scratch: Path, model: str) -> bool:
    used = []
    hook = SimpleNamespace(on_start=lambda view: used.append(uses_flex(view.model.config)))
    losses(scratch / f"{model} flex", model, data__isolate_documents=True, train__precision=HALF, hooks=[hook])
    return not any(used)


def compiling(scratch: Path) -> Iterator[Check]:
    for model in MODELS if ON_GPU else ():
        check = partial(against_stock, scratch, model, train__precision=HALF, train__micro_batch_size=4)
        for mode in (True, "loss", "cuda_graphs"):
            yield check(f"compile={mode}", ROUGHLY, train__compile=mode)
        yield f"{model}: flex attention is off", partial(lacks_flex, scratch, model), 0
        yield check("compiled isolation", ROUGHLY, {"data__isolate_documents": True}, train__compile=True)


def engines(scratch: Path) -> Iterator[Check]:
    """As the one rank of a launcher, so that the process group is NCCL's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with patch_environment(rank=0, world_size=1, master_addr="127.0.0.1", master_port=port):
        check = partial(against_stock, scratch, "llama")
        yield check("FSDP", CLOSE, train__strategy="fsdp", train__micro_batch_size=3)
        yield "the process group is not NCCL's", lambda: ON_GPU and torch.distributed.get_backend() != "nccl", 0
        yield check(f"FSDP in {HALF}", ROUGHLY, train__strategy="fsdp", train__precision=HALF)
        yield check("Muon", ROUGHLY, {"optim__name": "muon"})
        yield check("Muon under FSDP", ROUGHLY, {"optim__name": "muon"}, train__strategy="fsdp")


def memory(scratch: Path) -> Iterator[Check]:
    def share_of_batch() -> float:
        """With all but 3 GB taken, a run must find a smaller micro-batch, then train and evaluate with it."""
        ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - 3 * 2**30), dtype=torch.uint8, device=DEVICE)
        wide = {"model__config__hidden_size": 1024, "model__config__intermediate_size": 8192, "train__steps": 2}
        losses(scratch / "search", "llama", train__batch_size=512, train__precision=HALF, **wide)
        del ballast
        return json.loads((scratch / "search" / "run.json").read_text())["record"]["choices"]["micro_batch_size"] / 512

    def growth(precision: str) -> float:
        """About 2 with a fused kernel, and nearer 4 with the one that keeps every score."""
        peaks = []
        for size in (2048, 4096):
            long = {"data__block_size": size, "train__batch_size": 2, "train__steps": 1, "model__config__head_dim": 16}
            heads = {"model__config__num_attention_heads": 8, "model__config__num_key_value_heads": 2}
            losses(scratch / f"{precision}-{size}", "llama", train__precision=precision, **long, **heads)
            peaks.append(torch.cuda.max_memory_allocated())
        return peaks[1] / peaks[0]

    if ON_GPU:
        yield "memory search: the micro-batch's share of the batch", share_of_batch, 0.5
        for precision in ("fp32", HALF):
            yield f"grouped queries in {precision}: memory for twice the length", partial(growth, precision), 2.5


def trainer(scratch: Path) -> Iterator[Check]:
    corpus = open_corpus(CORPUS)

    def difference(model: str, auto_class: Any, family: str) -> float:
        ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
        stock = auto_class.from_config(AutoConfig.for_model(model, vocab_size=512, **MODELS[model], **ids))
        flags = best_flags(family, compiled=False) | {"max_steps": 4, "gradient_accumulation_steps": 2}
        curves = []
        for each in (speed_up(copy.deepcopy(stock)), stock):
            trainer = make_trainer(each, corpus, family, 32, output_dir=scratch, logging_steps=1, **flags)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            curves.append(torch.tensor([row["loss"] for row in trainer.state.log_history[:4]]))
        return (curves[0] - curves[1]).abs().max().item()

    limit = ROUGHLY if best_flags("mlm")["bf16"] or ON_GPU else 1e-4
    yield "modernbert: speed_up in Trainer", partial(difference, "modernbert", AutoModelForMaskedLM, "mlm"), limit
    yield "llama: speed_up in Trainer", partial(difference, "llama", AutoModelForCausalLM, "causal"), limit


CHECKS = {part.__name__: part for part in (equality, compiling, engines, memory, trainer)}
# Each case, with the sides that are measured beside pretrain. Small models are where the opt-in compile modes may gain.
SPEEDS = {name: ["trainer"] for name in GPU_CASES}
SPEEDS["bert-small"] = ["pretrain-eager", "pretrain-loss", "pretrain-cuda_graphs"] if ON_GPU else []


def run_part(part: str) -> bool:
    """Whether all of it passed. A check that raises has failed, and the others still run."""
    print(f"{part} on {device_name(DEVICE)}, torch {torch.__version__}", flush=True)
    if part in SPEEDS:
        sizes = ["--repeats=3"] if ON_GPU else ["--toy", "--repeats=1", "--seconds=0.1"]
        speed.main([part, "--offline", *sizes, "--peers", *SPEEDS[part]])
        return True
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure, limit in CHECKS[part](Path(scratch)):
            try:
                found = float(measure())
            except Exception:
                traceback.print_exc()
                found = float("nan")
            passed.append(found <= limit)
            print(f"{'ok' if passed[-1] else 'FAILED':7}{name:62}{found:.2g} <= {limit:g}", flush=True)
    if not passed:
        print("not run: this part needs a GPU")
    return all(passed)


def run_apart(part: str, out: Path) -> bool:
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--here", part]
    with (out / f"{part}.txt").open("w", buffering=1) as results, (out / f"{part}.log").open("w") as log:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        timer = threading.Timer(PART_S, lambda: [each.kill() for each in (*process.children(recursive=True), process)])
        timer.start()
        for line in process.stdout:
            results.write(line)
            print(line, end="", flush=True)
        timer.cancel()
        return process.wait() == 0


def main(arguments: list[str] | None = None) -> None:
    parts = [*CHECKS, *SPEEDS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--here", action="store_true", help="in this process, and to standard output only")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    if not options.here:
        options.out.mkdir(parents=True, exist_ok=True)
    run = run_part if options.here else partial(run_apart, out=options.out)
    if failed := [part for part in options.parts if not run(part)]:
        raise SystemExit(f"Failed, or over its time: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
