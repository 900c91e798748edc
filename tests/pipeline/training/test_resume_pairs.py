"""A broken run resumes to the very weights and history of an unbroken one, for every pair of features."""

import shutil
from itertools import combinations

import pytest

from data_prep import prepare
from tests.helpers import CORPUS, MODELS, results, run, same_weights, status

DROPOUT = {"bert": {"hidden_dropout_prob": 0.1}, "llama": {"attention_dropout": 0.1}, "t5": {"dropout_rate": 0.1}}
WEIGHTS = {
    "all": {},
    "frozen": {"model__freeze": [r"\.0\."]},
    "lora": {"model__lora": {"rank": 2, "dropout": 0.1}},
}
PASSES = {
    "one": {},
    "several": {"train__micro_batch_size": 3},
    "recomputed": {"train__gradient_checkpointing": True},
}
TABLE = [
    # model, optimizer, data, precision, weights, passes
    ("bert", "adafactor", "mixed", "fp32", "frozen", "several"),
    ("bert", "adamw", "phased", "fp16", "lora", "one"),
    ("bert", "adamw_8bit", "mixed", "bf16", "all", "recomputed"),
    ("bert", "muon", "single", "fp16", "all", "several"),
    ("llama", "adafactor", "mixed", "fp16", "lora", "several"),
    ("llama", "adafactor", "phased", "bf16", "all", "one"),
    ("llama", "adamw", "single", "bf16", "frozen", "several"),
    ("llama", "adamw_8bit", "single", "fp16", "lora", "recomputed"),
    ("llama", "muon", "phased", "fp32", "frozen", "recomputed"),
    ("t5", "adafactor", "single", "fp32", "lora", "recomputed"),
    ("t5", "adamw", "mixed", "fp32", "all", "recomputed"),
    ("t5", "adamw_8bit", "phased", "fp16", "frozen", "several"),
    ("t5", "adamw_8bit", "single", "fp32", "frozen", "one"),
    ("t5", "muon", "mixed", "bf16", "lora", "one"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    texts = [f"Line {number} of another text." for number in range(60)]
    out = tmp_path_factory.mktemp("data") / "other"
    other = prepare(texts, tokenizer=CORPUS / "tokenizer", out=out, validation=0.3).path
    return {
        "single": {},
        "mixed": {"data__path": None, "data__sources": [str(CORPUS), {"path": str(other), "weight": 2}]},
        "phased": {"phases": [{"at": 1, "train.batch_size": 4}, {"at": 3, "data.block_size": 24}]},
    }


def test_the_table_holds_every_pair():
    columns = list(zip(*TABLE, strict=True))
    for first, second in combinations(columns, 2):
        assert len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "optimizer", "reading", "precision", "weights", "passes"), TABLE)
def test_a_resume_is_exact(model, optimizer, reading, precision, weights, passes, data, pretrained, tmp_path):
    settings = {"optim__name": optimizer, "train__precision": precision, "train__steps": 4, "eval__max_blocks": 2}
    settings |= data[reading] | WEIGHTS[weights] | PASSES[passes] | {"model__config": MODELS[model] | DROPOUT[model]}
    if weights != "all":
        settings |= {"model__type": None, "model__name": str(pretrained(model)), "model__config": DROPOUT[model]}
    run(tmp_path / "whole", model, checkpoint__pin=[2], **settings)
    # What a kill during step 4 would have left, had it also taken run.json.
    later = shutil.ignore_patterns("step-00000004", "model", "run.json")
    run(shutil.copytree(tmp_path / "whole", tmp_path / "broken", ignore=later), model, **settings)
    assert status(tmp_path / "broken")["starts"] == [2]
    assert same_weights(tmp_path / "broken", tmp_path / "whole")
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
