"""Memory on the CPU. Each peak is measured in a process of its own.

plan: what `pretrain plan --nodes` estimates, against a real run of three steps. The step is its tensors, as for a GPU:
the peak less the idle process. The run is the whole process, to the export. The constants of the estimate were fitted
to the CALIBRATION cases, and not to the REPORTED ones.

weights: GPT-2 in full training and with LoRA, and averaging its checkpoints. It needs 7 GB of disk.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from benchmarks.results import Row, report
from blocktrain import pretrain
from data_prep import prepare
from pipeline import cli, loop
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.experiments.dry_runs import plan_elsewhere
from pipeline.interface import Run

TEXT = Path(__file__).parent.parent / "docs"
CORPUS = Path(__file__).parent.parent / "tests" / "fixtures" / "corpus-v1"
STEPS = 3


def case(kind: str, shape: dict[str, int], block: int, rows: int, passes: int, **more: Any) -> dict[str, Any]:
    train = {"batch_size": rows * passes, "micro_batch_size": rows, "precision": "fp32"} | more
    return {"model": {"type": kind, "config": shape}, "data": {"block_size": block}, "train": train}


def layers(count: int, width: int, vocabulary: int, **more: int) -> dict[str, int]:
    heads = width // 64
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
    } | more


SMALL_LLAMA = layers(6, 768, 16000, intermediate_size=2048, num_key_value_heads=12)
CALIBRATION = {
    "bert-11m": case("bert", layers(4, 256, 30522, intermediate_size=1024), 128, 32, 2),
    "bert-110m": case("bert", layers(12, 768, 30522), 256, 8, 1),
    "gpt2-45m": case("gpt2", layers(6, 512, 50257), 256, 4, 2),
    "gpt2-124m-checkpointed": case("gpt2", layers(12, 768, 50257), 256, 4, 1, gradient_checkpointing=True),
    "t5-60m": case("t5", {"vocab_size": 32128}, 256, 8, 1),
    "llama-67m-fsdp": case("llama", SMALL_LLAMA, 256, 2, 4, processes=2, strategy="fsdp"),
}
REPORTED = {
    "modernbert-37m": case("modernbert", layers(10, 384, 50368, intermediate_size=1024), 512, 4, 2),
    "llama-220m": case("llama", layers(12, 1024, 32000, intermediate_size=2816, num_key_value_heads=16), 512, 2, 1),
}


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def plan_against_run(name: str) -> Row:
    settings = (CALIBRATION | REPORTED)[name]
    with tempfile.TemporaryDirectory() as out:
        shared = {
            "out": out,
            "data.path": str(CORPUS),
            "train.steps": STEPS,
            "train.compile": False,
            "eval.max_blocks": 1,
        }
        idle = psutil.Process().memory_info().rss
        history = pretrain(settings, **shared).history
        whole = peak_bytes()
        plan = plan_elsewhere(load_config(PretrainConfig, settings, shared), nodes=1, gpus=None, utilisation=1)
    parts = {"step": (plan["peak_memory_bytes"], 1e9 * history[-1]["perf/peak_memory_gb"] - idle)}
    if plan["processes"] == 1:
        parts["run"] = (plan["host_memory_bytes"], whole)
    row = {"Model": f"`{name}`"}
    for part, (estimated, measured) in parts.items():
        figures = f"{estimated / 1e9:.2f}, {measured / 1e9:.2f} ({estimated / measured - 1:+.0%})"
        row[f"GB of the {part}: estimated, measured"] = figures
    return row


def megabytes(tensors: Iterable[torch.Tensor]) -> float:
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()) / 1e6


def training_memory(config: dict[str, Any]) -> dict[str, float]:
    """Of the tensors that are there just after the last update."""
    found: dict[str, float] = {}

    def measure(run: Run) -> None:
        parameters = list(run.model.parameters())
        found["weights"] = megabytes(parameters)
        found["gradients"] = megabytes(each.grad for each in parameters if each.grad is not None)
        found["optimizer"] = megabytes(each for state in run.optimizer.state.values() for each in state.values())

    def train(run: Run) -> None:
        run.optimizer.register_step_post_hook(lambda *_: measure(run))
        loop.train(run)

    pretrain(config | {"train.loop": train})
    return found | {"total": sum(found.values())}


def export_memory(*words: object) -> float:
    """Return the MB by which an export raises the resident memory, mapped files included."""
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    cli.main(["export", *map(str, words)])
    return (peak_bytes() - before) / 1e6


def distance_from_mean(average: Path, run: Path) -> float:
    exports = [run / "exports" / f"step-{step}-fp32" for step in range(1, STEPS + 1)]
    for step in range(1, STEPS + 1):
        cli.main(["export", str(run), f"--step={step}"])
    ours, *files = (safe_open(folder / "model.safetensors", framework="pt") for folder in (average, *exports))
    means = ((name, sum(file.get_tensor(name).double() for file in files) / STEPS) for name in ours.offset_keys())
    return max((ours.get_tensor(name) - mean).abs().max().item() for name, mean in means)


@torch.no_grad()
def adapter_difference(export: Path, base: str, dtype: torch.dtype) -> dict[str, float]:
    import peft

    ids = torch.arange(1000, 1064)[None]
    merged = AutoModelForCausalLM.from_pretrained(export, dtype=dtype)(ids).logits
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    untrained = model(ids).logits
    adapted = peft.PeftModel.from_pretrained(model, export / "adapter")(ids).logits
    sides = {"logits": (merged, adapted), "log_probabilities": (merged.log_softmax(-1), adapted.log_softmax(-1))}
    sides["logits_against_base"] = merged, untrained
    return {name: (ours - theirs).abs().max().item() for name, (ours, theirs) in sides.items()}


def report_weights(model: str, rank: int) -> None:
    for name, lora in {"LoRA": {"model.lora.rank": rank}, "full": {}}.items():
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            run = folder / "run"
            texts = [part for file in sorted(TEXT.glob("*.md")) for part in file.read_text().split("\n## ")]
            prepare(texts, tokenizer=model, out=folder / "corpus", block_size=32, validation=0.1)
            config = {"out": run, "model.name": model, "data.path": folder / "corpus", "eval.max_blocks": 1}
            config |= {"train": {"steps": STEPS, "batch_size": 1, "precision": "fp32", "processes": 1}}
            config |= {"optim": {"warmup": 0, "schedule": "constant"}, "checkpoint": {"every": 1, "keep": STEPS}}
            row = {"Training": name}
            row |= {f"MB, {part}": f"{size:,.0f}" for part, size in training_memory(config | lora).items()}
            row["MB to average"] = (
                f"{in_new_process(export_memory, run, '--average', STEPS, '--out', folder / 'average'):,.0f}"
            )
            report("weights", [row])
            print(f"The average is within {distance_from_mean(folder / 'average', run):.1e} of the mean.")
            for dtype in (torch.float32, torch.float64) if lora else ():
                print(f"Adapter against merged, {dtype}:", adapter_difference(run / "model", model, dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    plan = parts.add_parser("plan")
    plan.add_argument(
        "cases", nargs="*", default=list(REPORTED), metavar="CASE", help=", ".join(CALIBRATION | REPORTED)
    )
    weights = parts.add_parser("weights")
    weights.add_argument("--model", default="openai-community/gpt2")
    weights.add_argument("--rank", type=int, default=16)
    options = parser.parse_args()
    if options.part == "weights":
        report_weights(options.model, options.rank)
        return
    for name in options.cases:
        report("plan-memory", [in_new_process(plan_against_run, name)])


if __name__ == "__main__":
    main()
