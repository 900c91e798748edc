"""The seam to tokenizer libraries: a back end is a function from texts to (all their ids, each one's length)."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from data_prep.common.errors import UserError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

Encoded = tuple[np.ndarray, np.ndarray]
Backend = Callable[[list[str]], Encoded]
T = TypeVar("T")
LONG_CHARS = 1 << 20  # a longer text is encoded in pieces, since a tokenizer takes over 100 bytes a character
PIECE_CHARS = 2**11 * 3 * 5 * 7  # many divisors, so that a repeating text is met in the same phase at each cut
MAX_PIECES = 5  # that are joined for lack of a safe cut: about LONG_CHARS
CONTEXT_CHARS = 2048
HIDDEN = "\ufdd0"  # marks a token that no text may spell; Unicode reserves it for a program's internal use
_WORD_END = re.compile(r"\S(?=\s)")
PROBES = [
    "The quick brown fox, it's said, CAN'T and won't jump; they'RE 1,234.56 times 12345678901 as lazy.",
    "  two leading, trailing \t \n\n\n    indented\r\nwindows\rmac \u00a0no-break\u2003em\u2028line\u3000wide   ",
    "def f(x):\n\treturn {'a': x**2}  # https://example.org/a_b?c=d&e=%20 <b>&amp;</b> ======== ........",
    "Ærøskøbing naïve Straße İstanbul ΟΔΟΣ ǅ ﬁ ｆｕｌｌ ① ½ x² e\u0301 \u0301a \u212b Ẹ \u1100\u1161\u11a8",
    "Привет, мир! مرحبا بالعالم ١٢٣ שָׁלוֹם नमस्ते दुनिया สวัสดีชาวโลก Ẹ káàárọ̀ Tiếng Việt",
    "你好，世界。こんにちは、カタカナ ｶﾞ 안녕하세요 𠀀𠀁",
    "👩‍👩‍👧‍👦 🇳🇬 👍🏽 ❤️ \u200b\u200d\u00ad\ufeff\u202e \ufffd \U000e0041 \U0010ffff",
    "nul\0bell\x07vt\x0bff\x0cesc\x1b[0m fs\x1cus\x1fdel\x7fnel\x85end",
    "a" * 300 + " " * 70 + "9" * 40 + "\n" * 20 + "ab" * 80,
    "x",
    " ",
]


def attempt(function: Callable[..., T], *arguments: object) -> T | None:
    try:
        return function(*arguments)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in Rust is not an Exception
        return None


def flatten(rows: list[list[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths


class NoSafeCut(UserError):
    """A stretch of text is too long to encode whole, and every cut that was tried changed its ids."""


def in_pieces(backend: Backend, text: str) -> np.ndarray:
    """The ids of a long text, in little memory.

    Each piece is encoded with the text before it as context, whose ids are then dropped. So a piece is never taken
    for the start of a text, and nothing need be known about the tokenizer. Without a safe cut, a piece grows.
    """
    ids = bytearray()  # grows in place, unlike a list of arrays that is then joined
    cuts = [(0, np.empty(0, np.uint32), 0)]  # where a context starts, its ids, and the size of `ids` at its end
    target = PIECE_CHARS
    while True:
        start, context, size = cuts[-1]
        if target - start > MAX_PIECES * PIECE_CHARS:
            raise NoSafeCut(
                "A text has a stretch of over a million characters, such as one letter repeated, that this tokenizer "
                "cannot encode in pieces. Split or shorten its record, or drop it with --max-chars."
            )
        is_last = len(text) - target < PIECE_CHARS
        cut = (backend([text[start:]])[0], start, context) if is_last else _next_piece(backend, text, start, target)
        if cut is None:
            target += PIECE_CHARS
        elif not np.array_equal(cut[0][: len(context)], context):  # text far ahead changes the ids before the last cut
            cuts.pop()
        else:
            ids[size:] = cut[0][len(context) :].tobytes()
            if is_last:
                return np.frombuffer(ids, np.uint32)
            cuts.append((cut[1], cut[2], len(ids)))
            target = cut[1] + PIECE_CHARS


def _next_piece(backend: Backend, text: str, start: int, target: int) -> tuple[np.ndarray, int, np.ndarray] | None:
    """The ids from `start` to a safe cut near `target`; then where the next piece's context starts, and its ids."""
    end = target + 4 * CONTEXT_CHARS
    piece = None
    for next_start in range(target, target + 64):
        window = text[next_start:end]
        across = backend([window])[0]
        half = len(across) // 2
        if not np.array_equal(across[:half], backend([window[:-1]])[0][:half]):
            return None  # as when Unigram puts the odd letters of a run at its start: the ids depend on the run's end
        word_ends = [match.end() for match in _WORD_END.finditer(window, CONTEXT_CHARS, 2 * CONTEXT_CHARS)]
        for size in [*word_ends[:8], *range(CONTEXT_CHARS, CONTEXT_CHARS + 130)]:
            context = backend([window[:size]])[0]
            if np.array_equal(across[: len(context)], context):  # what follows changes nothing before the cut
                break
        else:
            return None
        if piece is None:
            piece = backend([text[start:end]])[0]
        settled = across[len(context) // 2 :]
        if len(context) and np.array_equal(piece[-len(settled) :], settled):  # nor does what precedes the context
            return piece[: len(piece) - len(across) + len(context)], next_start, context
    return None


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """Return those with a role, and those that are only marked as special."""
    marked = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {*tokenizer.all_special_tokens, *marked}


def special_strings(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Longest first. A special token of one character is left out, since text has no other way to spell it."""
    return sorted((token for token in special_tokens(tokenizer) if len(token) > 1), key=len, reverse=True)


def auto_tokenizer(tokenizer: PreTrainedTokenizerBase, parse_special: bool) -> Backend:
    lock = threading.Lock()  # a call changes the tokenizer's state
    special = re.compile("|".join(map(re.escape, special_strings(tokenizer))) or "(?!)")

    def ids(text: str, split: bool = False) -> list[int]:
        return tokenizer(text, add_special_tokens=False, split_special_tokens=split, verbose=False)["input_ids"]

    def ids_of_plain_text(text: str) -> list[int]:
        if not special.search(text):
            return ids(text)
        # In pure Python, `split_special_tokens` also turns off ordinary added tokens, such as ESM's residues.
        rest = special.sub(" ", text)
        if ids(rest, split=True) == ids(rest):
            return ids(text, split=True)
        cuts = [0, *(match.start() + 1 for match in special.finditer(text)), len(text)]
        return [id for start, stop in pairwise(cuts) for id in ids(text[start:stop])]

    def encode(texts: list[str]) -> Encoded:
        with lock:
            return flatten([ids(text) if parse_special else ids_of_plain_text(text) for text in texts])

    return encode


def definition_of(tokenizer: PreTrainedTokenizerBase, parse_special: bool) -> dict[str, Any] | None:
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
    hidden = {t["content"]: f"{HIDDEN}{t['id']}{HIDDEN}" for t in definition["added_tokens"] if t["special"]}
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


def built_from(definition: dict[str, Any]) -> Tokenizer:
    from tokenizers import Tokenizer, models

    model = definition["model"]
    if model["type"] != "Unigram":
        return Tokenizer.from_str(json.dumps(definition))
    # The library's JSON parser misreads the last bit of many scores, which decides how a run such as ------- is cut.
    # An added token takes its id from the model that it is loaded with, so a stand-in that is quick to load has them.
    tokens = {piece: id for id, (piece, _) in enumerate(model["vocab"])}
    stand_in = {"type": "WordLevel", "vocab": tokens, "unk_token": ""}
    tokenizer = Tokenizer.from_str(json.dumps(definition | {"model": stand_in}))
    tokenizer.model = models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    return tokenizer


def with_tokenizers(definition: dict[str, Any], parse_special: bool) -> tuple[Backend, Callable[..., str]]:
    """The back end, and its way from ids to text."""
    tokenizer = built_from(definition)
    tokenizer.encode_special_tokens = not parse_special
    return in_rust(tokenizer), tokenizer.decode


def in_rust(tokenizer: Tokenizer) -> Backend:
    return lambda texts: flatten([row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)])


def with_fastokens(definition: dict[str, Any], parse_special: bool) -> Backend | None:
    if "ByteLevel" not in json.dumps(definition["pre_tokenizer"]):
        return None
    from fastokens import Tokenizer

    tokenizer = Tokenizer.from_json_str(json.dumps(definition))

    def encode(texts: list[str]) -> Encoded:
        if any("\u180e" in text for text in texts):  # the one code point on which the two were found to differ
            raise ValueError("fastokens' regex engine takes the Mongolian vowel separator for white space")
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=not parse_special)
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    return encode
