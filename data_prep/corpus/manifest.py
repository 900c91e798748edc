"""A corpus's manifest. `upgrade` is the only code that knows what earlier releases stored."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from data_prep.common.errors import UserError
from data_prep.common.notices import progress
from data_prep.common.version import VERSION as RELEASE
from data_prep.corpus import store
from data_prep.corpus.store import SPLITS, Framing, HashFile, Shard, damaged

FORMAT = "blocktrain-corpus"
VERSION = 3  # only a corpus that was appended to: earlier releases would misread its history

Counts = dict[str, Any]  # as docs/corpus-format.md lists them
Recount = Callable[[], int | None]  # how many documents the inputs hold, or None if that would take long


class Input(NamedTuple):
    """A file or data set that the corpus was made from."""

    name: str  # as the user gave it
    unit: str  # what its records are called: line, row or item
    identity: str  # a hash of where it is
    stamp: str  # a hash that changes when it does
    is_validation: bool  # of --validation-files


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The keys of manifest.json, which docs/corpus-format.md explains."""

    version: int = 1
    release: str = RELEASE
    tokenizer_fingerprint: str
    recipe: str
    block_size: int
    vocab_size: int
    dtype: str
    framing: Framing
    document_start: list[int]
    settings: dict[str, Any]
    fingerprint: str = ""
    counts: Counts = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    hashes: list[HashFile] = field(default_factory=list)
    splits: dict[str, list[Shard]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    token_counts: str = store.TOKEN_COUNTS
    earlier: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any], recount: Recount | None = None) -> "Manifest":
        stored = upgrade(stored, recount)
        stored["framing"] = Framing(**stored["framing"])
        stored["hashes"] = [HashFile(**entry) for entry in stored["hashes"]]
        stored["splits"] = {split: [Shard(**entry) for entry in stored["splits"][split]] for split in SPLITS}
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})

    def as_json(self) -> dict[str, Any]:
        stored = {"format": FORMAT, **asdict(self)}
        if self.version == 1:
            del stored["token_counts"], stored["earlier"]
        return stored

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in SPLITS for shard in self.splits[split]]

    @property
    def all_files(self) -> set[str]:
        """Every file that `prep` wrote for this corpus, except the manifest."""
        shards = {shard.file(kind) for shard in self.shards for kind in (*shard.checksums, "sums")}
        return shards | {entry.file for entry in self.hashes} | self.files.keys()

    def as_of(self, folder: Path, fingerprint: str) -> "Manifest":
        """Return the manifest of an earlier state. An append only adds shards, so its counts say which it had."""
        state = {"token_counts": store.TOKEN_COUNTS} | store.read_json_gz(folder, self.earlier[fingerprint])
        splits = {}
        for split, shards in self.splits.items():
            totals = accumulate(shard.documents for shard in shards)
            splits[split] = shards[: sum(total <= state["counts"][split]["documents"] for total in totals)]
        return replace(
            self,
            fingerprint=fingerprint,
            counts=state["counts"],
            token_counts=state["token_counts"],
            splits=splits,
            earlier=dict(takewhile(lambda item: item[0] != fingerprint, self.earlier.items())),
        )

    def read_inputs(self, folder: Path) -> list[Input]:
        """Read the inputs, in the order in which the documents' origins number them."""
        return [Input(*row) for name in self.inputs for row in store.read_json_gz(folder, name)]


def upgrade(stored: dict[str, Any], recount: Recount | None = None) -> dict[str, Any]:
    """Return a manifest of any release with all of today's keys.

    Both releases called 0.1.0 misread some tables and JSON files, and each misreading changed the number of documents.
    Where `recount` finds another number, the corpus loses its recipe, so that `prep` does not call it up to date.
    """
    upgraded = {"release": "0.1.0", "token_counts": store.TOKEN_COUNTS, "earlier": {}} | stored
    counts = stored["counts"]
    if "settings" not in stored:  # the first release
        upgraded = {"document_start": [], "settings": {}, "inputs": [], "hashes": []} | upgraded
        upgraded["counts"] = {"special_strings": 0, "fit": {}, "overlap": {"sampled": 0, "found": 0}} | counts
    may_be_misread = "release" not in stored and not upgraded["earlier"] and {"csv", "tsv", "json"} & {*counts["files"]}
    if recount and may_be_misread and recount() not in (None, counts["read"]):
        upgraded["recipe"] = ""
    return upgraded


def is_corpus(folder: Path) -> bool:
    """Tell whether `prep` wrote this folder, whatever state it is in."""
    try:
        return (folder / store.TOKEN_COUNTS).exists() or FORMAT.encode() in (folder / store.MANIFEST).read_bytes()[:100]
    except OSError:
        return False


def is_unfinished(folder: Path) -> bool:
    return (folder / store.UNFINISHED).exists() and not (folder / store.MANIFEST).exists()


def load_manifest(folder: Path, recount: Recount | None = None) -> Manifest:
    """Read the manifest without looking at the files that it lists."""
    try:
        stored = json.loads((folder / store.MANIFEST).read_bytes())
        if stored["version"] > VERSION:
            raise UserError(
                f"The corpus {folder} has format {stored['version']}, and this release reads up to {VERSION}. "
                "Upgrade blocktrain."
            )
        return Manifest.from_json(stored, recount)
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(folder, f"{store.MANIFEST} cannot be read") from None


def read_manifest(folder: Path, recount: Recount | None = None) -> Manifest:
    """Read the manifest of a finished corpus, and check that its files all have the right size."""
    if not folder.exists():
        raise UserError(f"The corpus {folder} does not exist. Check the path, or make it with `prep`.")
    if is_unfinished(folder):
        raise UserError(f"The corpus {folder} is unfinished. Run the same `prep` command again to complete it.")
    if not is_corpus(folder):
        raise UserError(f"{folder} is not a corpus. Make one with `prep INPUT --tokenizer NAME --out FOLDER`.")
    manifest = load_manifest(folder, recount)
    sizes = dict(manifest.files)
    for shard in manifest.shards:
        sizes |= shard.sizes(manifest.dtype)
    for name, size in sizes.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        found = (folder / name).stat().st_size
        if found != size:
            raise damaged(folder, f"{name} has {found:,} bytes, not {size:,}")
    return manifest


def verify(folder: Path, manifest: Manifest, task: int = 0, tasks: int = 1) -> None:
    """Read every shard, or one task's share of them, and the token counts and the tokenizer's JSON files."""
    shards = manifest.shards[task::tasks]
    sizes = [sum(shard.sizes(manifest.dtype).values()) for shard in shards]
    with progress("Verifying", sum(sizes)) as advance:
        for shard, size in zip(shards, sizes, strict=True):
            shard.verify(folder)
            advance(size)
    for name in manifest.files:
        if name.endswith(".npy.gz"):
            store.read_array(folder / name)
        elif name.endswith(".json.gz"):
            store.read_json_gz(folder, name)
        elif name.endswith(".json"):
            try:
                json.loads((folder / name).read_bytes())
            except ValueError:
                raise damaged(folder, f"{name} cannot be read") from None
