"""Beside the config of a few model types, AutoTokenizer ignores the class that the tokenizer's files name."""

import re

import pytest
import transformers

from data_prep import open_corpus
from tests.helpers import CORPUS, DECODER, run

TEXT = "Day 100. The cat's café, 2024!"


@pytest.mark.parametrize(("kind", "is_imposed"), [("qwen2", True), ("llama", False)])
def test_the_warning_names_a_class_that_gives_the_trained_ids(tmp_path, capsys, kind, is_imposed):
    export = run(tmp_path, kind, model__config=DECODER, train__steps=1, eval__max_blocks=1).model
    warning = rf"Warning: beside a {kind} config, AutoTokenizer gives other ids.*with (\w+)\.from_pretrained"
    advised = re.findall(warning, capsys.readouterr().err)
    assert len(advised) == is_imposed
    assert transformers.AutoConfig.from_pretrained(export).model_type == kind

    trained = open_corpus(CORPUS).load_tokenizer().encode(TEXT)
    assert (transformers.AutoTokenizer.from_pretrained(export).encode(TEXT) != trained) == is_imposed
    for name in advised:
        assert getattr(transformers, name).from_pretrained(export).encode(TEXT) == trained
