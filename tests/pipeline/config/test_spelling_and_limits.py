"""What people write in a config arrives as they wrote it, or is refused at once."""

import importlib.util
import json
import sys
import time

import pytest

from data_prep import UserError, open_corpus
from data_prep.common.user_code import load_user_code
from pipeline.config import PretrainConfig
from pipeline.config.files import to_yaml
from pipeline.config.loader import as_tree, load_config
from pipeline.finetuning.settings import FinetuneConfig
from pipeline.runs.settings import config_from_arguments
from tests.helpers import CORPUS


def from_yaml(folder, text, schema=PretrainConfig):
    (folder / "run.yaml").write_text(text, "utf-8")
    return load_config(schema, folder / "run.yaml")


@pytest.mark.parametrize("word", ["007", "1e3", "1.10", "no", "On", "2024-01-01", "1_000", "0x1F", "1:30.5", ".inf"])
def test_text_keeps_its_spelling(tmp_path, word):
    text = "out: W\nlog.project: W\ndata: {sources: [W, {path: W, name: W, weight: 02}]}\neval: {sets: {W: W}}"
    config = from_yaml(tmp_path, text.replace("W", word))
    assert (config.out, config.log.project, config.eval.sets) == (word, word, {word: word})
    sources = [(source.path, source.name, source.weight) for source in config.data.sources]
    assert sources == [(word, None, 1), (word, word, 2)]
    assert from_yaml(tmp_path, to_yaml(as_tree(config, escape=True))) == config
    assert from_yaml(tmp_path, f"data: {{label_field: {word}}}", FinetuneConfig).data.label_field == word
    flagged = config_from_arguments(PretrainConfig, [f"--data.sources={word}", f"--eval.sets={{a: {word}}}"])
    assert (flagged.data.sources[0].path, flagged.eval.sets) == (word, {"a": word})


def test_an_alias_is_text_or_a_number_by_where_it_is_used(tmp_path):
    text = "seed: &n 007\nout: *n\nmodel: {config: &c {every: 05}}\nlog: {<<: *c, project: *n}\n"
    config = from_yaml(tmp_path, text + "hooks: [{name: a.py:B, args: {k: *n}}]")
    assert (config.seed, config.out, config.log.every, config.log.project) == (7, "007", 5, "007")
    assert config.hooks[0].args == {"k": 7}


def test_json_escapes_make_whole_characters(tmp_path):
    assert from_yaml(tmp_path, json.dumps({"out": "café 🙂"})).out == "café 🙂"


def nested_aliases(opening, closing):
    levels = [f"a{n}: &a{n} {opening}{', '.join([f'*a{n - 1}'] * 9)}{closing}" for n in range(1, 9)]
    return "model: {config: {a0: &a0 {k: v}, " + ", ".join(levels) + "}}"


REFUSED = {
    "aliases": (nested_aliases("[", "]"), "aliases that make it too large.*5,000 keys and values"),
    "merges": (nested_aliases("{<<: [", "]}"), "aliases that make it too large"),
    "long aliases": (f"out: &a {'x' * 40_000}\nhooks: [*a, *a]", "aliases that make it too large"),
    "cycle": ("model: {config: {x: &a [*a]}}", "line 1: .*inside its own anchor"),
    "bytes": ("# " + "x" * 100_000, "too large.*100,000 bytes"),
    "values": (f"checkpoint: {{pin: [{'1,' * 40_000}]}}", "too many values"),
    "depth": ("seed: " + "[" * 40 + "]" * 40, "nested too deeply"),
    "great depth": ("seed: " + "[" * 90_000, "nested too deeply"),
    "float": ("seed: 1\noptim: {lr: !!float abc}", "line 2: .*no float"),
    "empty float": ("optim: {lr: !!float ''}", "no float"),
    "bool": ("train: {compile: !!bool abc}", "no bool"),
    "int": ("seed: !!int [1]", "no int"),
    "map": ("train: !!map abc", "expected a mapping"),
    "tabs": ("train:\n\tsteps: 5", "line 2: .*spaces, not tabs"),
    "digits": ("seed: " + "9" * 400, "seed is 9+, but must be"),
    "set without a path": ("eval: {sets: {web: }}", "eval.sets.web is None, but takes a path"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_in_one_message_within_a_second(tmp_path, case):
    text, message = REFUSED[case]
    start = time.process_time()
    with pytest.raises(UserError, match=message):
        from_yaml(tmp_path, text)
    assert time.process_time() - start < 1


def test_a_corpus_serves_wherever_its_path_does():
    corpus = open_corpus(CORPUS)
    path = str(CORPUS.resolve())
    config = load_config(PretrainConfig, None, {"data": {"path": corpus}, "eval": {"sets": {"web": corpus}}})
    assert (config.data.path, config.eval.sets) == (path, {"web": path})
    mixed = load_config(PretrainConfig, {"data": {"sources": [corpus, {"path": corpus, "weight": 2}]}})
    assert [source.path for source in mixed.data.sources] == [path, path]


def test_each_plugin_imports_its_own_neighbours_and_shadows_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "beside_a_plugin.py").write_text(f"WORD = {name!r}")
        (tmp_path / name / "colorsys.py").write_text("raise ImportError('shadowed')")
        (tmp_path / name / "plugin.py").write_text("import colorsys\nfrom beside_a_plugin import WORD")
        assert load_user_code(f"{tmp_path / name}/plugin.py:WORD") == name
    assert str(tmp_path) not in importlib.util.find_spec("colorsys").origin


@pytest.mark.parametrize(("text", "at"), [("0.8", 0.8), ("500", 500), ("1e4", 10_000)])
def test_a_phase_may_begin_at_a_number_in_quotes(text, at):
    phases = [{"at": text, "train": {"batch_size": "4"}}]
    assert load_config(PretrainConfig, {"phases": phases}).phases == [{"at": at, "train.batch_size": 4}]
