"""A finished corpus, opened for reading."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data_prep import store
from data_prep.blocks import Blocks, Stream
from data_prep.errors import UserError
from data_prep.tokenizing.loading import load_tokenizer


class Corpus:
    """Tokenized documents on disk, in the splits `train` and `validation`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        manifest = store.read_manifest(Path(path))
        self.path = Path(path).resolve()
        self.fingerprint: str = manifest["fingerprint"]
        self.tokenizer_fingerprint: str = manifest["tokenizer_fingerprint"]
        self.block_size: int = manifest["block_size"]
        self.vocab_size: int = manifest["vocab_size"]
        self.framing = store.Framing(**manifest["framing"])
        self.counts: dict[str, Any] = manifest["counts"]
        self._streams = {name: Stream(self.path, manifest["splits"][name], manifest["dtype"]) for name in store.SPLITS}

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r})"

    def load_tokenizer(self) -> Any:
        """The `AutoTokenizer` stored with the corpus."""
        return load_tokenizer(self.path / store.TOKENIZER)

    def token_counts(self, split: str = "train") -> np.ndarray:
        """How often each id occurs in the split's stream, separators included."""
        return store.read_array(self.path / store.TOKEN_COUNTS)[store.SPLITS.index(_checked(split))]

    def documents(self, split: str = "train") -> Iterator[np.ndarray]:
        """Each document's ids, without its separator."""
        return self._streams[_checked(split)].documents()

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
