"""A tokenizer made from a model's own: all but the vocabulary stays, and that is replaced or extended."""

from __future__ import annotations

import copy
import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from data_prep.common.errors import UserError
from data_prep.common.notices import progress
from data_prep.tokenizing.backends import built_from
from data_prep.tokenizing.learning import BYTE_TOKEN, Vocabulary, learn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

MIN_LEARNT = 40  # ids that a new vocabulary must have left for the text
_SPACED_WORD = re.compile("▁*[^▁]+|▁+")


class Template:
    """A model's tokenizer, taken apart."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._definition: dict[str, Any] = json.loads(backend.to_str()) if backend else {"model": {"type": None}}
        if self._definition["model"]["type"] not in ("BPE", "WordPiece", "Unigram"):
            raise UserError(
                f"The model's tokenizer, a {type(tokenizer).__name__}, is not a WordPiece, BPE or Unigram model "
                "of the tokenizers library, so no other can be made from it. Train a new one with --kind."
            )
        self._ids = dict(sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]))
        self._added = [token["content"] for token in self._definition["added_tokens"]]
        self._vocabulary = _vocabulary_of(self._definition)
        self._joins_digits = any(re.fullmatch("▁?[0-9]{2,}|▁[0-9]", token) for token in self._ids)

    def check_size(self, vocab_size: int) -> None:
        least = len(self._reserved()) + MIN_LEARNT
        if vocab_size < least:
            raise UserError(f"--vocab-size {vocab_size} is too small: this kind of tokenizer needs at least {least}.")

    def retrained(self, texts: list[str], vocab_size: int) -> Tokenizer:
        old = self._vocabulary
        reserved = self._reserved()
        # Byte-level characters are ordinary pieces, and Unigram must not prefer them for their score.
        scores = {token: old.scores.get(token, 0.0) if len(token) > 1 else -20.0 for token in reserved}
        new = Vocabulary(old.settings, scores, old.unknown, old.is_byte_level)
        learn(new, self._words(texts), vocab_size - len(reserved), is_extension=False, join_digits=self._joins_digits)
        # Classes and configs count on low ids, such as RoBERTa's padding, and on T5's sentinels being last.
        special = [token for token in self._ids if token in self._added or token == old.unknown]
        low = min(len(new.scores), len(self._ids)) // 2
        placed = set(special)
        tokens = [token for token in new.scores if token not in placed]
        for token in special:
            tokens.insert(self._ids[token] if self._ids[token] < low else len(tokens), token)
        return self._with(new, {token: id for id, token in enumerate(tokens)})

    def extended(self, texts: list[str], count: int) -> Tokenizer:
        old = self._vocabulary
        # An added token past the model's vocabulary would be renumbered on loading, so it becomes part of it.
        lowest = min(old.scores.values())
        scores = {token: old.scores.get(token, lowest) for token in self._ids}
        new = Vocabulary(old.settings, scores, old.unknown, old.is_byte_level, list(old.merges))
        learn(new, self._words(texts), count, is_extension=True, join_digits=self._joins_digits)
        learnt = [token for token in new.scores if token not in self._ids]
        first = max(self._ids.values()) + 1
        extended = self._with(new, self._ids | {token: id for id, token in enumerate(learnt, first)})
        if self._ids.items() - extended.get_vocab().items():
            raise UserError("This tokenizer has gaps in its ids, which an extension would not keep. Use --like.")
        return extended

    def _reserved(self) -> list[str]:
        """Return the tokens that do not depend on the text."""
        from tokenizers.pre_tokenizers import ByteLevel

        old = self._vocabulary
        tokens = [*self._added, *([old.unknown] if old.unknown else [])]
        if old.settings.get("byte_fallback"):
            tokens += filter(BYTE_TOKEN.fullmatch, self._ids)
        if old.is_byte_level:
            tokens += [
                token for byte in sorted(ByteLevel.alphabet()) for n in (1, 3) for token in old.characters(byte * n)
            ]
        return list(dict.fromkeys(tokens))

    def _words(self, texts: list[str]) -> Counter[str]:
        """Count the words that the tokenizer's model would be given."""
        backend = self.tokenizer.backend_tokenizer
        added = re.compile("|".join(map(re.escape, sorted(self._added, key=len, reverse=True))) or "(?!)")
        words = Counter[str]()
        with progress("Counting words", sum(map(len, texts))) as advance:
            for text in texts:
                for part in added.split(text):
                    normal = backend.normalizer.normalize_str(part) if backend.normalizer else part
                    splitter = backend.pre_tokenizer
                    found = [word for word, _ in splitter.pre_tokenize_str(normal)] if splitter else [normal]
                    if self._vocabulary.is_sentencepiece:  # Llama's model is given the whole text as one word
                        found = [word for piece in found for word in _SPACED_WORD.findall(piece)]
                    words.update(found)
                advance(len(text))
        del words[""]
        return words

    def _with(self, vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
        definition = self._definition | {
            "model": vocabulary.as_model(ids),
            "added_tokens": [token | {"id": ids[token["content"]]} for token in self._definition["added_tokens"]],
            "post_processor": _renumbered(self._definition["post_processor"], ids),
            "padding": None,
            "truncation": None,
        }
        tokenizer = copy.copy(self.tokenizer)
        tokenizer._tokenizer = built_from(definition)  # `backend_tokenizer` has no setter
        return tokenizer


def _vocabulary_of(definition: dict[str, Any]) -> Vocabulary:
    settings = dict(definition["model"])
    entries = settings.pop("vocab")
    merges = [(left, right) for left, right in settings.pop("merges", [])]
    is_byte_level = '"ByteLevel"' in json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    if settings["type"] == "Unigram":
        unknown = None if settings["unk_id"] is None else entries[settings["unk_id"]][0]
        return Vocabulary(settings, dict(entries), unknown, is_byte_level)
    return Vocabulary(settings, dict.fromkeys(entries, 0.0), settings["unk_token"], is_byte_level, merges)


def _renumbered(processor: dict[str, Any] | None, ids: dict[str, int]) -> dict[str, Any] | None:
    """Give a post-processor the new ids of the tokens that it puts around a text."""
    if processor is None:
        return None
    changes: dict[str, Any] = {
        role: [processor[role][0], ids[processor[role][0]]] for role in {"cls", "sep"} & processor.keys()
    }
    if "processors" in processor:
        changes["processors"] = [_renumbered(each, ids) for each in processor["processors"]]
    if "special_tokens" in processor:
        changes["special_tokens"] = {
            name: entry | {"ids": [ids[token] for token in entry["tokens"]]}
            for name, entry in processor["special_tokens"].items()
        }
    return processor | changes
