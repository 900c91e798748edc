"""The output folder while `prep` works on it.

Work goes to OUT/prep-unfinished/RECIPE/, where RECIPE is a hash of inputs, tokenizer and settings. So only the same
job continues it, and a corpus that is being replaced stays whole until the new one is.
"""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_prep.common import durable
from data_prep.common.errors import UserError
from data_prep.corpus import store


def check_out_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a new or empty folder.")
    if out.exists() and any(out.iterdir()) and not (out / store.UNFINISHED).exists() and not store.is_corpus(out):
        raise UserError(f"--out {out} holds something other than a corpus. Name a new or empty folder.")


class Workspace:
    def __init__(self, out: Path, recipe: str, dtype: str, needs_hashes: bool = False, instalment: int = 0) -> None:
        self.out = out
        self._needs_hashes = needs_hashes
        self._prefix = f"append{instalment}-" if instalment else ""
        self._dtype = dtype
        self.root = out / store.UNFINISHED
        self.folder = self.root / recipe
        self.distrust_marker = self.folder / "fast-back-end-disagreed"

    @contextmanager
    def opened(self, shared: bool) -> Iterator[None]:
        """Keeps other runs out, except the tasks of one job array. A failure with nothing to keep leaves no trace."""
        is_new = not self.out.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / "lock").open("a+") as lock:
            try:
                fcntl.flock(lock, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another `prep` is writing to {self.out}. Wait for it to end.") from None
            except OSError:
                pass  # some cluster file systems have no locks
            for name in (store.SHARDS, "receipts"):
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            try:
                yield
            except UserError:
                if not shared and not any(self.root.glob("*/receipts/*.json")):
                    self.remove()
                    if is_new:
                        with suppress(OSError):
                            self.out.rmdir()
                raise

    def stem(self, kind: str, part: int, number: int) -> Path:
        """Where a shard's files are written. `kind` is a split, or `hashes`."""
        return self.folder / store.SHARDS / f"{kind}-{self._prefix}{part:05d}-{number:04d}"

    def receipt_path(self, part: int, number: int, suffix: str = ".json") -> Path:
        return self.folder / "receipts" / f"{part:05d}-{number:04d}{suffix}"

    def receipt(self, part: int, number: int) -> dict[str, Any] | None:
        """Written once a shard is whole. None if the shard is still to be made."""
        with suppress(FileNotFoundError):
            receipt = json.loads(self.receipt_path(part, number).read_bytes())
            shards = filter(None, receipt["splits"].values())
            files = [item for shard in shards for item in store.shard_files(self.folder, shard, self._dtype).items()]
            if hashes := receipt.get("hashes"):
                files.append((store.hashes_path(self.folder, hashes), hashes["bytes"]))
            is_suspect = receipt["fast"] and self.distrust_marker.exists()
            is_suspect |= self._needs_hashes and not hashes  # an earlier release made it
            if not is_suspect and all(path.stat().st_size == size for path, size in files):
                return {**receipt, "part": part, "number": number}
        return None

    def receipts(self, part: int) -> list[dict[str, Any]] | None:
        """All of a part's receipts, or None if any is missing."""
        found: list[dict[str, Any]] = []
        while receipt := self.receipt(part, len(found)):
            found.append(receipt)
            if receipt["is_last"]:
                return found
        return None

    @property
    def has_other_work(self) -> bool:
        """It stays until a corpus is finished here, in case a mistyped flag is all that differs."""
        return any(path.parents[1] != self.folder for path in self.root.glob("*/receipts/*.json"))

    def discard(self) -> None:
        shutil.rmtree(self.folder)

    @property
    def is_assembled(self) -> bool:
        return (self.folder / store.MANIFEST).exists()

    def publish(self) -> None:
        """Moves the assembled corpus into place, manifest last. Repeating it after a kill completes it."""
        manifest = json.loads((self.folder / store.MANIFEST).read_bytes())
        _prune(self.folder, manifest)
        (self.out / store.MANIFEST).unlink(missing_ok=True)
        for name in (store.SHARDS, store.TOKENIZER, store.HISTORY, store.TOKEN_COUNTS, store.MANIFEST):
            new, old = self.folder / name, self.out / name
            if new.is_file() or (new.is_dir() and any(new.iterdir())):
                if old.is_dir():
                    shutil.rmtree(old)
                new.replace(old)

    def publish_append(self) -> None:
        """Puts the new files beside the old. Readers see none of them until the manifest is replaced, in one step."""
        manifest = json.loads((self.folder / store.MANIFEST).read_bytes())
        _prune(self.folder, manifest)
        for name in (store.SHARDS, store.HISTORY):
            for path in list((self.folder / name).iterdir()):
                path.replace(self.out / name / path.name)
            durable.flush(self.out / name)
        (self.folder / store.MANIFEST).replace(self.out / store.MANIFEST)
        durable.flush(self.out)
        _prune(self.out, manifest)

    def remove_if_published(self, manifest: dict[str, Any]) -> None:
        """After a kill between publishing and tidying up."""
        last = Path(manifest["inputs"][-1]).name.partition(".")[0] if "inputs" in manifest else manifest["recipe"]
        folder = self.root / last
        if folder.exists() and not any(folder.glob(f"{store.SHARDS}/*")) and not (folder / store.MANIFEST).exists():
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def _prune(folder: Path, manifest: dict[str, Any]) -> None:
    """Removes what a kill or a distrusted back end left, and the shards that were written again without copies."""
    shards = [*manifest["splits"]["train"], *manifest["splits"]["validation"], *manifest.get("hashes", [])]
    names = {shard["name"] for shard in shards}
    for path in list(folder.glob(f"{store.SHARDS}/*")):
        if path.stem not in names:
            path.unlink()
    for path in list(folder.glob(f"{store.HISTORY}/*")):
        if path.relative_to(folder).as_posix() not in manifest["files"]:
            path.unlink()
