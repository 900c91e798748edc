"""The `finetune` command."""

from collections.abc import Sequence
from importlib import import_module

from pipeline.commands.shared import as_command


def main(arguments: Sequence[str] | None = None) -> None:
    with as_command(arguments) as words:
        command = words.pop(0) if words[:1] == ["compare"] else "run"
        import_module(f"pipeline.finetune.{command}").main(words)


if __name__ == "__main__":
    main()
