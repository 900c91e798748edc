"""Find fields in records: in any letter case, nested with dots, with the candidates listed when that fails."""

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from statistics import fmean
from typing import Any

from data_prep.common.errors import UserError
from data_prep.sources.decoding import find_bad_character
from data_prep.sources.record import MAX_RECORD_CHARS, TOO_LARGE, BadRecord, Record, TableRow

MISSING: Any = object()
_LETTER = re.compile(r"[^\W\d_]")
_REFERENCE = re.compile(r"://|^www\.|\.\w{2,4}$|\d{3}|[\da-f]{8}|\w_\w")  # an address, file name, id or label
_TOKEN_IDS = ("input_ids", "token_ids")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{4}")


def simplify(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_name(name: str) -> bool:
    """False for what looks like data, which a message must not show."""
    return len(name) <= 64 and len(name.split()) <= 5 and not re.search(r"\s.*[.!?]$|[。\n]", name)


def lookup(fields: Any, name: str) -> Any:
    """Return the value at `a.b.c`, or MISSING. In a list, a number picks an item and a name is sought in each."""
    if isinstance(fields, list):
        first, _, rest = name.partition(".")
        if first.isdecimal():
            item = fields[int(first)] if int(first) < len(fields) else MISSING
            return lookup(item, rest) if rest else item
        found = [value for value in (lookup(item, name) for item in fields) if value is not MISSING]
        return found if found or not fields else MISSING
    if not isinstance(fields, dict | Mapping):
        return None if fields is None else MISSING
    if name in fields:
        return fields[name]
    keys = [key for key in fields if simplify(key) == simplify(name)]
    if keys:
        return fields[keys[0]] if len(keys) == 1 else MISSING
    first, _, rest = name.partition(".")
    return lookup(lookup(fields, first), rest) if rest else MISSING


def value_of(record: Record, name: str) -> Any:
    if record.problem:
        raise BadRecord(record.place, record.problem)
    value = lookup(record.fields, name)
    if value is MISSING:
        others = _listed(field_names([record]), record)
        raise BadRecord(record.place, f"the record has no field '{name}' (it has: {others})")
    return value


def text_of(record: Record, name: str) -> str:
    """Return the field as valid text. Null is empty, and the strings of a list are joined by line ends."""
    value = value_of(record, name)
    text = value if type(value) is str else _as_text(value, record, name)
    if len(text) > MAX_RECORD_CHARS:
        raise BadRecord(record.place, TOO_LARGE)
    bad = find_bad_character(text)
    if bad:
        raise BadRecord(record.place, bad[1])
    return text


def _as_text(value: Any, record: Record, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "blocktrain")
    if isinstance(value, list):
        return "\n".join(_as_text(item, record, name) for item in value)
    if isinstance(value, Mapping):
        inner = _listed([f"{name}.{key}" for key in value], record)
        raise BadRecord(record.place, f"the field '{name}' holds an object, not text; name one of: {inner}")
    kind = "a number" if isinstance(value, Number) and not isinstance(value, bool) else f"a {type(value).__name__}"
    raise BadRecord(record.place, f"the field '{name}' holds {kind}, not text")


def field_names(sample: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in sample for name, _ in _leaves(record.fields)))


def require_field(sample: Sequence[Record], name: str, flag: str) -> None:
    """Refuse a name that none of a file's first records has."""
    if all(lookup(record.fields, name) is MISSING for record in sample):
        choices = _listed(field_names(sample), sample[0])
        raise UserError(f"{sample[0].source} has no field '{name}'. Give {flag} one of: {choices}.")


def find_text_field(sample: Sequence[Record], flag: str = "--text-field") -> str:
    """Find the field called `text`, else the only one that holds letters, else the only one that holds prose."""
    named = [value for value in (lookup(record.fields, "text") for record in sample) if value is not MISSING]
    if named and not any(isinstance(value, Mapping) for value in named):
        return "text"
    first = sample[0]
    names = field_names(sample)
    ids = [name for name in names if simplify(name) in _TOKEN_IDS]
    if ids:
        raise UserError(
            f"{first.source} holds token ids ({ids[0]}), not text. `prep` imports them with --ids-field {ids[0]}. "
            f"If another field holds the text, choose that with {flag}: {_listed(names, first)}."
        )
    values: dict[str, list[str]] = {}
    spelling: dict[str, str] = {}
    for record in sample:
        for name, value in _leaves(record.fields):
            if isinstance(value, str) and _LETTER.search(value):
                values.setdefault(spelling.setdefault(simplify(name), name), []).append(value[:1000])
    prose = [name for name in values if any(map(is_prose, values[name]))]
    candidates = [name for name in values if name in prose or not prose or _rivals(values[name], values[prose[0]])]
    if not candidates:
        raise UserError(f"{first.source} has no field that holds text (it has: {_listed(names, first)}).")
    is_a_column = isinstance(first.fields, TableRow) or len(values[candidates[0]]) > 1
    if len(candidates) == 1 and (is_a_column or is_name(candidates[0])):
        return candidates[0]
    raise UserError(
        f"{first.source}: the text could be in any of these fields: {_listed(list(values), first)}. Choose with {flag}."
    )


def is_prose(text: str) -> bool:
    return sum(bool(_LETTER.search(word)) for word in text.split()) > 1 or bool(_UNSPACED_SCRIPT.search(text))


def _rivals(values: list[str], prose: list[str]) -> bool:
    """Whether a field without spaces, such as proteins or molecules, may be the text as well as the prose."""
    length = fmean(map(len, values))
    is_varied = len(set(values)) > len(values) / 2
    is_reference = any(_REFERENCE.search(value) for value in values)
    return length >= max(10, fmean(map(len, prose)) / 2) and is_varied and not is_reference


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key in value:
            yield from _leaves(value[key], f"{name}.{key}" if name else key)
    elif isinstance(value, list) and value:
        for item in value[:10]:
            yield from _leaves(item, name)
    else:
        yield name, value


def _listed(names: list[str], record: Record, limit: int = 30) -> str:
    """A JSON key that looks like data is left out, since it may be corpus text."""
    has_header = isinstance(record.fields, TableRow)
    shown = [name for name in names if (has_header or is_name(name)) and name.isprintable()][:limit]
    hidden = [f"{len(names) - len(shown)} not shown"] if len(shown) < len(names) else []
    return ", ".join(shown + hidden) or "no fields"
