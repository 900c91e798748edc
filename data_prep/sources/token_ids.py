"""The token ids in a record's field, without those that its attention mask hides."""

import re
from contextlib import suppress

import numpy as np

from data_prep.sources import fields
from data_prep.sources.columnar import Row
from data_prep.sources.record import BadRecord, Record

_WRITTEN_OUT = re.compile(r"\s*\[*[-\d,\s]*\]*\s*", re.ASCII)  # as in a CSV file


def ids_of(record: Record, name: str) -> np.ndarray:
    ids = _integers(record, name)
    mask_name = _mask_name(record, name)
    mask = _integers(record, mask_name) if mask_name and len(ids) else ids[:0]
    if not len(mask):
        return ids
    if len(mask) != len(ids):
        raise BadRecord(record.place, f"'{mask_name}' has {len(mask):,} values for the {len(ids):,} ids of '{name}'")
    return ids[mask != 0]


def _mask_name(record: Record, name: str) -> str | None:
    """`chosen_input_ids` has `chosen_attention_mask`. Another field has the plain mask unless `input_ids` does."""
    mask_name, is_paired = re.subn(r"(?i)input[_ -]ids$", "attention_mask", name)
    if not is_paired:
        mask_name = "attention_mask"
        if "input_ids" in record.fields:
            return None
    is_there = mask_name in record.fields or fields.lookup(record.fields, mask_name) is not fields.MISSING
    return mask_name if is_there else None


def _integers(record: Record, name: str) -> np.ndarray:
    """Null is empty, and a batch of one is its row."""
    value: object = record.fields.numbers(name) if isinstance(record.fields, Row) else None
    if value is None:
        value = fields.value_of(record, name)
    with suppress(ValueError, TypeError):
        if isinstance(value, str) and _WRITTEN_OUT.fullmatch(value):
            value = list(map(int, re.findall(r"[-\d]+", value)))
        array = np.asarray([] if value is None else value)
        if array.ndim == 2 and len(array) == 1:
            array = array[0]
        is_whole = array.dtype.kind == "f" and ((np.abs(array) < 2**53) & (array == np.trunc(array))).all()
        if array.ndim == 1 and (array.dtype.kind in "iu" or is_whole or (array.dtype == bool and "mask" in name)):
            return array
    raise BadRecord(record.place, f"the field '{name}' is not one list of integers")
