"""The `prep` command. Each subcommand has a file with `main(arguments)`."""

import sys
from collections.abc import Sequence

from data_prep.cli import inspect, prepare, tokenizer
from data_prep.common.errors import exit_on_user_error
from data_prep.common.notices import log


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    subcommand = {"tokenizer": tokenizer.main, "inspect": inspect.main}.get(arguments[0] if arguments else "")
    with exit_on_user_error():
        try:
            if subcommand:
                subcommand(arguments[1:])
            else:
                prepare.main(arguments)
        except KeyboardInterrupt:
            log.info("Interrupted." if subcommand else "Interrupted. Run the same command again to continue.")
            raise SystemExit(130) from None
