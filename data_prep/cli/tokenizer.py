"""`prep tokenizer`"""

from data_prep.building.vocabulary import train_tokenizer
from data_prep.cli.shared import add_text_flags, as_paths, input_parser
from data_prep.tokenizing.training import KINDS, STYLES


def main(arguments: list[str]) -> None:
    parser = input_parser("prep tokenizer", "Train a tokenizer on an even sample of the inputs.")
    add = parser.add_argument
    add("--vocab-size", type=int, metavar="N", help="special tokens included (32000)")
    add("--kind", choices=KINDS, help="(bpe)")
    add(
        "--style", choices=STYLES, help="what is put around a text: CLS and SEP, nothing, or EOS (encoder; unigram: t5)"
    )
    add("--like", metavar="MODEL", help="a new vocabulary for this model's kind of tokenizer, in place of --kind")
    add("--extend", metavar="MODEL", help="keep this model's tokenizer and all its ids, and add tokens")
    add("--add", type=int, metavar="N", help="how many tokens --extend adds")
    add("--sample-mb", type=float, metavar="MB", help="most text to train on (100)")
    add_text_flags(parser)
    options = vars(parser.parse_intermixed_args(arguments))
    print(train_tokenizer(as_paths(options.pop("inputs")), **options))
