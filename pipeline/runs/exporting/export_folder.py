"""A folder that a model is exported to, again and again, and in which the user may write too. See owned.py."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from data_prep.common import durable
from data_prep.common.notices import log
from pipeline.runs.owned import FileList, describe_file, free_name, is_as_listed, read_list, write_list
from pipeline.runs.upgrade import UNLISTED_CARD

CARD = "README.md"
NEW_CARD = "README.new.md"
WEIGHT_INDEX = "model.safetensors.index.json"


@contextmanager
def updating_export(folder: Path) -> Iterator[Path]:
    """Yields the place to export to. What is written there then goes into `folder`."""
    if not folder.exists():
        yield folder
        write_list(folder, _described(folder))
        return
    fresh = durable.unfinished(folder.with_name(f"{folder.name}.new"))
    try:
        yield fresh
        with durable.writing(folder):
            _merge(fresh, folder)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def exported_files(folder: Path) -> list[str]:
    """List what we exported, with one card, be it the user's."""
    return [CARD if name == NEW_CARD else name for name in read_list(folder)]


def missing_from_export(folder: Path, checkpoint: Path | None) -> str | None:
    """Name a file that loading needs, and that is gone or cut short. Without a list, `checkpoint` tells which."""
    needed = [name for name in exported_files(folder) if name != CARD]
    if not needed:
        needed = [WEIGHT_INDEX if (folder / WEIGHT_INDEX).exists() else "model.safetensors", "config.json"]
        with suppress(OSError, ValueError, KeyError):
            needed += json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()
        for pattern in ("tokenizer*", "generation_config.json", "chat_template.*", "*.model", "vocab.*", "merges.txt"):
            needed += [file.name for file in checkpoint.glob(pattern)] if checkpoint else []
    return next((name for name in dict.fromkeys(needed) if not _opens(folder / name)), None)


def _merge(fresh: Path, folder: Path) -> None:
    """Move file by file, so that the user's own stay where they are. After a kill, the next export completes it."""
    ours = read_list(folder)
    if _is_edited_card(folder / CARD, ours) and (folder / CARD).read_bytes() != (fresh / CARD).read_bytes():
        (fresh / CARD).rename(fresh / NEW_CARD)
        log.info(f"{folder / CARD} has your edits, so it stays. The card of this export is {NEW_CARD}.")
    new = _described(fresh)
    aside = free_name(folder.parent, f"{folder.name}-replaced")
    moved = []
    for name in sorted(new.keys() | ours.keys()):
        old = folder / name
        is_ours = is_as_listed(old, ours.get(name)) or is_as_listed(old, new.get(name))
        if name not in new:
            if is_ours:
                old.unlink()
            continue
        if not is_ours and (old.exists() or old.is_symlink()):
            _move(old, aside / name)
            moved.append(name)
        _move(fresh / name, old)
    durable.flush(folder)
    write_list(folder, new)
    if moved:
        log.info(f"{folder} has a new {', '.join(moved)}. What was there may be your work, and is kept in {aside}.")


def _is_edited_card(card: Path, ours: FileList) -> bool:
    if not card.is_file():
        return False
    return describe_file(card) != ours.get(CARD) if ours else not UNLISTED_CARD.fullmatch(card.read_bytes())


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)  # the folder may be a link to another disk


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, framework="numpy")  # holds the header against the file's size
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (OSError, ValueError, SafetensorError):
        return False
    return file.is_file()


def _described(folder: Path) -> FileList:
    return {str(file.relative_to(folder)): describe_file(file) for file in folder.rglob("*") if file.is_file()}
