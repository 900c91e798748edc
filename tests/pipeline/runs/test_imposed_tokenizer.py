"""Beside the config of a few model types, AutoTokenizer ignores the class that the tokenizer's files name."""

import pytest
import transformers

from data_prep import UserError, open_corpus
from tests.helpers import CORPUS, DECODER, run
from tests.pipeline.model.adapting import corpus_of

TEXT = "Day 100. The cat's café, 2024!"


def test_an_export_gives_the_trained_ids_or_the_run_is_refused(tmp_path):
    settings = {"model__config": DECODER, "train__steps": 1, "eval__max_blocks": 1}
    with pytest.raises(UserError, match="Beside a qwen2 config, AutoTokenizer would give other ids"):
        run(tmp_path / "refused", "qwen2", **settings)

    open_corpus(CORPUS).load_tokenizer().save_pretrained(tmp_path / "tokenizer")
    suitable = transformers.Qwen2Tokenizer.from_pretrained(tmp_path / "tokenizer")
    export = run(tmp_path / "run", "qwen2", data__path=corpus_of(suitable, tmp_path / "corpus"), **settings).model
    assert transformers.AutoTokenizer.from_pretrained(export).encode(TEXT) == suitable.encode(TEXT)
