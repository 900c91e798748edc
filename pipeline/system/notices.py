"""Print results, word numbers for people, and keep the libraries' own messages out of the way."""

import os
import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from logging import getLogger

from data_prep.common.errors import UserError
from data_prep.common.notices import Forgiving


def report(result: str) -> None:
    """Print a command's result on standard output, from the first process only."""
    if os.environ.get("RANK", "0") == "0" and sys.stdout:
        print(result, file=Forgiving(sys.stdout), flush=True)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def quieten_libraries() -> None:
    """Hide transformers' loading reports and bars, which would bury our lines. We report what matters in them."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


# transformers imports torchao and DeepSpeed if they are installed, and they then warn about what we never use.
IRRELEVANT = re.compile("Failed to load .*torchao|Enum subclass|Setting accelerator to")
for _name in ("torchao", "torch.utils._pytree", "DeepSpeed"):
    getLogger(_name).addFilter(lambda record: not IRRELEVANT.search(record.getMessage()))


def require_extra(package: str, purpose: str) -> None:
    if not find_spec(package):
        raise UserError(f"{purpose} needs {package}. Install it with: pip install 'blocktrain[{package}]'")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def short(number: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size * 1000 > abs(number) >= size:
            return f"{number / size:.4g}{unit}"
    return f"{number:.4g}"


def figure(value: float) -> str:
    """Format a metric. The perplexity of a diverged model would have dozens of digits."""
    return f"{value:.4f}" if abs(value) < 1e7 else f"{value:.2e}"


def byte_size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
