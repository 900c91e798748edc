"""The `pretrain` command."""

from collections.abc import Sequence
from importlib import import_module

from pipeline.commands.shared import as_command
from pipeline.commands.train import COMMANDS


def main(arguments: Sequence[str] | None = None) -> None:
    with as_command(arguments) as words:
        command = words.pop(0) if words and words[0] in COMMANDS else "train"
        import_module(f"pipeline.commands.{command}").main(words)


if __name__ == "__main__":
    main()
