"""Load, identify and save an `AutoTokenizer`, and read the framing from it."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.durable import writing
from data_prep.errors import UserError
from data_prep.store import Framing, digest


def load_tokenizer(name: Any) -> Any:
    """By hub name or folder. A tokenizer object is returned as it is."""
    if not isinstance(name, str | os.PathLike):
        return name
    path = Path(name)
    if path.is_file():
        raise UserError(f"The tokenizer {name} is a file. Give the folder that holds it.")
    if not path.exists() and (not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"The tokenizer folder {name} does not exist. Check the path, or run `prep tokenizer`.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(name), trust_remote_code=False)
    except Exception as error:  # transformers passes on whatever the hub client or a parser raises
        cause = str(error).strip().partition("\n")[0][:300].rstrip(". :,")
        raise UserError(
            f"The tokenizer '{name}' cannot be loaded: {cause}. "
            "Give a hub name such as FacebookAI/roberta-base, or a folder that holds a tokenizer."
        ) from None
    if not has_vocabulary(tokenizer):
        raise UserError(f"'{name}' holds no tokenizer vocabulary. Give a folder with tokenizer.json, or a hub name.")
    return tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """From a config.json alone, transformers makes up a tokenizer that holds only special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


@dataclass(frozen=True)
class TokenizerSnapshot:
    """What a corpus keeps of its tokenizer. Taken first, so that one that cannot be saved fails before the work."""

    files: dict[str, bytes]
    fingerprint: str  # of the vocabulary alone: equal wherever the ids mean the same, in any release of transformers
    vocab_size: int
    unknown_id: int | None

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerSnapshot":
        with tempfile.TemporaryDirectory() as folder, writing(Path(folder)):
            tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        if "tokenizer.json" in files:  # half of it is indentation
            files["tokenizer.json"] = re.sub(rb"\n *", b"", files["tokenizer.json"])
        vocabulary = tokenizer.get_vocab()
        return cls(files, digest(vocabulary), max(vocabulary.values()) + 1, tokenizer.unk_token_id)


def find_framing(tokenizer: Any, opening: str | None, separator: str | None, closing: str | None) -> Framing:
    """From what the tokenizer puts around a text. Each override is a token, a role such as `bos`, or `none`."""
    framed = tokenizer("a", verbose=False)["input_ids"]
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    # A decoder's leading BOS is not an opening: it starts a document, and blocks start anywhere.
    is_encoder = len(framed) > 1 and framed[0] == cls and framed[-1] == sep
    usual = [sep] if is_encoder else [tokenizer.eos_token_id, sep, tokenizer.bos_token_id]
    between = _token_id(tokenizer, "--separator", separator, next((id for id in usual if id is not None), None))
    if between is None:
        raise UserError("Documents need a token between them, usually EOS or SEP. Name one with --separator TOKEN.")
    return Framing(
        opening=_token_id(tokenizer, "--opening", opening, cls if is_encoder else None),
        separator=between,
        closing=_token_id(tokenizer, "--closing", closing, sep if is_encoder else None),
    )


def _token_id(tokenizer: Any, flag: str, token: str | None, default: int | None) -> int | None:
    if token is None:
        return default
    if token == "none":
        return None
    is_role = token in ("bos", "eos", "cls", "sep")
    found = getattr(tokenizer, f"{token}_token_id") if is_role else tokenizer.get_vocab().get(token)
    if found is None:
        choices = " ".join(tokenizer.all_special_tokens[:10])
        raise UserError(f"{flag}: the tokenizer has no token '{token}'. Its special tokens are: {choices}")
    return found
