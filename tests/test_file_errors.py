"""A path that cannot be used, or a full disk, is one message in every command."""

import resource
import signal
from contextlib import contextmanager

import pytest

from data_prep import cli as prep
from tests.data_prep.samples import TOKENIZER, stories, write_jsonl
from tests.helpers import CORPUS, command, flags, tiny

TOO_LONG = "x" * 300  # refused even for root, unlike a missing permission


@contextmanager
def disk_full_after(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", stories(50))


@pytest.mark.parametrize(
    "words",
    [
        [TOO_LONG],
        ["status", TOO_LONG],
        ["export", TOO_LONG],
        ["demo", "--out", "a.jsonl/demo"],
        flags(tiny(TOO_LONG)),
        flags(tiny("run", data__path=TOO_LONG)),
    ],
)
def test_pretrain_names_an_unusable_path(capsys, words):
    assert command(*words) == 2
    assert ("a.jsonl/demo" if "demo" in words else TOO_LONG) in capsys.readouterr().err


@pytest.mark.parametrize("words", [["inspect"], ["tokenizer", "a.jsonl", "--out"]])
def test_prep_names_an_unusable_path(capsys, words):
    assert command(*words, TOO_LONG, program=prep) == 2
    assert TOO_LONG in capsys.readouterr().err


@pytest.mark.parametrize("words", [["tokenizer", "a.jsonl"], ["a.jsonl", "--tokenizer", TOKENIZER]])
def test_prep_cannot_save_the_tokenizer(capsys, words):
    with disk_full_after(8000):  # room for its config, but not for tokenizer.json, which Rust writes
        assert command(*words, "--out", "out", program=prep) == 2
    assert "File too large" in capsys.readouterr().err


def test_export_cannot_save_the_weights(capsys):
    with disk_full_after(8000):
        assert command("export", CORPUS.parent / "checkpoint-v1", "--out", "model") == 2
    assert "File too large" in capsys.readouterr().err
