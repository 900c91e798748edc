"""Group the inputs into parts, divide those among the tasks of a job array, and turn each into shards.

This thread reads, cleans and writes while others encode, on all cores and outside the GIL. With threads and not
processes, `prepare` works from any script or notebook, and the user's function need not be picklable.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from data_prep.building.counts import Tally
from data_prep.building.documents import Cleaner, Document, Splitter, content_hash, read_documents
from data_prep.building.importing import Importer, joined
from data_prep.building.settings import Settings
from data_prep.building.workspace import Workspace
from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.copies import minhash
from data_prep.copies.exclusion import Exclusion
from data_prep.copies.search import row_type
from data_prep.corpus import store
from data_prep.sources.discovery import Source
from data_prep.sources.record import Advance
from data_prep.tokenizing.backends import LONG_CHARS, NoSafeCut
from data_prep.tokenizing.encoder import Encoder

BATCH_CHARS = 1 << 20  # twice that for a fast back end, which needs far less memory a token
DOCUMENT_OVERHEAD = 50  # in characters, so that a batch or shard of tiny documents is bounded too
BATCHES_IN_FLIGHT = 4
FIT_DOCUMENTS = 100  # of each shard, on which the tokenizer's fit is measured
FIT_CHARS = 500  # of each of those


@dataclass
class Part:
    """Consecutive whole files. Their documents are cut into shards by size as they are read."""

    index: int
    is_validation: bool
    sources: list[Source] = field(default_factory=list)
    size: int = 0  # on disk; a streamed file adds nothing
    first_input: int = 0  # the number of its first source among all of the corpus


def plan_parts(train: list[Source], validation: list[Source], part_bytes: float, first_input: int) -> list[Part]:
    parts: list[Part] = []
    numbers = count(first_input)
    for is_validation, sources in ((False, train), (True, validation)):
        is_full = True
        for source in sources:
            number = next(numbers)
            if is_full or source.size is None or source.size >= part_bytes:
                parts.append(Part(len(parts), is_validation, first_input=number))
            parts[-1].sources.append(source)
            parts[-1].size += source.size or 0
            is_full = source.size is None or parts[-1].size >= part_bytes
    return parts


@dataclass(frozen=True)
class Task:
    """Task `index` of `count`. Which task writes a shard never changes what is in it."""

    index: int = 0
    count: int = 1

    def turns(self, parts: list[Part], part_bytes: float) -> dict[int, tuple[int, int]]:
        """Part index -> (turn, n): this task writes the part's shards whose number is `turn` modulo `n`.

        A part larger than a task's fair share is read by several tasks, which take its shards in turn.
        """
        weights = [part.size or part_bytes for part in parts]
        fair_share = sum(weights) / self.count
        loads = [0.0] * self.count
        turns = {}
        for part in sorted(parts, key=lambda part: -weights[part.index]):
            weight = weights[part.index]
            sharing = max(1, min(self.count, round(weight / fair_share)))
            for turn, task in enumerate(sorted(range(self.count), key=loads.__getitem__)[:sharing]):
                loads[task] += weight / sharing
                if task == self.index:
                    turns[part.index] = turn, sharing
        return turns


@dataclass
class _Batch:
    """Documents of both splits, in the order of reading."""

    texts: list[str] = field(default_factory=list)
    ids: list[np.ndarray] = field(default_factory=list)  # of documents that came tokenized
    splits: list[bool] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    origins: list[tuple[int, int, int]] = field(default_factory=list)
    size: int = 0
    place: str = ""  # of a long text, which comes alone


class _Stored(NamedTuple):
    """A batch as it is written."""

    splits: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # ids, lengths and origins
    hashes: bytes
    tokenless: int


@dataclass
class ShardMaker:
    settings: Settings
    cleaner: Cleaner
    splitter: Splitter
    exclusion: Exclusion | None
    encoder: Encoder
    workspace: Workspace
    vocab_size: int
    separator: int
    document_start: list[int]
    importer: Importer | None

    def hold_out(self, part: Part, advance: Advance) -> None:
        """Notes the part's validation documents, so that their copies stay out of training."""
        for document in self._documents(part, advance):
            if part.is_validation or (document.group and self.splitter.is_held_out(content_hash(document.group))):
                self.cleaner.clean(document)
                if not document.dropped:
                    self.splitter.held_out.add(document.key)

    def make(self, part: Part, turn: int, sharing: int, advance: Advance) -> None:
        """Writes those of the part's shards that are this task's and not yet finished."""
        if self.workspace.receipts(part.index):
            advance(part.size)
            return
        cutter = _Cutter(self._documents(part, advance), self.settings.shard_mb * 1e6)
        number = 0
        while number == 0 or not cutter.is_exhausted:
            if number % sharing == turn and not self.workspace.receipt(part.index, number):
                self._write(part, number, cutter)
            else:
                deque(cutter.next_shard(), maxlen=0)
            number += 1

    def _documents(self, part: Part, advance: Advance) -> Iterator[Document]:
        for number, source in enumerate(part.sources, part.first_input):
            place = before = -1
            for document in read_documents(
                source, self.settings, advance, self.settings.validation_group, self.importer
            ):
                before = before + 1 if document.record.number == place else 0  # a JSON array may be all on one line
                place = document.record.number
                document.origin = number, place, before
                yield document

    def _write(self, part: Part, number: int, cutter: "_Cutter") -> None:
        stems = [self.workspace.stem(split, part.index, number) for split in store.SPLITS]
        writers = [store.ShardWriter(stem, self.vocab_size, self.separator, self.document_start) for stem in stems]
        hashes = self.workspace.stem("hashes", part.index, number)
        hashes.write_bytes(b"")
        tally = Tally()
        sample: list[str] = []
        units: dict[int, str] = {}
        self.splitter.seen.clear()
        documents = self._cleaned(cutter.next_shard())
        if self.exclusion and not part.is_validation:
            documents = self.exclusion.marked(documents)
        for stored in self._encoded(self._batches(documents, part, tally, units, sample), tally):
            for writer, arrays in zip(writers, stored.splits, strict=True):
                writer.add(*arrays)
            with hashes.open("ab") as file:
                file.write(stored.hashes)
            if stored.tokenless:
                tally.dropped["no tokens"] += stored.tokenless
        tally.fit = self.encoder.measure_fit(sample)
        token_counts = np.stack([writer.token_counts for writer in writers])
        store.write_array(self.workspace.receipt_path(part.index, number, ".npy.gz"), token_counts)
        receipt = {
            "splits": {split: writer.finish() for split, writer in zip(store.SPLITS, writers, strict=True)},
            "hashes": store.finish_hashes(hashes) if self.settings.keeps_hashes else None,
            "units": units,
            "tally": tally.as_json(),
            "fast": self.encoder.is_fast,
            "is_last": cutter.is_exhausted,
        }
        durable.write_json(self.workspace.receipt_path(part.index, number), receipt)

    def _cleaned(self, documents: Iterator[Document]) -> Iterator[Document]:
        for document in documents:
            self.cleaner.clean(document)
            yield document

    def _batches(
        self, documents: Iterator[Document], part: Part, tally: Tally, units: dict[int, str], sample: list[str]
    ) -> Iterator[_Batch]:
        """Counts every document, notes what each input calls its records, and keeps a sample."""
        batch = _Batch()
        limit = BATCH_CHARS * (2 if self.encoder.is_fast else 1)
        for document in documents:
            if not document.dropped:
                split, key = self.splitter.assign(document, part.is_validation)
            tally.count(document)
            if document.dropped:
                continue
            units[document.origin[0]] = document.record.unit
            if len(sample) < FIT_DOCUMENTS and not self.importer:
                sample.append(document.text[:FIT_CHARS])
            is_long = len(document.text) > LONG_CHARS
            if batch.texts and (is_long or batch.size >= limit):
                yield batch
                batch = _Batch()
            batch.texts.append(document.text)
            if document.ids is not None:
                batch.ids.append(document.ids)
            batch.splits.append(split)
            batch.keys.append(key)
            batch.origins.append(document.origin)
            batch.size += len(document.text) + DOCUMENT_OVERHEAD
            if is_long:
                batch.place = document.record.place
                yield batch
                batch = _Batch()
        if batch.texts:
            yield batch

    def _encoded(self, batches: Iterator[_Batch], tally: Tally) -> Iterator[_Stored]:
        """In order. With two at once, the cores have work while one batch is being converted or checked."""
        with ThreadPoolExecutor(2) as pool:
            pending: deque[Future[_Stored]] = deque()
            for batch in batches:
                pending.append(pool.submit(self._encode, batch))
                if not self.importer:
                    tally.special_strings += self.encoder.count_special_strings(batch.texts)
                while len(pending) >= (1 if batch.size > 8 * LONG_CHARS else BATCHES_IN_FLIGHT):
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _encode(self, batch: _Batch) -> _Stored:
        splits = np.array(batch.splits)
        order = splits.argsort(kind="stable")  # training first, so that one cut divides the ids
        try:
            if self.importer:
                ids, sorted_lengths = joined([batch.ids[index] for index in order.tolist()])
            else:
                ids, sorted_lengths = self.encoder.encode([batch.texts[index] for index in order.tolist()])
        except NoSafeCut as error:
            raise UserError(f"{batch.place}: {error}") from None
        lengths = sorted_lengths[order.argsort()]
        is_stored = lengths > 0
        origins = np.array(batch.origins, store.ORIGINS_DTYPE)
        sides = zip(np.split(ids, [lengths[~splits].sum()]), (is_stored & ~splits, is_stored & splits), strict=True)
        arrays = [(side, lengths[chosen], origins[chosen]) for side, chosen in sides]
        hashes = self._hashes(batch)[is_stored].tobytes() if self.settings.keeps_hashes else b""
        return _Stored(arrays, hashes, int((~is_stored).sum()))

    def _hashes(self, batch: _Batch) -> np.ndarray:
        rows = np.empty(len(batch.keys), row_type(self.settings))
        rows["split"] = batch.splits
        rows["hash"] = np.frombuffer(b"".join(batch.keys), "<u8").reshape(-1, 2)
        if self.settings.near_duplicates:
            rows["minhash"] = minhash.signatures(batch.texts)
        return rows


class _Cutter:
    """Cuts documents into shards by their size as read, so that finding the cuts needs no cleaning or encoding."""

    def __init__(self, documents: Iterator[Document], shard_chars: float) -> None:
        self._documents = documents
        self._shard_chars = shard_chars
        self._next = next(documents, None)

    @property
    def is_exhausted(self) -> bool:
        return self._next is None

    def next_shard(self) -> Iterator[Document]:
        size = 0
        while self._next is not None and size < self._shard_chars:
            size += len(self._next.text) + DOCUMENT_OVERHEAD
            yield self._next
            self._next = next(self._documents, None)
