"""The seam to tokenizer libraries: a back end is a function from texts to (all their ids, each one's length)."""

import json
import threading
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

Encoded = tuple[np.ndarray, np.ndarray]
Backend = Callable[[list[str]], Encoded]


def flatten(rows: list[list[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths


def auto_tokenizer(tokenizer: Any, parse_special: bool) -> Backend:
    options = {"add_special_tokens": False, "split_special_tokens": not parse_special, "verbose": False}
    lock = threading.Lock()  # a call changes the tokenizer's state

    def encode(texts: list[str]) -> Encoded:
        with lock:
            return flatten(tokenizer(texts, **options)["input_ids"])

    return encode


def definition_of(tokenizer: Any, parse_special: bool) -> dict[str, Any] | None:
    """What `AutoTokenizer` really runs, which may differ from the hub's tokenizer.json. None if it is pure Python."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    definition.update(post_processor=None, truncation=None, padding=None)
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    if not parse_special:
        _hide_special_tokens(definition)
    return definition


def _hide_special_tokens(definition: dict[str, Any]) -> None:
    """`split_special_tokens` is not enough: T5's and XLM-R's models hold `</s>` as an ordinary piece too."""
    model = definition["model"]
    # Unicode reserves U+FDD0 for a program's internal use.
    hidden = {t["content"]: f"\ufdd0{t['id']}\ufdd0" for t in definition["added_tokens"] if t["special"]}
    hidden = {token: name for token, name in hidden.items() if len(token) > 1}  # a character has no other spelling
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in hidden]
        return
    if model["type"] == "Unigram":
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): id for piece, id in model["vocab"].items()}
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    for token in definition["added_tokens"]:  # or they would be given new ids
        token["content"] = hidden.get(token["content"], token["content"])


def with_tokenizers(definition: dict[str, Any], parse_special: bool) -> Backend:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.encode_special_tokens = not parse_special
    return lambda texts: flatten([row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)])


def with_fastokens(definition: dict[str, Any], parse_special: bool) -> Backend | None:
    if definition["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(definition["pre_tokenizer"]):
        return None
    from fastokens import Tokenizer

    tokenizer = Tokenizer.from_json_str(json.dumps(definition))

    def encode(texts: list[str]) -> Encoded:
        if any("\u180e" in text for text in texts):  # the one code point on which the two were found to differ
            raise ValueError("fastokens' regex engine takes the Mongolian vowel separator for white space")
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=not parse_special)
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    return encode
