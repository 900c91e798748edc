from functools import cache

import pytest

from data_prep.tokenizing.loading import load_tokenizer
from tests.data_prep.samples import TOKENIZER

load_once = cache(load_tokenizer)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)  # it guards against a power cut, which no test has
    # Hundreds of tests prep with the fixture's tokenizer, and loading it is a fifth of such a prep.
    monkeypatch.setattr(
        "data_prep.building.job.load_tokenizer",
        lambda name: load_once(TOKENIZER) if name in (TOKENIZER, str(TOKENIZER)) else load_tokenizer(name),
    )
