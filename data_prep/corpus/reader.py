"""A finished corpus, opened for reading."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError, brief
from data_prep.corpus import store
from data_prep.corpus.blocks import Blocks, Stream
from data_prep.corpus.manifest import Input, Manifest, read_manifest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Corpus(os.PathLike[str]):
    """Tokenized documents on disk, in the splits `train` and `validation`. It serves as the path of its folder."""

    def __init__(self, path: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        self.manifest = manifest = manifest or read_manifest(user_path(path))
        self.path: Path = user_path(path).resolve()
        self.fingerprint = manifest.fingerprint
        self.tokenizer_fingerprint = manifest.tokenizer_fingerprint
        self.block_size = manifest.block_size
        self.vocab_size = manifest.vocab_size
        self.framing = manifest.framing
        self.document_start = manifest.document_start
        self.counts = manifest.counts
        self._streams = {split: Stream(self.path, shards, manifest.dtype) for split, shards in manifest.splits.items()}

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def inputs(self) -> list[Input]:
        """The inputs that the corpus was made from. They are read when needed, since there may be millions."""
        return self.manifest.read_inputs(self.path)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Load the `AutoTokenizer` stored with the corpus."""
        from transformers import AutoTokenizer

        folder = self.path / store.TOKENIZER
        try:
            return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False)
        except Exception as error:  # transformers passes on whatever a parser raises
            raise UserError(
                f"The tokenizer '{folder}' cannot be loaded: {brief(error, 300).rstrip('.')}. Make the corpus again "
                "with a tokenizer that AutoTokenizer can load."
            ) from None

    def token_counts(self, split: str = "train") -> np.ndarray:
        """Return how often each id occurs in the split's stream, separators included."""
        return store.read_array(self.path / self.manifest.token_counts)[store.SPLITS.index(_checked(split))]

    def documents(self, split: str = "train") -> Iterator[np.ndarray]:
        """Yield each document's ids, without `document_start` and the separator."""
        return self._streams[_checked(split)].documents(len(self.document_start))

    def document(self, split: str, number: int) -> np.ndarray:
        """Return the ids of one of `documents(split)`, counted from 0."""
        return self._streams[_checked(split)].document(number, len(self.document_start))

    def origin(self, split: str, number: int) -> str | None:
        """Name the input and record that the document came from, or return None if the corpus does not say."""
        origin = self._streams[_checked(split)].origin(number)
        if origin is None:
            return None
        index, place, before = origin
        where = f"{self.inputs[index].name}, {self.inputs[index].unit} {place}"
        return f"{where}, record {before + 1}" if before else where

    def as_of(self, fingerprint: str) -> "Corpus | None":
        """Return the corpus as it was when it had this fingerprint, before later appends. None if it never had it."""
        if fingerprint == self.fingerprint:
            return self
        if fingerprint not in self.manifest.earlier:
            return None
        return Corpus(self.path, self.manifest.as_of(self.path, fingerprint))

    def blocks(self, split: str = "train", size: int | None = None) -> Blocks:
        """Cut the split into framed blocks of `size` ids, by default the size given to `prep`."""
        return Blocks(self._streams[_checked(split)], self.block_size if size is None else size, self.framing)


def open_corpus(path: str | os.PathLike[str]) -> Corpus:
    """Open what `prep` wrote. A missing, unfinished, damaged or too new corpus raises UserError."""
    return Corpus(path)


def _checked(split: str) -> str:
    if split not in store.SPLITS:
        raise UserError(f"A corpus has no split '{split}'. Use one of: {', '.join(store.SPLITS)}.")
    return split
