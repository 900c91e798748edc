"""Evaluate a model on all the text of some files, with no prep."""

from collections.abc import Sequence

from pipeline.cli.pretrain.text_flags import INPUT_HELP, add_model_and_text_flags, model_of, texts_of
from pipeline.cli.shared import command_parser
from pipeline.config import PretrainConfig
from pipeline.config.loader import load_config
from pipeline.system.imports import importing


def evaluated_text(arguments: Sequence[str]) -> dict[str, float]:
    parser = command_parser("pretrain eval", __doc__)
    add_model_and_text_flags(parser, document="passage")
    add = parser.add_argument
    add("--text", nargs="+", action="extend", required=True, metavar="FILE", help=INPUT_HELP)
    add("--data.block_size", metavar="N", help="tokens per block (the run's, else 512 or the model's limit)")
    add("--eval.mask_rate", metavar="SHARE", help="of a masked model or an encoder-decoder (the run's, else 0.15)")
    add("--json", action="store_true", help="print one object")
    options = parser.parse_args(arguments)
    given = {key: value for key, value in vars(options).items() if "." in key and value is not None}
    asked = load_config(PretrainConfig, None, given)
    mask_rate = asked.eval.mask_rate if "eval.mask_rate" in given else None
    config = model_of(options)
    texts = texts_of(options, options.text)
    size = texts.checked_size()
    with importing():
        from pipeline.inference.text_evaluation import evaluate_text
    return evaluate_text(config, texts, size, asked.data.block_size, mask_rate)
