"""litgpt's own pretraining loop as a contestant of benchmarks/speed.py. It runs in litgpt's environment."""

import json
import sys
from pathlib import Path

import torch
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from benchmarks.pacing import Pacer


def main(folder: Path) -> None:
    case = json.loads((folder / "case.json").read_text())
    shape, batch_size = case["config"], case["batch_size"]
    blocks = torch.randint(shape["vocab_size"], (1024, case["block_size"] + 1))

    class RandomBlocks(DataModule):
        def connect(self, **_: object) -> None:
            pass

        def train_dataloader(self) -> DataLoader:
            return DataLoader(blocks, batch_size, drop_last=True)

        val_dataloader = train_dataloader

    llama = Config(
        block_size=case["block_size"],
        vocab_size=shape["vocab_size"],
        padding_multiple=64,
        n_layer=shape["num_hidden_layers"],
        n_head=shape["num_attention_heads"],
        n_embd=shape["hidden_size"],
        intermediate_size=shape["intermediate_size"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    pacer = Pacer()
    register_optimizer_step_post_hook(lambda *_: pacer.tick())
    sizes = {"global_batch_size": batch_size, "micro_batch_size": batch_size, "max_tokens": 10**12}
    pretrain.setup(
        "llama",
        model_config=llama,
        out_dir=folder / "litgpt",
        precision="bf16-mixed" if case["precision"] == "bf16" else "32-true",
        data=RandomBlocks(),
        train=TrainArgs(save_interval=None, log_interval=10, max_norm=1.0, **sizes),
        eval=EvalArgs(interval=10**9),
        devices=1,
        logger_name="csv",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
