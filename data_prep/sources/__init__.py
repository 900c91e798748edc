"""Files and data sets -> records. What a record means is the caller's business."""

from collections.abc import Iterator

from data_prep.common.notices import log
from data_prep.sources.discovery import Inputs, discover
from data_prep.sources.record import BadRecord, ReadOptions, Record


def read_records(inputs: Inputs, options: ReadOptions | None = None) -> Iterator[Record]:
    """Every record of the inputs, stopping at the first unreadable one. `fields.py` gets values out of them."""
    options = options or ReadOptions()
    found = discover(inputs, options)
    for path, why in found.skipped.items():
        log.info(f"Skipped {path}: {why}.")
    for source in found.sources:
        for record in source.records(options, lambda _: None):
            if record.problem:
                raise BadRecord(record.place, record.problem)
            yield record
