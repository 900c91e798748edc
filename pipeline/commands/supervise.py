"""In a batch script: run the command, and requeue the job until the run in OUT is finished."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.commands.shared import command_parser, positive
from pipeline.launch.requeue import ATTEMPTS, supervise

ATTEMPTS_HELP = f"give up after this many starts in a row without a new checkpoint (default: {ATTEMPTS})"


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain supervise", __doc__)
    parser.usage = "pretrain supervise [--attempts N] OUT -- COMMAND..."
    parser.add_argument("out", type=Path, metavar="OUT", help="the run folder")
    parser.add_argument("--attempts", type=positive, default=ATTEMPTS, metavar="N", help=ATTEMPTS_HELP)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser.parse_args(arguments[:end]), arguments[end + 1 :]
    if not command:
        parser.error("give the command after --")
    raise SystemExit(supervise(options.out, command, options.attempts))
