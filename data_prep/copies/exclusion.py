"""`--exclude`: finds the documents that quote a text of the given files, such as a test set."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import xxhash

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.copies.words import Words, batched
from data_prep.sources import fields
from data_prep.sources.discovery import Inputs, Source, discover
from data_prep.sources.record import SAMPLE_RECORDS, ReadOptions, Record

RUN_WORDS = 13
SHORT_WORDS = 4  # a text of fewer is pointed out, since it may well occur in innocent documents
FILTER_BITS = 24


class Exclusion:
    def __init__(self, files: Inputs, encoding: str | None, text_fields: Sequence[str]) -> None:
        # --format and --document describe the inputs, and these files need not be like them.
        options = ReadOptions(encoding=encoding, all_splits=True)
        found = discover(files, options)
        found.report_skipped()
        self._names = [source.name for source in found.sources]
        try:
            runs = [_runs(source, options, text_fields) for source in found.sources]
        except UserError as error:
            if not re.search("--(format|document|text-field)", str(error)):
                raise
            raise UserError(
                f"{error} But no flag says how to read a file to --exclude: save its texts as JSON Lines or plain text."
            ) from None
        hashes = np.concatenate([hashes for hashes, _ in runs])
        self._hashes, first = np.unique(hashes, return_index=True)
        self._files = np.repeat(np.arange(len(runs)), [len(hashes) for hashes, _ in runs])[first]
        self._lengths = sorted(set().union(*(lengths for _, lengths in runs)))
        self._filter = np.zeros(1 << FILTER_BITS, bool)  # spares most runs the search
        self._filter[self._hashes >> (64 - FILTER_BITS)] = True
        self.fingerprint = xxhash.xxh3_128_hexdigest(self._hashes.astype("<u8").data)

    def find(self, texts: list[str]) -> dict[int, str]:
        """Map the index of each text that quotes a file to the name of the first such file."""
        words = Words(texts)
        count = words.bounds[-1]
        quoted = np.full(len(texts), len(self._names))
        for length in (length for length in self._lengths if length <= count):
            hashes = words.hash(slice(0, count - length + 1), slice(length, count + 1))
            starts = np.flatnonzero(self._filter[(hashes >> (64 - FILTER_BITS)).view(np.int64)])
            places = self._hashes.searchsorted(hashes[starts]) % len(self._hashes)
            owners = words.text_at(starts)
            is_quote = (self._hashes[places] == hashes[starts]) & (starts + length <= words.bounds[owners + 1])
            np.minimum.at(quoted, owners[is_quote], self._files[places[is_quote]])
        return {index: self._names[quoted[index]] for index in np.flatnonzero(quoted < len(self._names)).tolist()}


def _runs(source: Source, options: ReadOptions, named: Sequence[str]) -> tuple[np.ndarray, set[int]]:
    """Return the hashes of the runs in one file, and their lengths."""
    hashes = [np.empty(0, np.uint64)]
    lengths: set[int] = set()
    short: list[str] = []
    texts = _texts(source, options, named)
    for some in iter(lambda: list(islice(texts, 1000)), []):
        places = iter([place for _, place in some])
        for batch in batched([text for text, _ in some]):
            words = Words(batch)
            starts, stops = words.runs(RUN_WORDS)
            hashes.append(words.hash(starts, stops))
            lengths.update(np.unique(stops - starts).tolist())
            short += [
                place for count, place in zip(np.diff(words.bounds), places, strict=False) if 0 < count < SHORT_WORDS
            ]
    if not lengths:
        raise UserError(f"--exclude {source.name} holds no words. Check the file.")
    if short:
        log.warning(
            f"--exclude has {len(short):,} texts of under {SHORT_WORDS} words, the first at {short[0]}. "
            "Each drops every document that contains it."
        )
    return np.concatenate(hashes), lengths


def _texts(source: Source, options: ReadOptions, named: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each text with its place."""
    names = _text_fields(source, options, named)
    if names != ["text"]:
        log.info(f"--exclude reads these fields of {source.name}: {', '.join(filter(fields.is_name, names))}.")
    for record in source.records(options, lambda _: None):
        # Where a record has none of them, or cannot be read, value_of says so: a missed text would go unnoticed.
        for name in [name for name in names if fields.lookup(record.fields, name) is not fields.MISSING] or names:
            value = fields.value_of(record, name)
            for text in _strings(value) if isinstance(value, list) else [fields.text_of(record, name)]:
                yield text, record.place
                if source.format == "text" and "\n" in text:  # its lines may be texts of their own, or one wrapped
                    for number, line in enumerate(text.split("\n"), record.number):
                        yield line, replace(record, number=number).place


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from chain.from_iterable(map(_strings, value))


def _text_fields(source: Source, options: ReadOptions, named: Sequence[str]) -> list[str]:
    """Find those named as the text, and every other that holds prose. A label repeats itself, and does not count."""
    head: list[Record] = []
    values: dict[str, list[str]] = {}  # each field's first, however late in the file they come
    for record in source.records(options, lambda _: None):
        if len(head) < SAMPLE_RECORDS and not record.problem:
            head.append(record)
        for name in fields.field_names([record]):
            if len(values.setdefault(name, [])) < SAMPLE_RECORDS:
                values[name] += [text[:1000] for text in _strings(fields.lookup(record.fields, name)) if text]
    wanted = {fields.simplify(name) for name in (*named, "text")}
    chosen = []
    for name, texts in values.items():
        is_prose = sum(map(fields.is_prose, texts)) > len(texts) / 2
        is_label = len(set(texts)) <= len(texts) / 2 and all(len(text.split()) < RUN_WORDS for text in texts)
        if fields.simplify(name) in wanted or (is_prose and not is_label):
            chosen.append(name)
    return chosen or [fields.find_text_field(head) if head else "text"]
