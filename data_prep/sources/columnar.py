"""Rows in Arrow batches: Parquet and Arrow files, and hub data sets (`hf:NAME[@REVISION][:CONFIG[:SPLIT]]`)."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from data_prep.common.errors import UserError, brief, refuse_rate_limit
from data_prep.sources.decoding import byte_chunks, is_compressed
from data_prep.sources.record import Advance, ReadOptions, Record

BATCH_ROWS = 256
HUB_PREFIX = "hf:"


class Row(Mapping[str, Any]):
    """Converts a cell only when asked, since an unused column may hold what Python cannot represent."""

    def __init__(self, columns: dict[str, Any], index: int) -> None:
        self._columns = columns
        self._index = index

    def __getitem__(self, name: str) -> Any:
        cell = self._columns[name][self._index]
        try:
            return cell.as_py()
        except UnicodeDecodeError as error:
            return error.object
        except (ValueError, OverflowError, KeyError):
            return cell

    def numbers(self, name: str) -> np.ndarray | None:
        """A list of integers without a Python object for each. None for any other cell."""
        from pyarrow import types

        values: Any = getattr(self._columns[name][self._index], "values", None) if name in self._columns else None
        is_plain = hasattr(values, "null_count") and types.is_integer(values.type) and not values.null_count
        return values.to_numpy() if is_plain else None

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def rows(source: str, batches: Iterator[Any]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for index in range(batch.num_rows):
            number += 1
            yield Record(source, number, Row(columns, index), unit="row")


def read(path: Path, options: ReadOptions, advance: Advance) -> Iterator[Record]:
    import pyarrow

    try:
        with ExitStack() as stack:
            file: IO[bytes]
            if is_compressed(path):  # both formats need to seek
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(byte_chunks(path))
            else:
                file = stack.enter_context(path.open("rb"))
            yield from rows(str(path), _batches(file, options, advance, path.stat().st_size))
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        raise UserError(f"{path} is cut off, damaged or not a {options.format} file. Copy or write it again.") from None


def _batches(file: IO[bytes], options: ReadOptions, advance: Advance, size: int) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    file.seek(0)
    if options.format == "parquet":
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
            advance(size * batch.num_rows // table.metadata.num_rows)
            yield batch
        return
    if file.read(6) == b"ARROW1":
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        file.seek(max(0, file.seek(0, 2) - 8))
        if file.read() != b"\xff\xff\xff\xff\0\0\0\0":  # pyarrow accepts a stream that was cut between batches
            raise EOFError
        file.seek(0)
        batches = ipc.open_stream(file)
    for batch in batches:
        advance(min(size, batch.nbytes))
        size = max(0, size - batch.nbytes)
        yield batch


@dataclass(frozen=True)
class HubFile:
    """One of the pieces that `datasets` can stream on its own, usually a file."""

    name: str
    dataset: Any
    index: int
    stamp: str
    format = "hub"
    size = None

    def records(self, options: ReadOptions, advance: Advance) -> Iterator[Record]:
        with _explained(self.name):
            piece = self.dataset.shard(self.dataset.num_shards, self.index)
            yield from rows(self.name, piece.with_format("arrow").iter(BATCH_ROWS))


def hub_files(reference: str) -> list[HubFile]:
    name, config, split, *_ = [*reference.removeprefix(HUB_PREFIX).split(":"), "", ""]
    name, _, revision = name.partition("@")
    with _explained(reference):
        import datasets

        builder = datasets.load_dataset_builder(name, config or None, revision=revision or None)
        splits = builder.config.data_files
        split = split or "train"
        if split not in splits:
            choices = ", ".join(map(str, splits))
            raise UserError(
                f"{reference} has no split '{split}'. Write hf:{name}:{config}:SPLIT with one of: {choices}."
            )
        dataset = builder.as_streaming_dataset(split)
    # The addresses hold the commit, so a data set that has changed is noticed.
    stamp = f"{builder.config.name} {builder.hash} {splits[split][:1]} {splits[split].origin_metadata[:1000]}"
    count = dataset.num_shards
    return [HubFile(f"{reference} (file {index + 1} of {count})", dataset, index, stamp) for index in range(count)]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `datasets` raises whatever its network and format libraries do
        refuse_rate_limit(error, name)
        # A parser's message may quote the data.
        is_about_access = isinstance(error, OSError | ImportError) or "config" in str(error)[:30].lower()
        cause = brief(error) if is_about_access else type(error).__name__
        raise UserError(
            f"{name} cannot be read: {cause.rstrip('.')}. Check the name and the connection, "
            "or download its files and give their folder."
        ) from None
