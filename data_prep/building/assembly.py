"""Finished shards -> a corpus, inside the workspace: copies removed, counts added up, and the manifest written."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.building.appending import Base, describe_input
from data_prep.building.counts import MAX_LISTED, Tally, check_bad_share, describe_drops
from data_prep.building.settings import Settings
from data_prep.building.sharding import Part
from data_prep.building.workspace import Workspace
from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.copies.overlap import measure_overlap
from data_prep.copies.removal import remove_copies
from data_prep.copies.search import find_copies
from data_prep.corpus import store
from data_prep.corpus.blocks import Stream
from data_prep.sources.discovery import Found
from data_prep.tokenizing.loading import TokenizerSnapshot

Shards = dict[str, list[dict[str, Any]]]  # by split


@dataclass
class Assembler:
    workspace: Workspace
    base: Base | None
    found: Found
    parts: list[Part]
    tokenizer: TokenizerSnapshot
    decode: Callable[[list[int]], str]
    framing: store.Framing
    document_start: list[int]
    settings: Settings
    lasting_settings: dict[str, Any]  # those that an append must repeat

    def assemble(self) -> None:
        """Refuses a corpus that lacks shards, or has nothing to train on."""
        folder = self.workspace.folder
        before = self.base.manifest if self.base else {}
        receipts = self._receipts()
        check_bad_share(_tally([receipt["tally"] for receipt in receipts]), self.settings)
        # Of two copies, the one that the user named for validation stays.
        ranked = sorted(receipts, key=lambda receipt: not self.parts[receipt["part"]].is_validation)
        token_counts = self._remove_copies(ranked)
        if self.base:
            token_counts += store.read_array(self.base.folder / before.get("token_counts", store.TOKEN_COUNTS))
        new = {split: [r["splits"][split] for r in receipts if r["splits"][split]] for split in store.SPLITS}
        splits = {split: (before["splits"][split] if before else []) + new[split] for split in store.SPLITS}
        counts = self._counts(receipts, splits, token_counts)
        if not counts["train"]["blocks"]:
            self.workspace.discard()
            raise UserError(_too_small(counts, self.settings.block_size))
        counts["overlap"] = measure_overlap(self._stream(new, "train"), self._stream(new, "validation"), self.decode)

        (folder / store.HISTORY).mkdir(exist_ok=True)
        inputs = self._write_inputs(receipts)
        manifest, files = self._extend(before, token_counts) if before else self._begin(token_counts)
        content = {split: [shard["xxh3_128"] for shard in shards] for split, shards in splits.items()}
        manifest |= {
            "fingerprint": store.digest([content, asdict(self.framing), self.tokenizer.fingerprint]),
            "counts": counts,
            "files": before.get("files", {}) | {name: (folder / name).stat().st_size for name in [*files, inputs]},
            "inputs": [*before.get("inputs", []), inputs],
            "hashes": [*before.get("hashes", []), *(r["hashes"] for r in ranked if r.get("hashes"))],
            "splits": splits,
        }
        durable.write_json(folder / store.MANIFEST, manifest)

    def _receipts(self) -> list[dict[str, Any]]:
        by_part = [self.workspace.receipts(part.index) for part in self.parts]
        if missing := by_part.count(None):
            raise UserError(
                f"{self.workspace.out} cannot be finished: {missing} of {len(by_part)} parts of the input lack shards. "
                "Run every --task with the same inputs and flags, or drop --finish to make the rest here."
            )
        return [receipt for part in by_part for receipt in part or []]

    def _remove_copies(self, receipts: list[dict[str, Any]]) -> np.ndarray:
        """Returns the token counts of what is left."""
        workspace = self.workspace
        verdicts = [np.empty(0, np.uint8)] * len(receipts)
        if self.settings.drops_copies or (self.base and self.settings.keeps_hashes):
            old = self.base.hash_files() if self.base else []
            new = [store.hashes_path(workspace.folder, receipt["hashes"]) for receipt in receipts]
            verdicts = find_copies(old + new, self.settings, workspace.folder / "sorting")[len(old) :]
        total = np.zeros((len(store.SPLITS), self.tokenizer.vocab_size), "<i8")
        for receipt, its_verdicts in zip(receipts, verdicts, strict=True):
            token_counts = store.read_array(workspace.receipt_path(receipt["part"], receipt["number"], ".npy.gz"))
            remove_copies(workspace, receipt, its_verdicts, token_counts, self.settings)
            total += token_counts
        return total

    def _counts(self, receipts: list[dict[str, Any]], splits: Shards, token_counts: np.ndarray) -> dict[str, Any]:
        before = self.base.manifest["counts"] if self.base else {}
        counts = _tally([before] * bool(before) + [receipt["tally"] for receipt in receipts])
        stride = self.settings.block_size - self.framing.added
        for split, shards in splits.items():
            tokens = sum(shard["tokens"] for shard in shards)
            documents = sum(shard["documents"] for shard in shards)
            counts[split] = {"documents": documents, "tokens": tokens, "blocks": tokens // stride}
        formats = Counter(source.format for source in self.found.sources)
        counts["files"] = dict(Counter(before.get("files", {})) + formats)
        listed = before.get("skipped_files", [])
        skipped = [line for path, why in self.found.skipped.items() if (line := f"{path}: {why}") not in listed]
        counts["skipped_files"] = (listed + skipped)[:MAX_LISTED]
        counts["skipped_file_count"] = before.get("skipped_file_count", 0) + len(skipped)
        unknown = self.tokenizer.unknown_id  # GPT-2's is its separator
        is_counted = unknown not in (None, self.framing.separator)
        counts["unknown_tokens"] = int(np.sum(token_counts[:, unknown])) if is_counted else 0
        return counts

    def _stream(self, new: Shards, split: str) -> Stream:
        """Of the whole split, whose old and new shards still lie in two folders."""
        old = self.base.manifest["splits"][split] if self.base else []
        shards = [
            shard | {"name": str(folder.resolve() / store.SHARDS / shard["name"])}
            for folder, some in ((self.workspace.out, old), (self.workspace.folder, new[split]))
            for shard in some
        ]
        return Stream(Path(), shards, store.ids_dtype(self.tokenizer.vocab_size))

    def _write_inputs(self, receipts: list[dict[str, Any]]) -> str:
        units = {int(number): unit for receipt in receipts for number, unit in receipt.get("units", {}).items()}
        rows = [
            describe_input(source, part.is_validation, units.get(number, "line"))
            for part in self.parts
            for number, source in enumerate(part.sources, part.first_input)
        ]
        name = self._history_name("inputs.json.gz")
        store.write_json_gz(self.workspace.folder / name, rows)
        return name

    def _begin(self, token_counts: np.ndarray) -> tuple[dict[str, Any], list[str]]:
        """Writes what a new corpus has beside its shards. Returns the start of its manifest, and those files."""
        folder = self.workspace.folder
        shutil.rmtree(folder / store.TOKENIZER, ignore_errors=True)
        files = {f"{store.TOKENIZER}/{name}": data for name, data in self.tokenizer.files.items()}
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            durable.write_bytes(folder / name, data)
        store.write_array(folder / store.TOKEN_COUNTS, token_counts)
        manifest = {
            "format": store.FORMAT,
            "version": 1,
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "recipe": folder.name,
            "block_size": self.settings.block_size,
            "vocab_size": self.tokenizer.vocab_size,
            "dtype": store.ids_dtype(self.tokenizer.vocab_size),
            "framing": asdict(self.framing),
            "document_start": self.document_start,  # not in `framing`, where earlier releases allow no other key
            "settings": self.lasting_settings,
        }
        return manifest, [store.TOKEN_COUNTS, *files]

    def _extend(self, before: dict[str, Any], token_counts: np.ndarray) -> tuple[dict[str, Any], list[str]]:
        """The same for an append. No file of the corpus is changed, since a run may be reading it."""
        counts_name = self._history_name("token_counts.npy.gz")
        before_name = self._history_name("before.json.gz")
        store.write_array(self.workspace.folder / counts_name, token_counts)
        store.write_json_gz(self.workspace.folder / before_name, before)
        earlier = before.get("earlier", {}) | {before["fingerprint"]: before_name}
        return before | {"version": 2, "token_counts": counts_name, "earlier": earlier}, [counts_name, before_name]

    def _history_name(self, kind: str) -> str:
        return f"{store.HISTORY}/{self.workspace.folder.name}.{kind}"


def _tally(parts: list[dict[str, Any]]) -> dict[str, Any]:
    tally = Tally()
    for part in parts:
        tally.add(part)
    return tally.as_json()


def _too_small(counts: dict[str, Any], block_size: int) -> str:
    summary = f"{counts['read']:,} documents read, {describe_drops(counts)}"
    if not counts["train"]["tokens"] and not counts["validation"]["tokens"]:
        return f"The corpus is empty: {summary}. Check the inputs, --text-field and any filters."
    return (
        f"The corpus is too small for one block of {block_size}: {summary}, {counts['train']['tokens']:,} tokens for "
        f"training and {counts['validation']['tokens']:,} for validation. Add text, or lower --block-size."
    )
