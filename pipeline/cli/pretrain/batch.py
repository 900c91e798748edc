"""Name the documents that one step of a run read. Settings such as --data.path say where a corpus has moved to."""

import json
from collections.abc import Sequence
from typing import Any

from data_prep.cli.shared import show
from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from pipeline.cli.shared import command_parser, positive
from pipeline.config import PretrainConfig
from pipeline.config.loader import parse_arguments
from pipeline.runs.folder import HISTORY_FILE
from pipeline.runs.history import iter_history
from pipeline.runs.locate import locate
from pipeline.runs.settings import config_of
from pipeline.system.notices import figure, quieten_libraries


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain batch", __doc__)
    parser.add_argument("run", type=user_path, metavar="RUN", help="a run folder")
    parser.add_argument("--step", type=positive, required=True, metavar="N", help="counted from 1")
    parser.add_argument("--text", action="store_true", help="also print the text that the step read of each")
    parser.add_argument("--json", action="store_true", help="print one object")
    options, settings = parser.parse_known_args(arguments)
    run = options.run
    location = locate(run)
    saved = location.saved_run()
    if location.kind != "run" or not saved:
        raise UserError(f"{run} is not a run folder. Name the out of a run that has started.")
    if saved.is_finetuning:
        raise UserError(f"{run} is a fine-tuning run, which reads examples and not a corpus's blocks.")
    _, flags = parse_arguments(PretrainConfig, [str(run), *settings])
    config = config_of(PretrainConfig, location, flags)
    from pipeline.pretraining.documents import documents_read

    quieten_libraries()
    documents = documents_read(config, saved, options.step, options.text)
    losses = [row.get("train/loss") for row in iter_history(run / HISTORY_FILE) if row["step"] == options.step]
    found = {"step": options.step, "loss": next(iter(losses), None), "documents": documents}
    show(json.dumps(found) if options.json else _described(found))


def _described(found: dict[str, Any]) -> str:
    loss = "" if found["loss"] is None else f", loss {figure(found['loss'])}"
    lines = [f"Step {found['step']:,}{loss}. `prep inspect CORPUS --document N` shows a document whole."]
    for each in found["documents"]:
        origin = f" ({each['origin']})" if each["origin"] else ""
        lines.append(
            f"row {each['row']}: {each['tokens']:,} tokens of {each['source']}, document {each['document']}{origin}"
        )
        if "text" in each:
            lines += [f"    {line}" for line in each["text"].splitlines()]
    return "\n".join(lines)
