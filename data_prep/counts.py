"""What was read, stored and dropped: added up over shards, checked and put in words."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from data_prep.documents import Document
from data_prep.errors import UserError
from data_prep.settings import TextSettings
from data_prep.store import SPLITS

MAX_LISTED = 1000  # in the manifest
MAX_SHOWN = 10  # on the screen


@dataclass
class Tally:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    bad_records: list[str] = field(default_factory=list)
    text_fields: list[str] = field(default_factory=list)

    def count(self, document: Document) -> None:
        self.read += 1
        if document.field and document.field not in self.text_fields:
            self.text_fields.append(document.field)
        if document.dropped:
            self.dropped[document.dropped] += 1
        if document.error and len(self.bad_records) < MAX_LISTED:
            self.bad_records.append(str(document.error))

    def add(self, other: dict[str, Any]) -> None:
        self.read += other["read"]
        self.dropped.update(other["dropped"])
        self.bad_records = (self.bad_records + other["bad_records"])[:MAX_LISTED]
        self.text_fields = list(dict.fromkeys(self.text_fields + other["text_fields"]))

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "dropped": dict(sorted(self.dropped.items()))}


def check_bad_share(counts: dict[str, Any], settings: TextSettings) -> None:
    """The share is rounded up to whole records, so that a small file may hold one."""
    bad = counts["dropped"].get("bad record", 0)
    if bad and settings.on_error == "stop":
        raise UserError(f"{counts['bad_records'][0]} To leave out bad records, pass --on-error skip.")
    if bad and bad - 1 >= settings.max_bad_share * counts["read"]:
        raise UserError(
            f"{bad:,} of {counts['read']:,} records are bad, more than --max-bad-share {settings.max_bad_share:g} "
            f"allows. Mend them or raise the share. The first is {counts['bad_records'][0]}"
        )


def describe_drops(counts: dict[str, Any]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["dropped"].items())
    return f"{sum(counts['dropped'].values()):,} dropped" + (f" ({reasons})" if reasons else "")


def describe(counts: dict[str, Any], block_size: int) -> str:
    files = ", ".join(f"{count:,} {format}" for format, count in counts["files"].items())
    text_fields = f"; text field: {', '.join(counts['text_fields'])}" if counts["text_fields"] else ""
    stored = sum(counts[split]["documents"] for split in SPLITS)
    lines = [
        f"Files: {files}{text_fields}",
        f"Documents: {counts['read']:,} read = {stored:,} stored + {describe_drops(counts)}",
        f"{'':<10} {'documents':>14} {'tokens':>18} {f'blocks of {block_size}':>16}",
    ]
    for split in SPLITS:
        row = counts[split]
        lines.append(f"{split:<10} {row['documents']:>14,} {row['tokens']:>18,} {row['blocks']:>16,}")
    if unknown := counts["unknown_tokens"]:
        lines.append(f"Unknown tokens: {unknown:,} ({unknown / sum(counts[split]['tokens'] for split in SPLITS):.2%})")
    lines += _listing("Bad records", counts["bad_records"], counts["dropped"].get("bad record", 0))
    lines += _listing("Skipped files", counts["skipped_files"], counts["skipped_file_count"])
    return "\n".join(lines)


def _listing(title: str, items: list[str], total: int) -> list[str]:
    more = [f"  and {total - MAX_SHOWN:,} more: see `prep inspect --json`"] if total > MAX_SHOWN else []
    return [f"{title}:", *(f"  {item}" for item in items[:MAX_SHOWN]), *more] if items else []
