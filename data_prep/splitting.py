"""Which split a document goes to, and whether it repeats another."""

import xxhash

from data_prep.documents import Document
from data_prep.settings import Settings


def content_hash(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode("utf-8", "surrogatepass"))


class Splitter:
    def __init__(self, settings: Settings) -> None:
        self._deduplicate = settings.deduplicate
        self._threshold = 0 if settings.validation_files else int(settings.validation * 2**64)
        self.held_out: set[bytes] = set()  # validation documents, where the content does not decide the split
        self.seen: set[bytes] = set()

    def is_held_out(self, key: bytes) -> bool:
        return int.from_bytes(key[:8]) < self._threshold

    def assign(self, document: Document, is_validation: bool) -> tuple[bool, bytes]:
        """Whether the document is for validation, and its hash. Marks it as dropped if it must not be stored."""
        key = content_hash(document.text)
        is_validation = is_validation or self.is_held_out(content_hash(document.group) if document.group else key)
        if not is_validation and key in self.held_out:
            document.dropped = "also in validation"
        elif self._deduplicate:
            if key in self.seen:
                document.dropped = "duplicate"
            self.seen.add(key)
        return is_validation, key
