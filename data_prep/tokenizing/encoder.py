"""The guard: a fast back end is used only while it agrees with the reference."""

from __future__ import annotations

import gc
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.corpus.store import digest
from data_prep.tokenizing import backends
from data_prep.tokenizing.backends import PROBES, Backend, Encoded, attempt
from data_prep.tokenizing.words import with_words

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

SPOT_CHECK_CHARS = 1000  # of each batch
LARGE_VOCABULARY = 20_000  # tokens; a smaller tokenizer is not worth a pass of the garbage collector


class Disagreement(Exception):
    """A spot check failed, so nothing that the fast back end encoded can be trusted."""


class _Backends(NamedTuple):
    name: str
    reference: Backend
    decode: Callable[..., str]
    fast: Backend | None = None
    fast_name: str = ""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, parse_special: bool) -> None:
        self._parse_special = parse_special
        # One pattern for each first character: a search for that alone is fast, and mostly finds nothing.
        special = [] if parse_special else backends.special_strings(tokenizer)
        self._special = {
            first: re.compile("|".join(re.escape(token) for token in special if token[0] == first))
            for first in {token[0] for token in special}
        }
        auto = backends.auto_tokenizer(tokenizer, parse_special)
        definition = backends.definition_of(tokenizer, parse_special)
        # Of everything that decides the ids, so that a rerun notices a changed tokenizer.
        self.fingerprint = digest(definition or [tokenizer.get_vocab(), auto(PROBES)[0].tolist()])
        if definition and _agrees(backends.in_rust(tokenizer.backend_tokenizer), auto, PROBES):
            self._definition = definition
            self._added_tokens = list(tokenizer.get_added_vocab())[:300]
        else:  # it does some or all of its work in Python
            self._backends = _Backends("transformers", auto, tokenizer.decode)

    @cached_property
    def _backends(self) -> _Backends:
        """The back ends, built on first use, when the caller has let go of its tokenizer: XLM-R's takes 300 MB."""
        definition = self._definition
        del self._definition
        if len(definition["model"]["vocab"]) > LARGE_VOCABULARY:
            gc.collect()
        direct, decode = backends.with_tokenizers(definition, self._parse_special)
        added = [f"a {token} b{token}{token}\n" for token in self._added_tokens]
        if definition["model"]["type"] == "BPE":
            name = "fastokens"
            fast = attempt(backends.with_fastokens, definition, self._parse_special)
        else:
            name = "word tables"
            fast = attempt(with_words, definition, direct)
            added = ["".join(added)]  # a call costs milliseconds
        if fast and not _agrees(fast, direct, PROBES + added):
            log.info(f"Not using {name}: the ids differ from AutoTokenizer's for this tokenizer.")
            fast = None
        return _Backends("tokenizers", direct, decode, fast, name)

    @property
    def name(self) -> str:
        return self._backends.fast_name if self.is_fast else self._backends.name

    @property
    def is_fast(self) -> bool:
        return self._backends.fast is not None

    def distrust(self) -> None:
        self._backends = self._backends._replace(fast=None)

    def encode(self, texts: list[str]) -> Encoded:
        """Return all ids and each text's length. A long text comes alone, so that its ids need not be copied."""
        if len(texts) == 1 and len(texts[0]) > backends.LONG_CHARS:
            ids = backends.in_pieces(self._encode, texts[0])
            return ids, np.array([len(ids)])
        return self._encode(texts)

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, without special tokens."""
        return self._backends.decode(ids, skip_special_tokens=True)

    def count_special_strings(self, texts: list[str]) -> int:
        """Count how often a special token's string occurs and is taken for ordinary text."""
        joined = "\n".join(texts)
        return sum(len(pattern.findall(joined)) for first, pattern in self._special.items() if first in joined)

    def measure_fit(self, texts: list[str]) -> Counter[str]:
        """Measure how the tokenizer suits these texts, as sums that can be added up. White space does not count."""
        encoded = attempt(self._backends.reference, texts) if texts else None
        if not encoded:
            return Counter()
        ids, lengths = encoded
        decode = partial(self._backends.decode, skip_special_tokens=not self._parse_special)
        fit = Counter(tokens=len(ids))
        for text, row in zip(texts, np.split(ids, np.cumsum(lengths)[:-1]), strict=True):
            back = attempt(decode, row.tolist()) or ""
            fit["words"] += len(text.split())
            fit["characters"] += _characters(text).total()
            if back != text:
                fit["changed"] += (_characters(text) - _characters(back)).total()
                lost = (_characters(_folded(text)) - _characters(_folded(back))).total()
                fit["lost"] += lost
                # In so small a sample, two texts full of emoji must not pass for a loss throughout the corpus.
                fit["lost_capped"] += min(lost, len(text) // 10)
        return fit

    def _encode(self, texts: list[str]) -> Encoded:
        fast = self._backends.fast
        encoded = attempt(fast, texts) if fast else None
        if fast is None or encoded is None:
            try:
                return self._backends.reference(texts)
            except Exception as error:
                raise UserError(
                    f"The tokenizer raised {type(error).__name__} on a document. One cause is a character that it "
                    "lacks when it has no unknown token. Use a tokenizer that covers the text."
                ) from None
        self._spot_check(fast, texts, *encoded)
        return encoded

    def _spot_check(self, fast: Backend, texts: list[str], ids: np.ndarray, lengths: np.ndarray) -> None:
        if len(lengths) != len(texts) or lengths.sum() != len(ids):
            raise Disagreement
        index = len(ids) % len(texts)  # arbitrary, and the same on every run
        text = texts[index]
        start = lengths[:index].sum()
        sample: Encoded | None = ids[start : start + lengths[index]], lengths
        if len(text) > SPOT_CHECK_CHARS:
            offset = len(ids) % (len(text) - SPOT_CHECK_CHARS)
            text = text[offset : offset + SPOT_CHECK_CHARS]
            sample = attempt(fast, [text])
        if sample and not np.array_equal(sample[0], self._backends.reference([text])[0]):
            raise Disagreement


def _agrees(backend: Backend, reference: Backend, probes: list[str]) -> bool:
    """Compare the ids of the probes. One that makes either raise does not count: the reference then takes over."""
    pairs = [(attempt(reference, [probe]), attempt(backend, [probe])) for probe in probes]
    ids = [(right[0], found[0]) for right, found in pairs if right and found]
    return bool(ids) and all(np.array_equal(*pair) for pair in ids)


def lost_letters(text: str, changed: str) -> float:
    """Return the share of the text's letters and marks that `changed` lacks, case aside."""
    before = _characters(_folded(text))
    letters = Counter({each: count for each, count in before.items() if unicodedata.category(each)[0] in "LM"})
    return (letters - _characters(_folded(changed))).total() / max(1, letters.total())


def _characters(text: str) -> Counter[str]:
    return Counter("".join(unicodedata.normalize("NFC", text).split()))


def _folded(text: str) -> str:
    """Take out what an uncased or NFKC tokenizer gives up on purpose."""
    return unicodedata.normalize("NFKC", text).casefold()
