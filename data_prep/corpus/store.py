"""The corpus format on disk, as docs/corpus-format.md describes it."""

import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.common.notices import progress

FORMAT = "blocktrain-corpus"
VERSION = 2  # only a corpus that was appended to: earlier releases would read the wrong token counts from it
SPLITS = ("train", "validation")
MANIFEST = "manifest.json"
SHARDS = "shards"
TOKENIZER = "tokenizer"
TOKEN_COUNTS = "token_counts.npy.gz"
HISTORY = "history"
UNFINISHED = "prep-unfinished"
ENDS_DTYPE = "<u8"
ORIGINS_DTYPE = np.dtype([("input", "<u4"), ("place", "<u8"), ("before", "<u4")])
CHUNK_BYTES = 1 << 15  # of a .ids file, for each checksum in its .sums file
WRITE_IDS = 1 << 20  # at a time, so that a huge document is never copied whole


@dataclass(frozen=True)
class Framing:
    """`separator` follows each stored document. `opening` and `closing` are added to each block on reading."""

    opening: int | None
    separator: int
    closing: int | None

    @property
    def added(self) -> int:
        return (self.opening is not None) + (self.closing is not None)


def ids_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def write_json_gz(path: Path, value: Any) -> None:
    durable.write_bytes(path, gzip.compress(json.dumps(value).encode(), compresslevel=1, mtime=0))


def read_json_gz(folder: Path, name: str) -> Any:
    try:
        return json.loads(gzip.decompress((folder / name).read_bytes()))
    except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, ValueError):
        raise damaged(folder, f"{name} cannot be read") from None


def write_array(path: Path, array: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.save(buffer, array)
    durable.write_bytes(path, gzip.compress(buffer.getvalue(), compresslevel=1, mtime=0))


def read_array(path: Path) -> np.ndarray:
    try:
        return np.load(io.BytesIO(gzip.decompress(path.read_bytes())))
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise damaged(path.parent, f"{path.name} cannot be read") from None


class ShardWriter:
    """Appends documents to one shard: its ids, where each ends and came from, and checksums of the ids."""

    def __init__(self, stem: Path, vocab_size: int, separator: int, document_start: Sequence[int] = ()) -> None:
        self._stem = stem
        self.dtype = ids_dtype(vocab_size)
        self._frame = np.array([*document_start, separator], self.dtype)
        self._hashes = {suffix: xxhash.xxh3_128() for suffix in (".ids", ".ends", ".origins")}
        self.tokens = 0
        self.documents = 0
        self.token_counts = np.zeros(vocab_size, "<i8")
        for suffix in self._hashes:
            stem.with_suffix(suffix).unlink(missing_ok=True)

    def add(self, ids: np.ndarray, lengths: np.ndarray, origins: np.ndarray | None = None) -> None:
        """`ids` holds the documents end to end, with nothing between them."""
        if not len(lengths):
            return
        stops = np.cumsum(lengths)
        places = np.column_stack([*[stops - lengths] * (len(self._frame) - 1), stops]).ravel()
        frames = np.tile(self._frame, len(lengths))
        for start in range(0, len(ids) + 1, WRITE_IDS):
            here = (start <= places) & (places < start + WRITE_IDS)
            self._add_ids(
                np.insert(ids[start : start + WRITE_IDS].astype(self.dtype), places[here] - start, frames[here])
            )
        self._add_documents(lengths + len(self._frame), origins)

    def add_framed(self, ids: np.ndarray, lengths: np.ndarray, origins: np.ndarray) -> None:
        """Documents as another shard stores them."""
        if len(lengths):
            self._add_ids(ids)
            self._add_documents(lengths, origins)

    def _add_ids(self, ids: np.ndarray) -> None:
        self.token_counts += np.bincount(ids, minlength=len(self.token_counts))
        self._append(".ids", ids)

    def _add_documents(self, lengths: np.ndarray, origins: np.ndarray | None) -> None:
        ends = np.cumsum(lengths) + self.tokens
        self._append(".ends", ends.astype(ENDS_DTYPE))
        if origins is not None:
            self._append(".origins", origins)
        self.tokens = int(ends[-1])
        self.documents += len(lengths)

    def _append(self, suffix: str, array: np.ndarray) -> None:
        self._hashes[suffix].update(array.data)
        with self._stem.with_suffix(suffix).open("ab") as file:
            file.write(array.data)

    def finish(self) -> dict[str, Any] | None:
        """The shard's entry in the manifest, or None if it is empty."""
        if not self.documents:
            return None
        hashes = {suffix[1:]: state.hexdigest() for suffix, state in self._hashes.items()}
        origins = hashes.pop("origins")  # the fingerprint is of the other two
        has_origins = self._stem.with_suffix(".origins").exists()
        # With the content in the name, a reader of a corpus that is then replaced fails and never reads other ids.
        name = f"{self._stem.name}-{digest(hashes)[:8]}"
        sums = b"".join(map(xxhash.xxh3_64_digest, _chunks(self._stem.with_suffix(".ids"))))
        self._stem.with_suffix(".sums").write_bytes(sums)
        for suffix in (".ids", ".ends", ".sums", *[".origins"] * has_origins):
            durable.flush(self._stem.with_suffix(suffix))
            self._stem.with_suffix(suffix).replace(self._stem.with_name(name + suffix))
        entry = {"name": name, "tokens": self.tokens, "documents": self.documents, "xxh3_128": hashes}
        return entry | ({"origins": origins} if has_origins else {})


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=1 << 20) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def hash_file(path: Path) -> str:
    state = xxhash.xxh3_128()
    for chunk in _chunks(path):
        state.update(chunk)
    return state.hexdigest()


def shard_hashes(shard: dict[str, Any]) -> dict[str, str]:
    """By the suffix of the file, without its dot."""
    return shard["xxh3_128"] | ({"origins": shard["origins"]} if "origins" in shard else {})


def verify_file(path: Path, expected: str) -> None:
    """Reads all of a shard's file, and refuses one whose hash is not the manifest's."""
    if hash_file(path) != expected:
        raise damaged(path.parents[1], f"{SHARDS}/{path.name} does not match its checksum")


def verify(folder: Path, task: int = 0, tasks: int = 1) -> None:
    """Reads every shard, or one task's share of them, and the token counts and the tokenizer's JSON files."""
    manifest = read_manifest(folder)
    shards = [shard for split in SPLITS for shard in manifest["splits"][split]][task::tasks]
    sizes = [shard_files(folder, shard, manifest["dtype"]) for shard in shards]
    with progress("Verifying", sum(sum(files.values()) for files in sizes)) as advance:
        for shard, files in zip(shards, sizes, strict=True):
            for path, size in files.items():
                verify_file(path, shard_hashes(shard)[path.suffix[1:]])
                advance(size)
    for name in manifest["files"]:
        if name.endswith(".npy.gz"):
            read_array(folder / name)
        elif name.endswith(".json.gz"):
            read_json_gz(folder, name)
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
        except ValueError:
            raise damaged(folder, f"{name} cannot be read") from None


def shard_files(folder: Path, shard: dict[str, Any], dtype: str) -> dict[Path, int]:
    """A shard's files and their sizes in bytes."""
    stem = folder / SHARDS / shard["name"]
    origins = {stem.with_suffix(".origins"): shard["documents"] * ORIGINS_DTYPE.itemsize} if "origins" in shard else {}
    return {
        stem.with_suffix(".ids"): shard["tokens"] * np.dtype(dtype).itemsize,
        stem.with_suffix(".ends"): shard["documents"] * np.dtype(ENDS_DTYPE).itemsize,
        **origins,
    }


def finish_hashes(draft: Path) -> dict[str, Any]:
    """Gives a file of documents' hashes its name, and returns its entry in the manifest."""
    checksum = hash_file(draft)
    entry = {"name": f"{draft.name}-{checksum[:8]}", "bytes": draft.stat().st_size, "xxh3_128": checksum}
    durable.flush(draft)
    draft.replace(hashes_path(draft.parents[1], entry))
    return entry


def hashes_path(folder: Path, entry: dict[str, Any]) -> Path:
    return folder / SHARDS / f"{entry['name']}.hashes"


def is_corpus(folder: Path) -> bool:
    """Whether `prep` wrote this folder, whatever state it is in."""
    try:
        return (folder / TOKEN_COUNTS).exists() or FORMAT.encode() in (folder / MANIFEST).read_bytes()[:100]
    except OSError:
        return False


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a finished corpus whose files all have the right size."""
    if not folder.exists():
        raise UserError(f"The corpus {folder} does not exist. Check the path, or make it with `prep`.")
    if not (folder / MANIFEST).exists() and (folder / UNFINISHED).exists():
        raise UserError(f"The corpus {folder} is unfinished. Run the same `prep` command again to complete it.")
    if not is_corpus(folder):
        raise UserError(f"{folder} is not a corpus. Make one with `prep INPUT --tokenizer NAME --out FOLDER`.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise UserError(
                f"The corpus {folder} has format {manifest['version']}, and this release reads up to {VERSION}. "
                "Upgrade blocktrain."
            )
        sizes = {folder / name: size for name, size in manifest["files"].items()}
        for split in SPLITS:
            for shard in manifest["splits"][split]:
                sizes |= shard_files(folder, shard, manifest["dtype"])
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder, f"{MANIFEST} cannot be read") from None
    for path, size in sizes.items():
        if not path.is_file():
            raise damaged(folder, f"{path.relative_to(folder)} is missing")
        if (found := path.stat().st_size) != size:
            raise damaged(folder, f"{path.relative_to(folder)} has {found:,} bytes, not {size:,}")
    return manifest


def damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The corpus {folder} is damaged: {cause}. Copy it again, or remake it with `prep --overwrite`.")
