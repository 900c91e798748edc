"""Files, folders, globs and data set names -> the files to read, in a fixed order, and those left out."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.errors import UserError
from data_prep.sources import hub
from data_prep.sources.files import InputFile, format_by_content, format_by_extension, format_of
from data_prep.sources.record import ReadOptions
from data_prep.store import TOKEN_COUNTS, UNFINISHED

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Source = InputFile | hub.HubFile

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation|\w*sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|meta(data)?|manifest|config|stats|schema|package)\.json",
    re.IGNORECASE,
)
_LITTER = re.compile(r"[.].*|~\$.*|.*(~|\.(bak|tmp|orig|lock))|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata")


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # path -> why


def discover(inputs: Inputs, options: ReadOptions, out: Path | None = None) -> Found:
    """`out` is never read, so a corpus may be written inside its input folder."""
    found = Found()
    names = [os.fspath(item) for item in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not names:
        raise UserError("No input was given. Name at least one file, folder or glob.")
    for name in names:
        try:
            sources = _expand(name, options, out.resolve() if out else None, found.skipped)
        except OSError as error:
            raise UserError(f"{error.filename or name} cannot be read: {error.strerror}.") from None
        if not sources:
            left_out = "".join(f" Skipped {path}: {why}." for path, why in list(found.skipped.items())[:5])
            raise UserError(f"{name} holds no text, JSON, CSV, TSV, Parquet or Arrow file to read.{left_out}")
        found.sources += sources
    found.sources = list({identity(source): source for source in found.sources}.values())
    return found


def identity(source: Source) -> str:
    return source.stamp if isinstance(source, InputFile) else source.name


def _expand(name: str, options: ReadOptions, out: Path | None, skipped: dict[str, str]) -> list[Source]:
    if name.startswith(hub.PREFIX):
        return list(hub.hub_files(name))
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path.expanduser raises on an unknown user)
    if path.is_file():
        return [InputFile.at(path, format_of(path, options))]
    if name and path.is_dir():
        return _choose(list(_walk(path, out, skipped, set())), options, skipped)
    if name and path.exists():
        raise UserError(f"{name} is a pipe or device, which cannot be read twice. Save its text to a file.")
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if name else []  # noqa: PTH207
    if not matches:
        hint = f" For a data set on the hub, write hf:{name}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
        raise UserError(f"'{name}' does not exist and matches no file. Check the path.{hint}")
    seen: set[Path] = set()
    return _choose([file for match in matches for file in _walk(match, out, skipped, seen)], options, skipped)


def _walk(path: Path, out: Path | None, skipped: dict[str, str], seen: set[Path]) -> Iterator[Path]:
    real = path.resolve()
    if real in seen or (out and real.is_relative_to(out)):
        return
    seen.add(real)
    if path.is_file():
        yield path
    elif not path.is_dir():
        if not path.exists():  # a broken link may well be missing data
            raise UserError(f"{path} is a link to nothing. Restore its target or remove it.")
        skipped[str(path)] = "not a regular file"
    elif any((path / name).exists() for name in ("tokenizer_config.json", TOKEN_COUNTS, UNFINISHED)):
        skipped[str(path)] = "a tokenizer, model or prepared corpus"
    elif (path / "dataset_dict.json").is_file():
        splits = _saved(path / "dataset_dict.json", "splits")
        if "train" not in splits and len(splits) > 1:
            raise UserError(f"{path} has no train split. Name one of its folders: {', '.join(splits)}.")
        for split in splits:
            if split == "train" or len(splits) == 1:
                yield from _walk(path / split, out, skipped, seen)
            else:
                skipped[str(path / split)] = "not the train split"
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from (path / entry["filename"] for entry in _saved(path / "state.json", "_data_files"))
    else:
        for child in sorted(path.iterdir()):
            if not _LITTER.fullmatch(child.name):
                yield from _walk(child, out, skipped, seen)
            elif child.resolve() != out:
                skipped[str(child)] = "hidden or temporary"


def _saved(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Save the data set again.") from None


def _choose(paths: list[Path], options: ReadOptions, skipped: dict[str, str]) -> list[Source]:
    """Any script or log is text, so text of an unknown extension counts only where there is nothing else."""
    chosen: list[Source] = []
    doubtful: list[Path] = []
    for path in paths:
        if _ABOUT_THE_DATA.fullmatch(path.name):
            skipped[str(path)] = "describes the data; name it as an input to read it"
        elif format_by_extension(path):
            chosen.append(InputFile.at(path, format_of(path, options)))
        elif (format := format_by_content(path, options)) is None:
            skipped[str(path)] = "not a format that can be read"
        elif format in ("text", "csv", "tsv") or path.suffix == ".ipynb":
            doubtful.append(path)
        else:
            chosen.append(InputFile.at(path, options.format or format))
    if not chosen:
        return [InputFile.at(path, format_of(path, options)) for path in doubtful]
    skipped.update({str(path): "unknown extension; name it as an input to read it" for path in doubtful})
    return chosen
