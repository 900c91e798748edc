"""A folder that a model is exported to, again and again, and in which the user may write too.

A hidden list beside the folder tells our files from theirs. Nothing else is ever deleted or overwritten.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from data_prep.common import durable
from data_prep.common.notices import log
from pipeline.runs.checkpoint import describe_file
from pipeline.runs.upgrade import UNLISTED_CARD

CARD = "README.md"
NEW_CARD = "README.new.md"
WEIGHT_INDEX = "model.safetensors.index.json"


@contextmanager
def updating_export(folder: Path) -> Iterator[Path]:
    """Yields the place to export to. What is written there then goes into `folder`."""
    if not folder.exists():
        yield folder
        durable.write_json(_list_of(folder), _described(folder))
        return
    fresh = durable.unfinished(folder.with_name(f"{folder.name}.new"))
    try:
        yield fresh
        with durable.writing(folder):
            _merge(fresh, folder)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def exported_files(folder: Path) -> list[str]:
    """With one card, be it the user's, and without the files that the user has added."""
    return [CARD if name == NEW_CARD else name for name in _listed(folder)]


def missing_from_export(folder: Path, checkpoint: Path | None) -> str | None:
    """A file that loading needs, and that is gone or cut short. `checkpoint` tells which, if there is no list."""
    needed = [name for name in exported_files(folder) if name != CARD]
    if not needed:
        needed = [WEIGHT_INDEX if (folder / WEIGHT_INDEX).exists() else "model.safetensors", "config.json"]
        with suppress(OSError, ValueError, KeyError):
            needed += json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()
        for pattern in ("tokenizer*", "generation_config.json", "chat_template.*", "*.model", "vocab.*", "merges.txt"):
            needed += [file.name for file in checkpoint.glob(pattern)] if checkpoint else []
    return next((name for name in dict.fromkeys(needed) if not _opens(folder / name)), None)


def _merge(fresh: Path, folder: Path) -> None:
    """File by file, so that the user's own stay where they are. After a kill, the next export completes it."""
    ours = _listed(folder)
    if _is_edited_card(folder / CARD, ours) and (folder / CARD).read_bytes() != (fresh / CARD).read_bytes():
        (fresh / CARD).rename(fresh / NEW_CARD)
        log.info(f"{folder / CARD} has your edits, so it stays. The card of this export is {NEW_CARD}.")
    new = _described(fresh)
    places = (folder.with_name(f"{folder.name}-replaced-{number}") for number in count(1))
    aside = next(place for place in places if not place.exists())
    moved = []
    for name in sorted(new.keys() | ours.keys()):
        old = folder / name
        is_ours = old.is_file() and not old.is_symlink() and describe_file(old) in (ours.get(name), new.get(name))
        if name not in new:
            if is_ours:
                old.unlink()
            continue
        if not is_ours and (old.exists() or old.is_symlink()):
            _move(old, aside / name)
            moved.append(name)
        _move(fresh / name, old)
    durable.flush(folder)
    durable.write_json(_list_of(folder), new)
    if moved:
        log.info(f"{folder} has a new {', '.join(moved)}. What was there may be your work, and is kept in {aside}.")


def _is_edited_card(card: Path, ours: dict[str, Any]) -> bool:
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


def _described(folder: Path) -> dict[str, Any]:
    return {str(file.relative_to(folder)): describe_file(file) for file in folder.rglob("*") if file.is_file()}


def _listed(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        files = json.loads(_list_of(folder).read_bytes()).items()
        # A run folder may come from a stranger, and what is listed may be deleted.
        return {name: entry for name, entry in files if not Path(name).is_absolute() and ".." not in Path(name).parts}
    return {}


def _list_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.files.json")
