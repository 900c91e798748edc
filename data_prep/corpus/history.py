"""The inputs that a corpus was made from, in the order in which its documents' origins number them."""

from pathlib import Path
from typing import NamedTuple

from data_prep.corpus import store


class Input(NamedTuple):
    name: str  # as the user gave it
    unit: str  # what its records are called: line, row or item
    identity: str  # a hash of where it is
    stamp: str  # a hash that changes when it does
    is_validation: bool  # of --validation-files


def read_inputs(folder: Path, lists: list[str]) -> list[Input]:
    return [Input(*row) for name in lists for row in store.read_json_gz(folder, name)]
