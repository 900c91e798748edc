"""Find word boundaries from token ids alone."""

import json
import unicodedata
from typing import Any

import numpy as np

from data_prep.errors import UserError
from pipeline.objectives.base import special_ids


class WordStarts:
    """Marks the tokens that begin a word. Space, punctuation and special tokens end a word."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError("objective.whole_word needs a tokenizer backed by the tokenizers library. Turn it off.")
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        prefix = description["model"].get("continuing_subword_prefix")
        byte_level = "ByteLevel" in json.dumps([description["pre_tokenizer"], description["decoder"]])
        vocabulary = tokenizer.get_vocab()
        # A token joins the one before it if it can continue a word and that one leaves a word open.
        self.continues = np.zeros(max(vocabulary.values()) + 1, dtype=bool)
        self.leaves_open = np.zeros_like(self.continues)
        for token, number in vocabulary.items():
            if prefix:
                self.continues[number], self.leaves_open[number] = token.startswith(prefix), True
            else:
                text = tokenizer.backend_tokenizer.decode([number]) if byte_level else token.replace("▁", " ")
                text = "\ufffd" if token.startswith("<0x") and int(token[3:5], 16) > 127 else text
                self.continues[number] = _is_in_word(text[:1])
                self.leaves_open[number] = _is_in_word(text[-1:]) or text == " "
        self.continues[special_ids(tokenizer)] = self.leaves_open[special_ids(tokenizer)] = False

    def __call__(self, blocks: np.ndarray) -> np.ndarray:
        starts = np.ones(blocks.shape, dtype=bool)
        starts[:, 1:] = ~(self.continues[blocks[:, 1:]] & self.leaves_open[blocks[:, :-1]])
        return starts


def _is_in_word(character: str) -> bool:
    """Letters, marks and digits; and U+FFFD, as which a part of a character's bytes decodes."""
    return character == "\ufffd" or (character != "" and unicodedata.category(character)[0] in "LMN")
