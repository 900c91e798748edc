"""What the subcommands of `prep` have in common."""

import argparse
import os
import re
import sys
from pathlib import Path

from data_prep.building.settings import ERROR_POLICIES, NORMAL_FORMS
from data_prep.sources.record import FORMATS, TEXT_UNITS


class _Word(os.PathLike[str]):
    """A path as it was typed: `Path` would tidy a glob or `hf:` name."""

    def __init__(self, word: str) -> None:
        self._word = word

    def __fspath__(self) -> str:
        return self._word


def as_paths(words: list[str]) -> list[_Word]:
    """On the command line an input is never itself a text, as a string in a list from Python may be."""
    return list(map(_Word, words))


def show(text: str) -> None:
    """Corpus text and file names may hold terminal commands, or characters that the terminal's encoding lacks."""
    text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def input_parser(name: str, description: str) -> argparse.ArgumentParser:
    """Flags that are not given stay out of the result, so that the defaults are those of the Python functions."""
    parser = argparse.ArgumentParser(
        name, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder, glob, or hf:NAME[:CONFIG[:SPLIT]]")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--overwrite", action="store_true", help="replace what this command wrote there before")
    parser.add_argument("--allow-lossy", action="store_true", help="accept a tokenizer that loses over 1%% of the text")
    return parser


def add_text_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    add = parser.add_argument_group("reading").add_argument
    add("--text-field", action="append", metavar="FIELD", help="a.b is nested; repeat the flag to join fields")
    add("--document", choices=TEXT_UNITS, help="what one document is in plain text (passage)")
    add("--format", choices=FORMATS, help="overrides extension and content")
    add("--encoding", metavar="NAME", help="of files that are not Unicode, such as cp1252")
    add("--on-error", choices=ERROR_POLICIES, help="what a bad record does (stop)")
    add("--max-bad-share", type=float, metavar="SHARE", help="most that may be skipped (0.01)")
    cleaning = parser.add_argument_group("cleaning, in this order")
    add = cleaning.add_argument
    add("--normalize", choices=NORMAL_FORMS, type=str.upper, help="Unicode normal form")
    add("--transform", metavar="FILE.py:FUNCTION", help="takes a text; returns the text to keep, or None")
    add("--min-chars", type=int, metavar="N", help="drop shorter documents")
    add("--max-chars", type=int, metavar="N", help="drop longer documents")
    return cleaning
