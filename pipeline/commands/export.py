"""Write a stock transformers model from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from data_prep.errors import UserError
from pipeline.checkpoints.store import find_checkpoint
from pipeline.commands.shared import command_parser
from pipeline.notices import quieten_libraries, report

DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain export", __doc__)
    parser.add_argument("run", type=Path, help="a run folder, or one checkpoint")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="default: the newest")
    which.add_argument("--best", action="store_true", help="the best by eval.best_metric")
    parser.add_argument(
        "--dtype", type=lambda name: DTYPE_NAMES.get(name, name), choices=[*DTYPE_NAMES.values()], default="fp32"
    )
    parser.add_argument("--out", type=Path, help="a new or empty folder; default: RUN/exports/step-N-DTYPE")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    options = parser.parse_args(arguments)

    checkpoint = find_checkpoint(options.run, options.step, options.best)
    if options.out and options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        raise UserError(f"{options.out} is not empty. Choose a new --out.")
    run = checkpoint.path.parent.parent if checkpoint.path.parent.name == "checkpoints" else checkpoint.path.parent
    out = options.out or run / "exports" / f"step-{checkpoint.step}-{options.dtype}"
    from pipeline.checkpoints.export import export

    quieten_libraries()
    export(checkpoint, out.resolve(), options.dtype, options.trust_remote_code)
    report(str(out))
