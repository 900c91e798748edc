import math

import numpy as np
import pytest

from data_prep import open_corpus
from pipeline.config.families import FAMILIES
from pipeline.config.files import presets, read_config_file
from pipeline.config.phases import phase_configs
from pipeline.model.architecture import load_architecture, skeleton
from pipeline.objectives.span import SpanCorruption
from pipeline.system.parameters import parameter_count
from tests.helpers import CORPUS, MODELS, column, command, flags, load, run


def reduced(phase, at):
    data = {"data": {"block_size": 64}} if "data" in phase else {}
    return phase | data | {"at": at, "train": {"batch_size": phase["train"]["batch_size"] // 288}}


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_every_preset_learns_at_reduced_size(tmp_path, name, pair, capfd):
    preset = read_config_file(name)
    settings = {"out": str(tmp_path / "run"), "data.path": str(CORPUS), "data.block_size": 32, "log.every": 1}
    settings |= {"train.steps": 8, "train.batch_size": 8, "eval.max_blocks": 16, "optim.warmup": 1}
    settings["phases"] = [reduced(phase, at) for at, phase in enumerate(preset.get("phases", []), 4)]
    if model_type := preset["model"].get("type"):
        settings["model.config"] = MODELS[model_type]
    else:
        settings["model.name"] = str(run(tmp_path / "base", name.removeprefix("continue-")).model)
    if strategy := preset["train"].get("strategy"):
        assert pair(command, name, *flags(settings)) == [0, 0]
        assert f"processes 2 ({strategy}" in pair.stderr()
    else:
        assert command(name, *flags(settings)) == 0
        assert "single process" in capfd.readouterr().err
    before, after = column(tmp_path / "run", "eval/loss")
    assert after < before and all(map(math.isfinite, column(tmp_path / "run")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "millions"),
    [
        ("modernbert-17m", "mlm", 17),
        ("modernbert-32m", "mlm", 32),
        ("modernbert-68m", "mlm", 68),
        ("modernbert-base", "mlm", 149),
        ("modernbert-base-phased", "mlm", 149),
        ("bert-base", "mlm", 110),
        ("gpt2-124m", "causal", 124),
        ("t5-small", "span", 60),
        ("llama-1b-fsdp", "causal", 1100),
        ("llama-1b-zero3", "causal", 1100),
    ],
)
def test_shapes_have_their_published_sizes(name, family, millions):
    config = load(name).model  # transformers' default vocabulary is that of the published model
    model = skeleton(load_architecture(config), FAMILIES[family], config)
    assert parameter_count(model) / 1e6 == pytest.approx(millions, abs=0.7)


def test_t5_gets_inputs_of_512_tokens():
    config = load("t5-small")
    spans = SpanCorruption(open_corpus(CORPUS).load_tokenizer(), config.objective.mask_rate, config.objective.mean_span)
    batch = spans.collate(np.full((1, config.data.block_size), 9), np.zeros(1, np.uint64))
    assert (batch["input_ids"].size, batch["labels"].size) == (512, 114)


def test_the_phased_recipe_has_the_papers_figures():
    config = load("modernbert-base-phased")
    phases = phase_configs(config)
    tokens = np.diff([0, *(phase["at"] for phase in config.phases), 1]) * config.train.tokens
    per_step = np.array([phase.train.batch_size * phase.data.block_size for phase in phases])
    steps = (tokens / per_step).sum()
    assert [tokens[:2].sum(), tokens[:3].sum(), tokens[3]] == pytest.approx([50e9, 1719e9, 300e9], rel=0.01)
    assert config.optim.warmup * steps * per_step[0] == pytest.approx(3e9, rel=0.01)
    assert config.optim.decay * steps * per_step[3] == pytest.approx(50e9, rel=0.02)
    [last] = phases[3].optim.groups
    last_rate = config.optim.lr * last.lr_scale
    assert last_rate == pytest.approx(3e-4)
    assert [config.optim.lr * config.optim.weight_decay, last_rate * last.weight_decay] == pytest.approx(
        [1e-5] * 2, 0.02
    )


@pytest.mark.parametrize("name", presets())
def test_init_copies_every_preset(tmp_path, name):
    assert command("init", tmp_path / "mine", "--preset", name) == 0
    copy, preset = load(str(tmp_path / "mine" / "run.yaml")), load(name)
    assert (copy.data, copy.optim, copy.phases) == (preset.data, preset.optim, preset.phases)
