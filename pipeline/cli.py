"""The `pretrain` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from data_prep.errors import exit_on_user_error
from pipeline.commands.train import COMMANDS
from pipeline.stopping import exit_on_second_interrupt


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        exit_on_second_interrupt()
    words = list(sys.argv[1:] if arguments is None else arguments)
    command = words.pop(0) if words and words[0] in COMMANDS else "train"
    with exit_on_user_error():
        import_module(f"pipeline.commands.{command}").main(words)


if __name__ == "__main__":
    main()
