"""Write each text's log-probability as a JSON line: for a masked model, its pseudo-log-likelihood."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from data_prep.cli.shared import show
from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.sources.discovery import InputFile, format_by_extension
from pipeline.cli.pretrain.text_flags import INPUT_HELP, add_model_and_text_flags, model_of, texts_of
from pipeline.cli.shared import command_parser, positive
from pipeline.runs import owned
from pipeline.system.imports import importing
from pipeline.system.notices import figure


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("pretrain score", __doc__)
    add_model_and_text_flags(parser, document="line")
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=INPUT_HELP)
    add("--out", type=user_path, metavar="FILE", help="where the lines go (standard output; with --pairs, nowhere)")
    add("--pairs", nargs=2, metavar=("GOOD_FIELD", "BAD_FIELD"), help="print how often the good text scores higher")
    add("--window", type=positive, metavar="N", help="most tokens that the model sees at once (its limit, up to 2048)")
    options = parser.parse_intermixed_args(arguments)
    if options.pairs and options.text_field:
        raise UserError("--pairs names the fields to read. Drop --text-field.")
    config = model_of(options)
    texts = texts_of(options, options.inputs, options.pairs and tuple(options.pairs))
    out = options.out
    if out and out.exists() and not out.is_file():
        raise UserError(f"--out {out} is not a file. Name one, such as scores.jsonl.")
    if out and out.exists() and any(isinstance(each, InputFile) and each.path.samefile(out) for each in texts.sources):
        raise UserError(f"--out {out} is one of the inputs. Name another file, outside the input folders.")
    if out and format_by_extension(out) and out.suffix.lower() not in (".jsonl", ".ndjson", ".json", ".txt"):
        raise UserError(f"--out {out} would hold plain JSON Lines. Give it a name that ends in .jsonl.")
    if out:
        owned.check_replaceable(out)
    size = texts.checked_size()

    records: Counter[str] = Counter()
    right: Counter[str] = Counter()
    with suppress(BrokenPipeError), ExitStack() as stack:  # `| head` has seen enough
        file = None
        if out:
            draft = stack.enter_context(owned.writing_file(out))
            file = stack.enter_context(draft.open("w"))
        with importing():
            from pipeline.inference.scoring import scores
        for result in scores(config, texts, size, options.window):
            if out or not options.pairs:
                print(json.dumps(result), file=file, flush=not out)
            records[result["file"]] += 1
            right[result["file"]] += result.get("right", False)
    if out:
        log.info(f"Wrote {records.total():,} lines to {out}.")
    if options.pairs:
        if len(records) > 1:
            for name, count in records.items():
                show(f"{name}: {_accuracy(right[name], count)}")
        show(_accuracy(right.total(), records.total()))


def _accuracy(right: int, pairs: int) -> str:
    return f"accuracy {figure(right / pairs)} ({right:,} of {pairs:,} pairs)"
