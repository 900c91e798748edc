"""A finished corpus, opened for reading."""

import copy
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.corpus import store
from data_prep.corpus.blocks import Blocks, Stream
from data_prep.corpus.history import Input, read_inputs
from data_prep.tokenizing.loading import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class Corpus(os.PathLike[str]):
    """Tokenized documents on disk, in the splits `train` and `validation`. It serves as the path of its folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        manifest = store.read_manifest(user_path(path))
        self.path = user_path(path).resolve()
        self._use(manifest)

    def _use(self, manifest: dict[str, Any]) -> None:
        self.fingerprint: str = manifest["fingerprint"]
        self.tokenizer_fingerprint: str = manifest["tokenizer_fingerprint"]
        self.block_size: int = manifest["block_size"]
        self.vocab_size: int = manifest["vocab_size"]
        self.framing = store.Framing(**manifest["framing"])
        self.document_start: list[int] = manifest.get("document_start", [])
        self.counts: dict[str, Any] = manifest["counts"]
        self._streams = {name: Stream(self.path, manifest["splits"][name], manifest["dtype"]) for name in store.SPLITS}
        self._token_counts: str = manifest.get("token_counts", store.TOKEN_COUNTS)
        self._earlier: dict[str, str] = manifest.get("earlier", {})
        self._input_lists: list[str] = manifest.get("inputs", [])
        self._inputs: list[Input] | None = None  # read when needed: there may be millions

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def load_tokenizer(self) -> "Tokenizer":
        """The `AutoTokenizer` stored with the corpus."""
        return load_tokenizer(self.path / store.TOKENIZER)

    def token_counts(self, split: str = "train") -> np.ndarray:
        """How often each id occurs in the split's stream, separators included."""
        return store.read_array(self.path / self._token_counts)[store.SPLITS.index(_checked(split))]

    def documents(self, split: str = "train") -> Iterator[np.ndarray]:
        """Each document's ids, without `document_start` and the separator."""
        return self._streams[_checked(split)].documents(len(self.document_start))

    def document(self, split: str, number: int) -> np.ndarray:
        """The ids of one of `documents(split)`, counted from 0."""
        return self._streams[_checked(split)].document(number, len(self.document_start))

    def origin(self, split: str, number: int) -> str | None:
        """The input and record that the document came from. None in a corpus from an earlier release."""
        if (origin := self._streams[_checked(split)].origin(number)) is None:
            return None
        if self._inputs is None:
            self._inputs = read_inputs(self.path, self._input_lists)
        index, place, before = origin
        source = self._inputs[index]
        return f"{source.name}, {source.unit} {place}" + (f", record {before + 1}" if before else "")

    def as_of(self, fingerprint: str) -> "Corpus | None":
        """The corpus as it was when it had this fingerprint, before later appends. None if it never had it."""
        if fingerprint == self.fingerprint:
            return self
        if fingerprint not in self._earlier:
            return None
        earlier = copy.copy(self)
        earlier._use(store.read_json_gz(self.path, self._earlier[fingerprint]))
        return earlier

    def blocks(self, split: str = "train", size: int | None = None) -> Blocks:
        """The split cut into framed blocks of `size` ids, by default the size given to `prep`."""
        return Blocks(self._streams[_checked(split)], self.block_size if size is None else size, self.framing)


def open_corpus(path: str | os.PathLike[str]) -> Corpus:
    """Opens what `prep` wrote. A missing, unfinished, damaged or too new corpus raises UserError."""
    return Corpus(path)


def _checked(split: str) -> str:
    if split not in store.SPLITS:
        raise UserError(f"A corpus has no split '{split}'. Use one of: {', '.join(store.SPLITS)}.")
    return split
