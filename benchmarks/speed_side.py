"""One contestant of benchmarks/speed.py, in a process of its own: SIDE FOLDER."""

import json
import sys
from pathlib import Path

from benchmarks.pacing import Pacer

ENDLESS = 10**6
COMPILE_MODES = {"pretrain-eager": False, "pretrain-loss": "loss", "pretrain-cuda_graphs": "cuda_graphs"}


def run_pretrain(folder: Path, case: dict, side: str) -> None:
    from blocktrain import pretrain

    class Paced(Pacer):
        def on_step(self, _: object) -> None:
            self.tick()

    batch = {"batch_size": case["batch_size"], "micro_batch_size": case["batch_size"]}
    pretrain(
        {
            "out": folder / side,
            "model": {
                "name": folder / "model",
                "from_scratch": True,
                "config": {"vocab_size": case["config"]["vocab_size"]},
            },
            "data": {"path": case["corpus"], "block_size": case["block_size"], "isolate_documents": "isolated" in side},
            "train": {"steps": ENDLESS, "compile": COMPILE_MODES.get(side, case["compile"]), "processes": 1} | batch,
            "optim": {"lr": 5e-5, "warmup": 0},
            "eval": {"every": ENDLESS},
            "checkpoint": {"every": ENDLESS, "minutes": None},
            "hooks": [Paced()],
        }
    )


def run_trainer(folder: Path, case: dict, side: str) -> None:
    from transformers import AutoConfig, TrainerCallback

    from benchmarks.peers import DEVICE, best_flags, make_trainer
    from blocktrain import open_corpus, speed_up
    from pipeline.config.families import FAMILIES
    from pipeline.model.architecture import auto_class
    from pipeline.system.hardware import choose_attention_kernel, tune

    class Paced(Pacer, TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            self.tick()

    if side == "trainer-tuned":
        tune(DEVICE)
        choose_attention_kernel(DEVICE, case["precision"], case["block_size"])
    flags = {} if side.startswith("trainer-default") else best_flags(case["family"], case["compile"])
    model = auto_class(FAMILIES[case["family"]]).from_config(AutoConfig.from_pretrained(folder / "model"))
    if side.endswith("speed-up"):
        speed_up(model)
    flags |= {"output_dir": folder / side, "max_steps": ENDLESS, "per_device_train_batch_size": case["batch_size"]}
    trainer = make_trainer(model, open_corpus(case["corpus"]), case["family"], case["block_size"], **flags)
    trainer.add_callback(Paced())
    trainer.train()


if __name__ == "__main__":
    side, folder = sys.argv[1], Path(sys.argv[2])
    case = json.loads((folder / "case.json").read_text())
    (run_pretrain if side.startswith("pretrain") else run_trainer)(folder, case, side)
