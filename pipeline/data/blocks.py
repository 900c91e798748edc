"""Corpora as a source of batches for pretraining."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from data_prep import Corpus, open_corpus
from data_prep.corpus.blocks import Blocks
from pipeline.batch import Arrays, Tensors
from pipeline.data.hashing import Purpose, mix
from pipeline.data.order import Segment
from pipeline.data.resizing import Cut, SourceOrder


@dataclass(slots=True)  # not frozen, which would make each row slower to build
class Sample:
    blocks: Blocks
    index: int
    key: int  # decides its masks


def read_blocks(samples: Sequence[Sample]) -> np.ndarray:
    """A row for each sample, with one call to each corpus."""
    rows_of: dict[Blocks, list[int]] = {}
    for row, sample in enumerate(samples):
        rows_of.setdefault(sample.blocks, []).append(row)
    parts = [blocks.stacked([samples[row].index for row in rows]) for blocks, rows in rows_of.items()]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts)[np.concatenate([*rows_of.values()]).argsort()]


Collate = Callable[[Sequence[Sample]], Arrays]


@dataclass(frozen=True)
class BlockRows:
    count: int
    sample: Callable[[int], Sample]
    collate: Collate

    def __len__(self) -> int:
        return self.count

    def arrays(self, rows: Sequence[int]) -> Arrays:
        return self.collate([self.sample(row) for row in rows])


def validation_rows(blocks: Blocks, most: int, collate: Collate) -> BlockRows:
    """Evenly spread blocks, whose masks depend on the block alone: not on the run, batch size or process count."""
    count = min(most, len(blocks))

    def sample(row: int) -> Sample:
        index = row * len(blocks) // count
        return Sample(blocks, index, mix(Purpose.VALIDATION, index))

    return BlockRows(count, sample, collate)


@dataclass(frozen=True)
class BlockSource:
    """The training blocks of one segment. The dicts are keyed by corpus fingerprint."""

    corpora: dict[str, Corpus]
    names: dict[str, str]
    segment: Segment
    block_size: int
    seed: int
    collate: Collate

    @cached_property
    def blocks(self) -> dict[str, Blocks]:
        return {source: corpus.blocks("train", self.block_size) for source, corpus in self.corpora.items()}

    def rows(self, step: int) -> BlockRows:
        first = self.segment.samples_by(step - 1)
        return BlockRows(self.segment.batch_size, lambda row: self._sample(first + row), self.collate)

    def epochs_by(self, step: int) -> float:
        return self.tokens_by(step) / self.epoch_tokens

    def tokens_by(self, step: int) -> int:
        resized = [pair for pairs in self.segment.resized.values() for pair in pairs]
        blocks = self.segment.samples_by(step) - sum(count for _, count in resized)
        return blocks * self.block_size + sum(size * count for size, count in resized)

    @property
    def epoch_tokens(self) -> int:
        mixed = [blocks for source, blocks in self.blocks.items() if self.segment.weights.get(source)]
        return self.block_size * sum(map(len, mixed))

    def steps_for(self, *, tokens: float | None, epochs: float | None) -> int:
        size = self.block_size
        samples = tokens / size if tokens else (epochs or 1) * (self.epoch_tokens // size)
        start = self.segment.start_step
        return start + ceil(round((samples - self.tokens_by(start) / size) / self.segment.batch_size, 9))

    def passes_by(self, step: int) -> dict[str, float]:
        reads = self.segment.reads_by(step)
        return {
            name: float(sum(count / self._cut(source, size).blocks for size, count in reads.get(source, [])))
            for source, name in self.names.items()
        }

    def samples(self, step: int) -> list[tuple[str, Sample]]:
        """The step's blocks, each with its source."""
        numbers = range(self.segment.samples_by(step - 1), self.segment.samples_by(step))
        return [(self.segment.locate(number)[0], self._sample(number)) for number in numbers]

    def describe(self, step: int) -> str:
        documents: dict[str, set[int]] = {}
        for source, sample in self.samples(step):
            numbers = np.unique(sample.blocks.document_numbers(sample.index))
            documents.setdefault(self.names[source], set()).update(numbers.tolist())
        return "; ".join(f"training documents {sorted(numbers)} of {name}" for name, numbers in documents.items())

    @cached_property
    def orders(self) -> dict[str, SourceOrder]:
        orders = {}
        for source in filter(self.segment.weights.get, self.blocks):
            reads = [(self._cut(source, size), count) for size, count in self.segment.resized.get(source, [])]
            orders[source] = SourceOrder.after(reads, self._cut(source, self.block_size), self.seed)
        return orders

    def _cut(self, source: str, size: int) -> Cut:
        size = size or self.block_size
        corpus = self.corpora[source]
        return Cut(len(corpus.blocks("train", size)), size, size - corpus.framing.added)

    @cached_property
    def _key(self) -> int:
        return mix(self.seed, Purpose.SAMPLE)

    def _sample(self, number: int) -> Sample:
        source, position = self.segment.locate(number)
        return Sample(self.blocks[source], self.orders[source][position], mix(number, after=self._key))


class BlockDataset(Dataset[Tensors]):
    """A corpus's blocks as a torch data set, for a `DataLoader` or `Trainer`. An item is {"input_ids": tensor}."""

    def __init__(self, path: str | os.PathLike[str], split: str = "train", block_size: int | None = None) -> None:
        self._corpus = open_corpus(path)
        self._blocks = self._corpus.blocks(split, block_size)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._corpus.load_tokenizer()

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> Tensors:
        return {"input_ids": torch.from_numpy(self._blocks[index])}
