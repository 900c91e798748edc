"""Files, folders, globs and data sets -> the sources to read, each with its format, and the files left out."""

import glob
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.corpus.store import TOKEN_COUNTS, UNFINISHED
from data_prep.sources import columnar, conllu, fields, json_files, plain_text, tables, token_files
from data_prep.sources.decoding import BOM, SUFFIXES, byte_chunks, is_binary, read_head
from data_prep.sources.record import DELIMITERS, TOKEN_FORMATS, Advance, ReadOptions, Record

_EXTENSIONS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jl"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_READERS = {
    "text": plain_text.read,
    "conllu": conllu.read,
    "json": json_files.read,
    **dict.fromkeys(DELIMITERS, tables.read),
    **dict.fromkeys(["parquet", "arrow"], columnar.read),
    **dict.fromkeys(TOKEN_FORMATS, token_files.read),
}
Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation|(md5|sha\d*|b2|check)_?sums?)(\.(txt|md|rst))?"
    r"|(.*[._]meta(data)?|dataset_infos?|meta(data)?|manifest|config|stats|schema|(data)?package|croissant)\.json"
    r"|(vocab|merges|requirements)\.txt|(vocab|tokenizer)\.json",
    re.IGNORECASE,
)
_SPLIT_WORD = re.compile(r"(?<![^/_.-])(?:(train(?:ing)?)|val(?:id(?:ation)?)?|dev|test|eval)(?![^/_.\d-])")
_NUMBERING = re.compile(r"([\d_-]*|-\d+-of-[\w-]+)(\.\w+){1,2}")  # all that follows the word in test-01.jsonl.gz
_LIKE_A_PATH = re.compile(r".*\w\.[A-Za-z]\w{1,7}|.*/[^\s/]*\*\S*|.*/|[!-~]*[/*][!-~]*|(hf:|~?/|\.\.?/)\S.*")
_AS_DICTS = 'To pass texts from Python, write [{"text": text} for text in texts].'
_LITTER = re.compile(r"[.].*|~\$.*|.*(~|\.(bak|tmp|orig|lock))|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata")


@dataclass(frozen=True)
class InputFile:
    path: Path
    format: str
    size: int
    stamp: str  # changes when the file does

    @classmethod
    def at(cls, path: Path, format: str) -> "InputFile":
        status = path.stat()
        stamp = f"{path.resolve()} {format} {status.st_size} {status.st_mtime_ns}"
        index = token_files.index_of(path) if format == "bin" else None
        if index:
            stamp += f" {index.stat().st_mtime_ns}"
        return cls(path, format, status.st_size, stamp)

    @property
    def name(self) -> str:
        return str(self.path)

    def records(self, options: ReadOptions, advance: Advance) -> Iterator[Record]:
        yield from _READERS[self.format](self.path, replace(options, format=self.format), advance)
        # A file that is cut short just ends early, so nothing else would notice.
        if not self.path.exists() or InputFile.at(self.path, self.format) != self:
            raise UserError(f"{self.path} changed while it was being read. Run again once it is complete.")


def format_by_extension(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in SUFFIXES else path
    return _EXTENSIONS.get(name.suffix.lower())


def format_by_content(path: Path, options: ReadOptions, may_be_titled: bool = True) -> str | None:
    """Return the format that the file's first bytes show, or None for one such as an image or a zip file."""
    head = read_head(byte_chunks(path), 1 << 16)[: 1 << 16]
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if is_binary(head, options.encoding) or head.startswith((b"%PDF", b"PK\3\4")) or head[257:262] == b"ustar":
        return None
    text = head.decode(json.detect_encoding(head), "ignore").lstrip(BOM)
    if re.match(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:|\s*\[\s*"[^\n]*"\s*(,\s*["\]]|\]\s*$)', text):
        return "json"
    lines = [line + "\n" for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")[: tables.SAMPLE_LINES]]
    first = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if "\t" in first and conllu.parse_row(first.rstrip()):
        return "conllu"
    if not may_be_titled and not re.search(r'(?i)(^|[,;\t|])"?text"?([,;\t|]|$)', first):
        return "text"
    for table in tables.find_readings(lines, replace(options, format="csv")):
        is_regular = table.fit >= 0.95 and len(table.below) > 2 and re.fullmatch(r"[\w.#-]*", "".join(table.header))
        if len(table.header) > 1 and (is_regular or (table.is_named and table.fit >= 0.5)):
            return "tsv" if table.delimiter == "\t" else "csv"
    return "text"


def format_of(path: Path, options: ReadOptions) -> str:
    """Return the format to read a file in. Since any format may be saved as .txt, the content decides for text."""
    known = options.format or format_by_extension(path) or ("bin" if token_files.is_token_file(path) else None)
    if known and (known != "text" or options.format):
        return known
    found = format_by_content(path, options, may_be_titled=not known or bool(options.columns)) or known
    if found == "text" and not known and path.suffix.lower().startswith(".conll"):
        raise UserError(
            f"{path} holds columns of annotation, not prose. Give the text itself, or say how to read the columns "
            "with --format."
        )
    if not found:
        raise UserError(f"{path} is not text, JSON, CSV, TSV, Parquet or Arrow. Unpack or convert it first.")
    return found


@dataclass(frozen=True)
class InMemory:
    """Texts, dicts or a `datasets.Dataset`, passed from Python."""

    name: str
    items: Any
    stamp: str
    format = "memory"
    size = None

    def records(self, options: ReadOptions, advance: Advance) -> Iterator[Record]:
        for number, item in enumerate(self.items, 1):
            if isinstance(item, str | Mapping):
                values = plain_text.PlainText(text=item) if isinstance(item, str) else item
                yield Record(self.name, number, values, unit="item")
            else:
                yield Record(self.name, number, {}, f"it is a {type(item).__name__}, not a text or a dict", "item")


Source = InputFile | columnar.HubFile | InMemory


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # path -> why

    def report_skipped(self) -> None:
        for path, why in self.skipped.items():
            log.info(f"Skipped {path}: {why}.")


def discover(inputs: Inputs, options: ReadOptions, out: Path | None = None) -> Found:
    """Find what to read. `out` is never read, so a corpus may be written inside its input folder."""
    datasets = sys.modules.get("datasets")  # whoever holds a data set has imported it
    if datasets and isinstance(inputs, datasets.Dataset):
        return Found([InMemory("the data set", inputs, inputs._fingerprint)])
    if isinstance(inputs, Mapping) or (datasets and isinstance(inputs, datasets.IterableDataset)):
        raise UserError(
            f"A {type(inputs).__name__} cannot be an input. Pass one split, such as data['train'], or a list of texts. "
            "To stream from the hub, write hf:NAME."
        )
    is_one_path = isinstance(inputs, str | os.PathLike)
    items: list[Any] = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not items:
        raise UserError("No input was given. Name at least one file, folder or glob.")
    if not is_one_path and _are_documents(items):
        stamp = xxhash.xxh3_128()
        for item in items:
            stamp.update(json.dumps(item, default=_spelt_out).encode())
        return Found([InMemory("the list", items, stamp.hexdigest())])
    found = Found()
    for number, item in enumerate(items, 1):
        if not is_one_path and not _is_path(item):  # it may be corpus text, so it is not shown
            raise UserError(f"Item {number} of the inputs does not exist and matches no file. {_AS_DICTS}")
        name = os.fspath(item)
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


def _spelt_out(value: Any) -> object:
    """Describe a value in full: the `repr` of an array or tensor of over 1,000 items leaves most of them out."""
    return value.tolist() if math.prod(getattr(value, "shape", ())) > 1000 else repr(value)


def identity(source: Source) -> str:
    return source.name if isinstance(source, columnar.HubFile) else source.stamp


def _is_path(item: object) -> bool:
    """Tell whether the item exists or is written as paths are, so that a mistyped path stays an error."""
    if isinstance(item, str) and len(item) < 1000:
        return bool(_LIKE_A_PATH.fullmatch(item)) or os.path.exists(item)  # noqa: PTH110  (Path's raises on long text)
    return isinstance(item, os.PathLike)


def _are_documents(items: list[Any]) -> bool:
    """Tell dicts and texts from paths. Strings are texts only if most read as prose, and none is a file."""
    names = [item for item in items if isinstance(item, str | os.PathLike)]
    if not names:
        return True
    texts = [name for name in names if isinstance(name, str) and not _is_path(name)]
    if sum(len(text) > 255 or fields.is_prose(text) for text in texts) <= len(items) / 2:
        return False
    for number, item in enumerate(items, 1):
        if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)):  # noqa: PTH113
            raise UserError(f"Item {number} of the inputs is a file, and others read as texts. {_AS_DICTS}")
    log.info(f"The {len(items):,} strings name no files, so each is read as a document.")
    return True


def _expand(name: str, options: ReadOptions, out: Path | None, skipped: dict[str, str]) -> list[Source]:
    if name.startswith(columnar.HUB_PREFIX):
        return list(columnar.hub_files(name))
    path = user_path(name)
    data = Path(f"{str(path).removesuffix('.idx')}.bin")  # Megatron names a pair by what both names begin with
    if (path.suffix == ".idx" or not path.exists()) and data.is_file() and token_files.index_of(data):
        path = data
    if path.is_file():
        return [InputFile.at(path, format_of(path, options))]
    if name and path.exists() and not path.is_dir():
        raise UserError(f"{name} is a pipe or device, which cannot be read twice. Save its text to a file.")
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not name or not matches:
        hint = f" For a data set on the hub, write hf:{name}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
        raise UserError(f"'{name}' does not exist and matches no file. Check the path.{hint}")
    seen: set[Path] = set()
    paths = [file for match in matches for file in _walk(match, options, out, skipped, seen)]
    files = [InputFile.at(file, format) for file, format in _choose(name, paths, options, skipped).items()]
    return list(files if options.all_splits else _training_files(name, files, skipped))


def _walk(
    path: Path, options: ReadOptions, out: Path | None, skipped: dict[str, str], seen: set[Path]
) -> Iterator[Path]:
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
        if "train" not in splits and len(splits) > 1 and not options.all_splits:
            raise UserError(f"{path} has no train split. Name one of its folders: {', '.join(splits)}.")
        for split in splits:
            if split == "train" or len(splits) == 1 or options.all_splits:
                yield from _walk(path / split, options, out, skipped, seen)
            else:
                skipped[str(path / split)] = "not the train split"
    elif (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from (path / entry["filename"] for entry in _saved(path / "state.json", "_data_files"))
    else:
        for child in sorted(path.iterdir()):
            if not _LITTER.fullmatch(child.name):
                yield from _walk(child, options, out, skipped, seen)
            elif child.resolve() != out:
                skipped[str(child)] = "hidden or temporary"


def _saved(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Save the data set again.") from None


def _choose(name: str, paths: list[Path], options: ReadOptions, skipped: dict[str, str]) -> dict[Path, str]:
    """Return the data among the files of a folder or glob, each with its format, and note why the rest is left out."""
    known: dict[Path, str] = {}
    unknown: dict[Path, str] = {}  # any script or log is text, so these count only where there is nothing else
    ids: dict[Path, str] = {}
    present = set(paths)
    for path in paths:
        is_known = format_by_extension(path)
        if path.suffix == ".idx" and path.with_suffix(".bin") in present:
            continue
        is_side_file = not is_known and path.suffix[1:].isalpha() and path.with_suffix("") in present
        if _ABOUT_THE_DATA.fullmatch(path.name) or (is_side_file and Path(path.stem).suffix):
            skipped[str(path)] = "describes the data; name it as an input to read it"
        elif options.format in TOKEN_FORMATS or path.suffix in (".npy", ".ds") or token_files.is_token_file(path):
            ids[path] = options.format or "bin"
        elif is_known:
            known[path] = format_of(path, options)
        else:
            format = format_by_content(path, options)
            if format is None:
                skipped[str(path)] = "not a format that can be read"
            elif format in ("json", "parquet", "arrow") and path.suffix != ".ipynb":
                known[path] = options.format or format
            else:
                unknown[path] = format_of(path, options)

    chosen = known or unknown
    if ids and not chosen:  # other kinds of file hold indexes, masks and the like
        sizes: Counter[str] = Counter()
        for path in ids:
            sizes[path.suffix.strip(".0123456789")] += path.stat().st_size
        kind = "bin" if "bin" in sizes else max(sizes, key=sizes.__getitem__)
        chosen = {path: format for path, format in ids.items() if path.suffix.strip(".0123456789") == kind}
    elif ids and not options.format:
        # Any binary file may be called .bin, so a small one beside text is passed over unless it shows what it is.
        is_larger = sum(path.stat().st_size for path in ids) > sum(path.stat().st_size for path in chosen)
        if is_larger or any(token_files.index_of(path) or _SPLIT_WORD.search(path.name) for path in ids):
            raise UserError(
                f"{name} holds what may be token ids, such as {min(ids).name}, and also {min(chosen).name}. Choose "
                f"with --format bin or --format {chosen[min(chosen)]}, or name the files to read."
            )
    for path in sorted((unknown.keys() | ids.keys()) - chosen.keys()):
        skipped[str(path)] = "another kind of file than the rest; name it as an input to read it"
    return chosen


def _training_files(name: str, files: list[InputFile], skipped: dict[str, str]) -> list[InputFile]:
    """Leave out what is named as a test or validation split: beside a train split, or by that word and a number."""
    if len(files) < 2:
        return files
    root = len(os.path.commonpath([file.path.absolute() for file in files]))
    words = [_SPLIT_WORD.search(file.path.absolute().as_posix()[root:].lower()) for file in files]
    beside_training = {word.string[: word.start()] for word in words if word and word[1]}
    splits = {}
    for file, word in zip(files, words, strict=True):
        if word and not word[1]:
            before = word.string[: word.start()]
            if before in beside_training or (before[-1:] in "/" and _NUMBERING.fullmatch(word.string[word.end() :])):
                splits[file] = word[0]
    if len(splits) < len(files):
        skipped.update({file.name: "not the train split; name it as an input to read it" for file in splits})
        return [file for file in files if file not in splits]
    if len(set(splits.values())) > 1:
        raise UserError(f"{name} has no train split, but {' and '.join(sorted(set(splits.values())))}. Name the files.")
    return files
