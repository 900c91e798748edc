"""Data sets on the Hugging Face hub, named `hf:NAME[@REVISION][:CONFIG[:SPLIT]]`, streamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from data_prep.errors import UserError, brief
from data_prep.sources.columnar import BATCH_ROWS, rows
from data_prep.sources.record import Advance, ReadOptions, Record

PREFIX = "hf:"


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
    name, config, split, *_ = [*reference.removeprefix(PREFIX).split(":"), "", ""]
    name, _, revision = name.partition("@")
    with _explained(reference):
        import datasets

        builder = datasets.load_dataset_builder(name, config or None, revision=revision or None)
        splits = builder.config.data_files
        if (split := split or "train") not in splits:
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
        # A parser's message may quote the data.
        is_about_access = isinstance(error, OSError | ImportError) or "config" in str(error)[:30].lower()
        cause = brief(error) if is_about_access else type(error).__name__
        raise UserError(
            f"{name} cannot be read: {cause.rstrip('.')}. Check the name and the connection, "
            "or download its files and give their folder."
        ) from None
