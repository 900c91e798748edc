"""`pretrain [CONFIG]`"""

from collections.abc import Sequence

from pipeline.cli.shared import parse_config, train_and_report
from pipeline.config import PretrainConfig
from pipeline.config.files import presets

COMMANDS = {
    "demo": "pretrain a small model on Python's standard library, offline",
    "init": "write a run.yaml and a copy of the training loop, to edit",
    "plan": "report size, memory and hours: from a few steps here, or estimated for other hardware",
    "sweep": "train every combination of some settings, and compare the runs",
    "submit": "run on a SLURM cluster; with --try, a sweep as an array",
    "supervise": "in a batch script of your own: requeue the job until the run is finished",
    "eval": "evaluate without training",
    "score": "write each text's log-probability, or score minimal pairs",
    "status": "show how far runs are",
    "compare": "put runs side by side: one table, and one page of curves",
    "batch": "name the documents that a step read",
    "export": "write a stock model from any checkpoint",
}


def main(arguments: Sequence[str]) -> None:
    description = (
        "Start or resume a run. CONFIG is a YAML file or one of the presets:\n"
        + "".join(f"  {name}\n" for name in presets())
        + "\nOther commands:\n"
        + "".join(f"  pretrain {name:11}{summary}\n" for name, summary in COMMANDS.items())
    )
    train_and_report(parse_config(PretrainConfig, arguments, "pretrain", description))
