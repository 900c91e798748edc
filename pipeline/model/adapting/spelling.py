"""The bytes that a tokenizer's tokens stand for, so that tokens can be compared between tokenizers of any kind."""

import re
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from data_prep.tokenizing.backends import special_tokens
from data_prep.tokenizing.learning import BYTE_TOKEN

CHARACTER_OF = bytes_to_unicode()
BYTE_OF = {character: byte for byte, character in CHARACTER_OF.items()}
ANCHOR = "0"  # stands for the text before a token; no normalizer changes it, or joins it with what follows


class Spelling:
    """A token's text is its bytes, after a space if it starts a word.

    This class knows no marks: it serves tokenizers of characters, and those that mark where a word ends.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self.vocabulary = tokenizer.get_vocab()
        self.added = tokenizer.get_added_vocab()
        self.special = special_tokens(tokenizer)
        self.unknown = tokenizer.unk_token_id

    def text(self, token: str) -> bytes:
        """Return the token's bytes. An added token is not spelt, but stands for itself."""
        return token.encode() if token in self.added else self._read(token)

    def pieces(self, text: bytes) -> list[int]:
        """Return the ids that the tokenizer makes of this text, without the unknown one."""
        return [number for number in self._cut(text) if number != self.unknown]

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """Map each text to its id. Of two tokens with one text, the shorter is the one in use: `A`, not `<0x41>`."""
        ordinary = sorted(self.vocabulary.keys() - self.special, key=lambda token: (-len(token), token))
        return {self.text(token): self.vocabulary[token] for token in ordinary}

    def _read(self, token: str) -> bytes:
        return self.tokenizer.convert_tokens_to_string([token]).strip().encode()

    def _cut(self, text: bytes) -> list[int]:
        return self.tokenizer.encode(text.decode(errors="ignore").strip(), add_special_tokens=False)

    def _normalized(self, text: str) -> str:
        """Normalize the text, but without the space that some normalizers put before a whole text."""
        if not self.backend or not self.backend.normalizer:
            return text
        return self.backend.normalizer.normalize_str(ANCHOR + text).partition(ANCHOR)[2]

    def _longest_first(self, text: bytes) -> list[int]:
        """Cut greedily, and pass over the bytes that no token has."""
        found = []
        while text:
            end = next((end for end in range(len(text), 0, -1) if text[:end] in self.ids), 0)
            found += [self.ids[text[:end]]] if end else []
            text = text[end or 1 :]
        return found


class WordPiece(Spelling):
    """`##` marks what goes on with a word. Punctuation is a word of its own, with or without a space before it."""

    @cached_property
    def prefix(self) -> str:
        return self.backend.model.continuing_subword_prefix if self.backend else "##"

    def _read(self, token: str) -> bytes:
        if token.startswith(self.prefix) and token != self.prefix:
            return token.removeprefix(self.prefix).encode()
        return token.encode() if self._stands_alone(token) else f" {token}".encode()

    def _cut(self, text: bytes) -> list[int]:
        going_on, *words = self._words(text.decode(errors="ignore"))
        texts = [going_on.removeprefix(ANCHOR).encode(), *map(self._read, words)]
        return [number for each in texts for number in self._longest_first(each)]

    def _stands_alone(self, token: str) -> bool:
        return len(token) == 1 and len(self._words(token)) > 1

    def _words(self, text: str) -> list[str]:
        """Split into words. The first is the anchor, with as much of the text as goes on with it."""
        text = ANCHOR + self._normalized(text)
        if not self.backend or not self.backend.pre_tokenizer:
            return text.split()
        return [word for word, _ in self.backend.pre_tokenizer.pre_tokenize_str(text)]


class ByteLevel(Spelling):
    """Each byte is written as one printable character, the space as `Ġ`."""

    def _read(self, token: str) -> bytes:
        return bytes(BYTE_OF[each] for each in token) if BYTE_OF.keys() >= set(token) else token.encode()

    def _cut(self, text: bytes) -> list[int]:
        if text.decode(errors="ignore").encode() == text:  # parts of a character cannot be normalized
            text = self._normalized(text.decode()).encode()
        return [piece.id for piece in self.backend.model.tokenize("".join(CHARACTER_OF[byte] for byte in text))]


class SentencePiece(Spelling):
    """The space is written as `▁`, and a byte of a rare character as `<0xC3>`."""

    def _read(self, token: str) -> bytes:
        return bytes([int(token[3:5], 16)]) if BYTE_TOKEN.fullmatch(token) else token.replace("▁", " ").encode()

    def _cut(self, text: bytes) -> list[int]:
        if not self.backend or text.decode(errors="ignore").encode() != text:
            return self._longest_first(text)
        spelt = re.sub(r"\s", self._space, self._normalized(text.decode()))
        return [piece.id for piece in self.backend.model.tokenize(spelt)]

    def _space(self, match: re.Match[str]) -> str:
        """Spell white space. A line break stays one only where the vocabulary has it."""
        return match[0] if match[0] != " " and match[0].encode() in self.ids else "▁"


def spelling_of(tokenizer: PreTrainedTokenizerBase) -> Spelling:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend:
        steps = str([backend.normalizer, backend.pre_tokenizer, backend.decoder])
        if getattr(backend.model, "end_of_word_suffix", None):
            return Spelling(tokenizer)
        if "ByteLevel" in steps:
            return ByteLevel(tokenizer)
        if getattr(backend.model, "continuing_subword_prefix", None):
            return WordPiece(tokenizer)
        return SentencePiece(tokenizer) if "▁" in steps else Spelling(tokenizer)
    tokens = tokenizer.get_vocab()
    for mark, kind in (("▁", SentencePiece), ("##", WordPiece)):
        if sum(token.startswith(mark) for token in tokens) > len(tokens) / 20:
            return kind(tokenizer)
    return Spelling(tokenizer)
