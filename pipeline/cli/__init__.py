"""The commands. `main` is `pretrain`, and `finetune.main` is `finetune`."""

from collections.abc import Sequence
from importlib import import_module

from pipeline.cli.pretrain.train import COMMANDS
from pipeline.cli.shared import as_command


def main(arguments: Sequence[str] | None = None) -> None:
    with as_command(arguments) as words:
        command = words.pop(0) if words and words[0] in COMMANDS else "train"
        import_module(f"pipeline.cli.pretrain.{command}").main(words)
