"""What `pretrain score` and `pretrain eval --text` have in common: a model, and text that has seen no prep."""

import argparse
from dataclasses import replace

from data_prep.building.settings import TextSettings
from data_prep.common.errors import UserError
from data_prep.sources.record import FORMATS, TEXT_UNITS, TOKEN_FORMATS
from pipeline.config import ModelConfig, PretrainConfig
from pipeline.config.loader import load_config
from pipeline.launch.ranks import own_place
from pipeline.pretraining.texts import Texts

INPUT_HELP = "a file, folder, glob, or hf:NAME[:CONFIG[:SPLIT]]"


def add_model_and_text_flags(parser: argparse.ArgumentParser, document: str) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("model", metavar="MODEL", help="a Hub id, or the folder of a model, a run or a checkpoint")
    add("--model.transform", dest="transform", metavar="FILE.py:FUNCTION", help="the one that it was trained with")
    add("--model.trust_remote_code", dest="trust", action="store_true", help="run the Python code that comes with it")
    add = parser.add_argument_group("reading, as in prep").add_argument
    add("--text-field", action="append", metavar="FIELD", help="a.b is nested; repeat the flag to join fields")
    add("--document", choices=TEXT_UNITS, default=document, help=f"what one text is in plain text ({document})")
    add("--format", choices=[each for each in FORMATS if each not in TOKEN_FORMATS], help="overrides the extension")
    add("--encoding", metavar="NAME", help="of files that are not Unicode, such as cp1252")


def model_of(options: argparse.Namespace) -> ModelConfig:
    if own_place().count > 1:
        raise UserError("This command uses one process. Start it without a launcher, once for each part of the input.")
    asked = load_config(PretrainConfig, None, {"model.transform": options.transform})  # it may come with args
    return replace(asked.model, name=options.model, trust_remote_code=options.trust)


def texts_of(options: argparse.Namespace, inputs: list[str], pair: tuple[str, str] | None = None) -> Texts:
    reading = {key: getattr(options, key) for key in ("text_field", "document", "format", "encoding")}
    return Texts.find(inputs, TextSettings(**reading), pair)
