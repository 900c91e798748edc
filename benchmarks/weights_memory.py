"""GPT-2's memory in full training and with LoRA, and the memory of averaging its checkpoints. Needs 7 GB of disk."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import psutil
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from benchmarks.results import report
from blocktrain import pretrain
from data_prep import prepare
from pipeline import cli, loop
from pipeline.interface import Run

TEXT = Path(__file__).parent.parent / "docs"
AVERAGED = 3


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


def _export(words: list[str], peak: Any) -> None:
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    cli.main(["export", *words])
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak.value = (int(status["VmHWM"].split()[0]) * 1024 - before) / 1e6


def export_memory(*words: object) -> float:
    """The rise of the resident memory, mapped files included, in a new process that has imported the libraries."""
    context = multiprocessing.get_context("spawn")
    peak = context.Value("d")
    process = context.Process(target=_export, args=([str(word) for word in words], peak))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit("The export failed.")
    return peak.value


def distance_from_mean(average: Path, run: Path) -> float:
    exports = [run / "exports" / f"step-{step}-fp32" for step in range(1, AVERAGED + 1)]
    for step in range(1, AVERAGED + 1):
        cli.main(["export", str(run), f"--step={step}"])
    ours, *files = (safe_open(folder / "model.safetensors", framework="pt") for folder in (average, *exports))
    means = ((name, sum(file.get_tensor(name).double() for file in files) / AVERAGED) for name in ours.offset_keys())
    return max((ours.get_tensor(name) - mean).abs().max().item() for name, mean in means)


@torch.no_grad()
def adapter_difference(export: Path, base: str, dtype: torch.dtype) -> dict[str, float]:
    ids = torch.arange(1000, 1064)[None]
    merged = AutoModelForCausalLM.from_pretrained(export, dtype=dtype)(ids).logits
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    untrained = model(ids).logits
    adapted = peft.PeftModel.from_pretrained(model, export / "adapter")(ids).logits
    sides = {"logits": (merged, adapted), "log_probabilities": (merged.log_softmax(-1), adapted.log_softmax(-1))}
    sides["logits_against_base"] = merged, untrained
    return {name: (ours - theirs).abs().max().item() for name, (ours, theirs) in sides.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rank", type=int, default=16)
    options = parser.parse_args()
    for name, lora in {"LoRA": {"model.lora.rank": options.rank}, "full": {}}.items():
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            run = folder / "run"
            texts = [part for file in sorted(TEXT.glob("*.md")) for part in file.read_text().split("\n## ")]
            prepare(texts, tokenizer=options.model, out=folder / "corpus", block_size=32, validation=0.1)
            config = {"out": run, "model.name": options.model, "data.path": folder / "corpus", "eval.max_blocks": 1}
            config |= {"train": {"steps": AVERAGED, "batch_size": 1, "precision": "fp32", "processes": 1}}
            config |= {"optim": {"warmup": 0, "schedule": "constant"}, "checkpoint": {"every": 1, "keep": AVERAGED}}
            row = {"Training": name}
            row |= {f"MB, {part}": f"{size:,.0f}" for part, size in training_memory(config | lora).items()}
            row["MB to average"] = f"{export_memory(run, '--average', AVERAGED, '--out', folder / 'average'):,.0f}"
            report("weights", [row])
            print(f"The average is within {distance_from_mean(folder / 'average', run):.1e} of the mean.")
            for dtype in (torch.float32, torch.float64) if lora else ():
                print(f"Adapter against merged, {dtype}:", adapter_difference(run / "model", options.model, dtype))


if __name__ == "__main__":
    main()
