"""Talk to the user, from the first process only: notices on standard error, results on standard output."""

import os
import re
import sys
from logging import getLogger


def notify(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def report(result: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(result, flush=True)


def quieten_libraries() -> None:
    """transformers' loading reports and bars would bury our lines. What matters in them, we report ourselves."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


# transformers imports torchao and DeepSpeed if they are installed, and they then warn about what we never use.
IRRELEVANT = re.compile("Failed to load .*torchao|Enum subclass|Setting accelerator to")
for _name in ("torchao", "torch.utils._pytree", "DeepSpeed"):
    getLogger(_name).addFilter(lambda record: not IRRELEVANT.search(record.getMessage()))
