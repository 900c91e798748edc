import math
import re

import pytest
import torch

from blocktrain import UserError
from pipeline.config import Group, OptimConfig
from pipeline.optim.groups import Rates, group_rules
from pipeline.optim.optimizers import build_optimizer
from tests.helpers import column, load, run, tiny, weights
from tests.pipeline.model.adapting import stock

EMBEDDINGS = "bert.embeddings.word_embeddings.weight"
QUERY = "bert.encoder.layer.0.attention.self.query.weight"
NORM = "bert.embeddings.LayerNorm.weight"
START = stock("bert").state_dict()


def stepped(groups=(), **settings):
    """The weights after one update, from gradients that are the same each time."""
    model = stock("bert")
    rules = group_rules(model, [list(groups)])
    optimizer = build_optimizer(model, OptimConfig(lr=1e-3, **settings), rules=rules)
    Rates(optimizer, rules).set(1.0, phase=0)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("name", ["adamw", "muon", "adamw_8bit", "adafactor"])
def test_a_group_has_its_own_rate_and_the_first_match_counts(name):
    plain = stepped(name=name)
    grouped = stepped([Group("word_emb", lr_scale=3), Group("embeddings|query", lr_scale=0)], name=name)
    moved = {key: grouped[key] - START[key] for key in START}
    assert torch.allclose(moved[EMBEDDINGS], 3 * (plain[EMBEDDINGS] - START[EMBEDDINGS]), atol=1e-6)
    assert moved[EMBEDDINGS].any() and not moved[QUERY].any() and not moved[NORM].any()
    others = [key for key in START if not re.search("embeddings|query|decoder.weight", key)]
    assert all(torch.equal(grouped[key], plain[key]) for key in others)


def test_a_runs_group_has_its_own_weight_decay_which_spares_norms(alone):
    one_step = {"train__steps": 1, "optim__warmup": 0, "optim__schedule": "constant", "eval__max_blocks": 1}
    start = weights(alone(**one_step, optim__lr=0))
    plain = weights(alone(**one_step, optim__weight_decay=0))
    groups = [{"match": "embeddings", "weight_decay": 100}]
    grouped = weights(alone(**one_step, optim__weight_decay=0, optim__groups=groups))
    assert torch.allclose(plain[EMBEDDINGS] - grouped[EMBEDDINGS], 0.1 * start[EMBEDDINGS], atol=1e-7)
    assert torch.equal(grouped[NORM], plain[NORM]) and torch.equal(grouped[QUERY], plain[QUERY])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "embedings"}], "matches no trained weight"),
        ([{"match": "layer.("}], "not a regular expression"),
        ([{"match": "layer"}, {"match": "query"}], "an earlier group"),
        ([{"match": "LayerNorm", "weight_decay": 0.1}], "never decay"),
        ([{"match": ".", "lr_scale": 0}], "nothing would be trained"),
        ([{"lr_scale": 2}], "has no 'match'"),
        ([{"match": "query", "lr": 2}], "Unknown setting 'lr'"),
    ],
)
def test_a_group_without_effect_is_refused(groups, message):
    with pytest.raises(UserError, match=message):
        stepped(load(tiny("out", optim__groups=groups)).optim.groups)


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("mamba", "A_log"),
        ("gpt_oss", "_proj_bias"),
        ("cohere", "q_norm.weight"),
        ("rwkv", "time_mix_key"),
        ("t5", "relative_attention_bias.weight"),
    ],
)
def test_only_weight_matrices_decay_or_go_to_muon_unless_the_run_began_otherwise(kind, spared):
    model = stock(kind)
    named = {each: name for name, each in model.named_parameters()}
    assert any(name.endswith(spared) and each.ndim > 1 for each, name in named.items())
    for has_legacy_rules in (False, True):
        model.has_legacy_rules = has_legacy_rules
        groups = build_optimizer(model, OptimConfig(name="muon")).param_groups
        treated = {
            named[each] for group in groups for each in group["params"] if group["weight_decay"] or "eps" not in group
        }
        assert any(name.endswith(spared) for name in treated) == has_legacy_rules
        assert treated >= {name for each, name in named.items() if name.endswith("_proj.weight")}


def test_a_pattern_stays_text():
    assert load(tiny("out", optim__groups=[{"match": 10}])).optim.groups[0].match == "10"


def test_the_rate_decays_as_one_minus_the_square_root(tmp_path):
    run(tmp_path, optim__schedule="1-sqrt", optim__warmup=0, optim__decay=4, optim__min_lr_ratio=0.1)
    expected = [1, 1, *(0.1 + 0.9 * (1 - math.sqrt(done / 4)) for done in range(4))]
    assert column(tmp_path, "train/lr") == pytest.approx([1e-3 * factor for factor in expected])
