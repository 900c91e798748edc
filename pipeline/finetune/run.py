"""`finetune [CONFIG]`"""

from collections.abc import Sequence
from typing import Any

from pipeline.commands.shared import parse_config, train_and_report
from pipeline.finetune.config import FinetuneConfig, check

DESCRIPTION = """Start or resume fine-tuning for classification or text-to-text. CONFIG is a YAML file.

  finetune --model.name=FacebookAI/roberta-base --data.train=reviews.csv --out=runs/reviews

Other commands:
  finetune compare    fine-tune several models alike, and tell whether they differ
"""


def main(arguments: Sequence[str]) -> None:
    config = parse_config(FinetuneConfig, arguments, "finetune", DESCRIPTION)
    check(config)
    train_and_report(config, load_task)


def load_task() -> Any:
    from pipeline.finetune.task import finetuning_task

    return finetuning_task
