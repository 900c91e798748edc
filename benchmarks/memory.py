"""The memory that `pretrain plan --nodes` estimates, against the peak of a real run of three steps on the CPU.

The step is its tensors, as for a GPU: the peak less the idle process. The run is the whole process, to the export.
The constants of pipeline/run/footprint.py were fitted to the CALIBRATION cases, and not to the REPORTED ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.results import report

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


def measure(settings: dict[str, Any], out: str) -> dict[str, Any]:
    """In a process of its own, since a peak cannot be reset."""
    import torch

    from blocktrain import pretrain
    from pipeline.config import PretrainConfig
    from pipeline.config.loader import load_config
    from pipeline.experiments.dry_runs import plan_elsewhere
    from pipeline.system.hardware import peak_memory

    shared = {"out": out, "data.path": str(CORPUS), "train.steps": STEPS, "train.compile": False, "eval.max_blocks": 1}
    idle = peak_memory(torch.device("cpu"))
    history = pretrain(settings, **shared).history
    whole = peak_memory(torch.device("cpu"))
    plan = plan_elsewhere(load_config(PretrainConfig, settings, shared), nodes=1, gpus=None, utilisation=1)
    return {
        "step_measured": 1e9 * history[-1]["perf/peak_memory_gb"] - idle,
        "step_estimated": plan["peak_memory_bytes"],
        "run_measured": whole if plan["processes"] == 1 else None,
        "run_estimated": plan["host_memory_bytes"],
    }


def main() -> None:
    cases = CALIBRATION | REPORTED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(REPORTED), metavar="CASE", help=", ".join(cases))
    parser.add_argument("--in-process", metavar="OUT", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        print(json.dumps(measure(cases[options.cases[0]], options.in_process)))
        return
    for name in options.cases:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "benchmarks.memory", name, "--in-process", out]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        row = {"Model": f"`{name}`"}
        for part in ("step", "run") if found["run_measured"] else ("step",):
            estimated = found[f"{part}_estimated"] / 1e9
            measured = found[f"{part}_measured"] / 1e9
            row[f"GB of the {part}: estimated, measured"] = (
                f"{estimated:.2f}, {measured:.2f} ({estimated / measured - 1:+.0%})"
            )
        report("plan-memory", [row])


if __name__ == "__main__":
    main()
