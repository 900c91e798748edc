"""What the commands that take a config have in common."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.api import Result
from pipeline.config import RunConfig
from pipeline.config_loader import Config, config_from_arguments, parser_for
from pipeline.notices import report
from pipeline.stopping import STOPPED_STATUS, Stop


def parse_config(schema: type[Config], arguments: Sequence[str], prog: str, description: str) -> Config:
    if not arguments or {"-h", "--help"} & {*arguments}:
        usage = f"{prog} [CONFIG] [--section.key=value ...]"
        parser = parser_for(schema, prog, usage=usage)
        print(f"usage: {usage}\n\n{description}\n" + parser.format_help().partition("\n")[2])
        raise SystemExit(0 if arguments else 2)
    return config_from_arguments(schema, arguments)


def command_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False)


def train_and_report(config: RunConfig, load_task: Callable[[], Any]) -> Result:
    """`load_task` imports and returns the function that makes the task, once signals are being caught."""
    with Stop(config.train.time_limit_minutes) as stop:
        from pipeline.lifecycle import start

        result = start(config, load_task(), stop)
    if not result.finished:
        raise SystemExit(STOPPED_STATUS)
    report("".join(f"{key} {value:.4f}\n" for key, value in result.metrics.items()) + f"model: {result.model}")
    return result
