"""Files, folders, globs and data sets -> the sources to read, each with its format, and the files left out."""

import glob
import json
import math
import os
import re
import sys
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
from data_prep.sources.decoding import BOM, SUFFIXES, first_bytes, is_binary
from data_prep.sources.layout import SAMPLE_LINES, find_layout
from data_prep.sources.record import TOKEN_FORMATS, Advance, ReadOptions, Record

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
    **dict.fromkeys(["csv", "tsv", "quoted-tsv", "unquoted-tsv"], tables.read),
    **dict.fromkeys(["parquet", "arrow"], columnar.read),
    **dict.fromkeys(TOKEN_FORMATS, token_files.read),
}
Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation|(md5|sha\d*|b2|check)_?sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|meta(data)?|manifest|config|stats|schema|package)\.json",
    re.IGNORECASE,
)
_LIKE_A_PATH = re.compile(r"\A[^\n]*(\w\.[A-Za-z]\w{1,7}|/\**)\Z|\A(~|\.{0,2})/")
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
        if format == "bin" and (index := token_files.index_of(path)):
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


def format_by_content(path: Path, options: ReadOptions) -> str | None:
    """None for what cannot be read, such as an image or a zip file."""
    head = first_bytes(path)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if is_binary(head, options.encoding) or head.startswith((b"%PDF", b"PK\3\4")) or head[257:262] == b"ustar":
        return None
    text = head.decode(json.detect_encoding(head), "ignore").lstrip(BOM)
    if re.match(r'\s*(\[\s*)?\{\s*"[^\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]', text):
        return "json"
    lines = [line + "\n" for line in re.split(r"\r\n?|\n", text)[:SAMPLE_LINES]]
    first_word = next((line for line in lines if line.strip() and not line.startswith("#")), "")
    if "\t" in first_word and conllu.parse_row(first_word.rstrip()):
        return "conllu"
    layout = find_layout(lines, replace(options, format="csv"))
    if layout and len(layout.header) > 1 and layout.fit >= (0.5 if layout.is_named else 0.95):
        looks_named = all(re.fullmatch(r"[\w.#-]*", name) for name in layout.header)
        if layout.is_named or (looks_named and len(lines) > 3):
            return "tsv" if layout.delimiter == "\t" else "csv"
    return "text"


def format_of(path: Path, options: ReadOptions) -> str:
    """For a file that the user named. Spreadsheets export tables as .txt, so naming a field looks inside those."""
    known = options.format or format_by_extension(path) or ("bin" if token_files.is_token_file(path) else None)
    if known and (known != "text" or options.format or not options.columns):
        return known
    found = format_by_content(path, options)
    if found == "text" and not known and path.suffix.lower().startswith(".conll"):
        raise UserError(
            f"{path} holds columns of annotation, not prose. Give the text itself, or say how to read the columns "
            "with --format."
        )
    if found:
        return found
    raise UserError(f"{path} is not text, JSON, CSV, TSV, Parquet or Arrow. Unpack or convert it first.")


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
    """`out` is never read, so a corpus may be written inside its input folder."""
    if dataset := _as_dataset(inputs):
        return Found([dataset])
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
        # What may be corpus text is not shown.
        is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and _LIKE_A_PATH.search(item))
        if not is_one_path and not is_path and not (isinstance(item, str) and _could_be_a_path(item)):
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
    """The `repr` of an array or tensor of over 1,000 items leaves most of them out."""
    return value.tolist() if math.prod(getattr(value, "shape", ())) > 1000 else repr(value)


def identity(source: Source) -> str:
    return source.name if isinstance(source, columnar.HubFile) else source.stamp


def _as_dataset(inputs: object) -> InMemory | None:
    datasets = sys.modules.get("datasets")  # whoever holds a data set has imported it
    if datasets and isinstance(inputs, datasets.Dataset):
        return InMemory("the data set", inputs, inputs._fingerprint)
    if isinstance(inputs, Mapping) or (datasets and isinstance(inputs, datasets.IterableDataset)):
        raise UserError(
            f"A {type(inputs).__name__} cannot be an input. Pass one split, such as data['train'], or a list of texts. "
            "To stream from the hub, write hf:NAME."
        )
    return None


def _are_documents(items: list[Any]) -> bool:
    """Strings are texts only if most read as prose and none names a file: a mistyped path must stay an error."""
    if all(isinstance(item, os.PathLike) or (isinstance(item, str) and _names_an_input(item)) for item in items):
        return False
    if not any(isinstance(item, str | os.PathLike) for item in items):
        return True
    texts = [item for item in items if isinstance(item, str)]
    is_prose = sum(len(text) > 255 or (fields.is_prose(text) and not _LIKE_A_PATH.search(text)) for text in texts)
    if is_prose <= len(items) / 2:
        return False
    for number, item in enumerate(items, 1):
        if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item)):  # noqa: PTH113
            raise UserError(f"Item {number} of the inputs is a file, and others read as texts. {_AS_DICTS}")
    log.info(f"The {len(items):,} strings name no files, so each is read as a document.")
    return True


def _could_be_a_path(name: str) -> bool:
    return _names_an_input(name) or (len(name) <= 255 and "/" in name and not fields.is_prose(name))


def _names_an_input(name: str) -> bool:
    pattern = os.path.expanduser(name)  # noqa: PTH111
    if name.startswith(columnar.HUB_PREFIX) or os.path.exists(pattern):  # noqa: PTH110  (Path's raises on a long text)
        return True
    return "\0" not in name and any(glob.iglob(pattern, recursive=True))  # noqa: PTH207


def _expand(name: str, options: ReadOptions, out: Path | None, skipped: dict[str, str]) -> list[Source]:
    if name.startswith(columnar.HUB_PREFIX):
        return list(columnar.hub_files(name))
    path = user_path(name)
    data = Path(f"{str(path).removesuffix('.idx')}.bin")  # Megatron names a pair by what both names begin with
    if (path.suffix == ".idx" or not path.exists()) and data.is_file() and token_files.index_of(data):
        path = data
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
    """Any script or log is text, so text of an unknown extension counts only where there is nothing else.

    Any binary file may be called .bin, so one of those counts only where there is no text either.
    """
    chosen: list[Source] = []
    doubtful: list[Path] = []
    binary = {path for path in paths if token_files.is_token_file(path)}
    if options.format in TOKEN_FORMATS:
        binary = {path for path in paths if path.suffix.lower() == ".bin"} or set(paths)
    indexes = set(map(token_files.index_of, binary))
    for path in paths:
        if path in binary or path in indexes:
            continue
        if options.format in TOKEN_FORMATS:
            skipped[str(path)] = "not a .bin file"
        elif _ABOUT_THE_DATA.fullmatch(path.name):
            skipped[str(path)] = "describes the data; name it as an input to read it"
        elif format_by_extension(path):
            chosen.append(InputFile.at(path, format_of(path, options)))
        elif (format := format_by_content(path, options)) is None:
            skipped[str(path)] = "not a format that can be read"
        elif format in ("text", "csv", "tsv", "conllu") or path.suffix == ".ipynb":
            doubtful.append(path)
        else:
            chosen.append(InputFile.at(path, options.format or format))
    if not chosen and not doubtful:
        return [InputFile.at(path, format_of(path, options)) for path in paths if path in binary]
    unread = [path for path in paths if path in binary or path in indexes]
    skipped.update({str(path): "not a format that can be read with the rest" for path in unread})
    if not chosen:
        return [InputFile.at(path, format_of(path, options)) for path in doubtful]
    skipped.update({str(path): "unknown extension; name it as an input to read it" for path in doubtful})
    return chosen
