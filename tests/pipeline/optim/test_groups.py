import math

import pytest
import torch

from blocktrain import UserError
from tests.helpers import column, load, run, tiny, weights

EMBEDDINGS = "bert.embeddings.word_embeddings.weight"
QUERY = "bert.encoder.layer.0.attention.self.query.weight"
NORM = "bert.embeddings.LayerNorm.weight"
ONE_STEP = {"train__steps": 1, "optim__warmup": 0, "optim__schedule": "constant", "eval__max_blocks": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon", "adamw_8bit", "adafactor"])
def test_a_group_has_its_own_rate_and_the_first_match_counts(name, alone):
    start = weights(alone(**ONE_STEP, optim__lr=0))
    plain = weights(alone(**ONE_STEP, optim__name=name))
    groups = [{"match": "word_emb", "lr_scale": 3}, {"match": "embeddings|query", "lr_scale": 0}]
    grouped = weights(alone(**ONE_STEP, optim__name=name, optim__groups=groups))
    moved = {key: grouped[key] - start[key] for key in start}
    assert torch.allclose(moved[EMBEDDINGS], 3 * (plain[EMBEDDINGS] - start[EMBEDDINGS]), atol=1e-7)
    assert moved[EMBEDDINGS].any() and not moved[QUERY].any() and not moved[NORM].any()
    assert all(torch.equal(grouped[key], plain[key]) for key in start if "embeddings" not in key and "query" not in key)


def test_a_group_has_its_own_weight_decay_which_spares_norms(alone):
    start = weights(alone(**ONE_STEP, optim__lr=0))
    plain = weights(alone(**ONE_STEP, optim__weight_decay=0))
    groups = [{"match": "embeddings", "weight_decay": 100}]
    grouped = weights(alone(**ONE_STEP, optim__weight_decay=0, optim__groups=groups))
    assert torch.allclose(plain[EMBEDDINGS] - grouped[EMBEDDINGS], 0.1 * start[EMBEDDINGS], atol=1e-7)
    assert torch.equal(grouped[NORM], plain[NORM]) and torch.equal(grouped[QUERY], plain[QUERY])


@pytest.mark.slow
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
def test_a_group_without_effect_is_refused(groups, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tmp_path, optim__groups=groups)


def test_a_pattern_stays_text():
    assert load(tiny("out", optim__groups=[{"match": 10}])).optim.groups[0].match == "10"


def test_the_rate_decays_as_one_minus_the_square_root(tmp_path):
    run(tmp_path, optim__schedule="1-sqrt", optim__warmup=0, optim__decay=4, optim__min_lr_ratio=0.1)
    expected = [1, 1, *(0.1 + 0.9 * (1 - math.sqrt(done / 4)) for done in range(4))]
    assert column(tmp_path, "train/lr") == pytest.approx([1e-3 * factor for factor in expected])
