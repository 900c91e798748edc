"""model.positions"""

import math

import pytest
import torch
import transformers as tf

from blocktrain import finetune
from data_prep import UserError
from pipeline.config import ModelConfig
from pipeline.model.architecture import load_architecture
from tests.helpers import column, run
from tests.pipeline.model.adapting import SHAPES, TEXTS, TOKENIZER, built, continuing, logits, stock

IDS = torch.tensor([TOKENIZER.encode(" ".join(TEXTS[:20]))[:1024]])
STILL = {"optim__lr": 0, "train__steps": 1, "train__batch_size": 2}


def lengthened(folder, positions, **settings):
    settings = continuing(folder / "start", model__positions=positions, data__block_size=positions) | settings
    return run(folder / "run", **settings)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "gpt2", "bart"])
def test_learned_positions_give_exactly_the_old_logits_on_the_old_length(tmp_path, kind):
    stock(kind, tmp_path)
    after, origin = built(tmp_path, positions=80)
    assert torch.equal(logits(after, IDS[:, :32]), logits(type(after).from_pretrained(tmp_path), IDS[:, :32]))
    assert logits(after, IDS[:, :80]).isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        logits(after, IDS[:, :81])
    assert origin.tokenizer.model_max_length == 80
    tables = [each for name, each in after.named_parameters() if "position" in name or "wpe" in name]
    assert tables and all(torch.equal(table[-48:], table[-80:-48].repeat(2, 1)[:48]) for table in tables)


@pytest.mark.parametrize(("kind", "key"), [("distilbert", "sinusoidal_pos_embds"), ("xlm", "sinusoidal_embeddings")])
def test_sinusoids_are_computed_further_and_a_learned_table_is_copied_whatever_its_config_says(tmp_path, kind, key):
    def table(model):
        return next(each for name, each in model.named_parameters() if "position_embeddings" in name)

    learned = stock(kind, tmp_path, **{key: True})
    table(learned).data.normal_()
    short, long = (
        built(type=kind, config=SHAPES[kind] | {key: True}, objective="mlm", positions=n)[0] for n in (32, 64)
    )
    for model, expected in ((short, table(long)), (learned, table(learned).repeat(2, 1))):
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(table(built(tmp_path, objective="mlm", positions=64)[0]), expected)


def test_roberta_trains_at_1024_and_its_export_takes_as_many(tmp_path):
    before = stock("roberta", tmp_path / "start", length=512, num_hidden_layers=1)
    export = lengthened(tmp_path, 1024, train__steps=2, train__batch_size=1, eval__max_blocks=1).model
    after = tf.AutoModelForMaskedLM.from_pretrained(export)
    ids = tf.AutoTokenizer.from_pretrained(export)(" ".join(TEXTS), truncation=True, return_tensors="pt").input_ids
    assert logits(after, ids).shape[1] == 1024
    table = after.roberta.embeddings.position_embeddings.weight
    assert len(table) - 1024 == before.config.max_position_embeddings - 512 == TOKENIZER.pad_token_id + 1
    assert not torch.equal(table[-512:], table[-1024:-512])  # the copies have learnt


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_the_run_trains_with_the_rotary_positions_that_the_export_states(tmp_path, kind):
    old = stock(kind, tmp_path / "start").config.rope_parameters
    result = lengthened(tmp_path, 128, **STILL)
    config = tf.AutoConfig.from_pretrained(result.model)
    new = config.rope_parameters
    assert config.max_position_embeddings == tf.AutoTokenizer.from_pretrained(result.model).model_max_length == 128
    if kind == "modernbert":
        assert new["sliding_attention"] == old["sliding_attention"]
        old, new = old["full_attention"], new["full_attention"]
    # No pair of dimensions that made less than a turn reaches an angle that it has not seen.
    shares = torch.linspace(0, 1, 200)
    seen, reached = 32 / old["rope_theta"] ** shares, 128 / new["rope_theta"] ** shares
    assert (reached <= seen)[seen < math.tau].all() and reached[seen < math.tau].max() > 0.8 * math.tau

    again = run(tmp_path / "again", **continuing(result.model, data__block_size=128, **STILL))
    assert again.metrics["eval/loss"] == pytest.approx(column(tmp_path / "run", "eval/loss")[0], abs=1e-6)


def test_a_scaled_model_is_scaled_further_unless_the_user_says_how(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    tf.LlamaConfig(max_position_embeddings=64, rope_parameters=dict(yarn)).save_pretrained(tmp_path)
    assert load_architecture(ModelConfig(str(tmp_path), positions=256)).rope_parameters == yarn | {"factor": 8.0}
    own = load_architecture(ModelConfig(str(tmp_path), positions=256, config={"rope_parameters.factor": 9.0}))
    assert (own.rope_parameters["factor"], own.max_position_embeddings) == (9.0, 256)


def test_a_new_model_gets_that_many_positions(tmp_path):
    export = run(tmp_path, "roberta", model__positions=50, **STILL).model
    assert logits(tf.AutoModelForMaskedLM.from_pretrained(export), IDS[:, :50]).isfinite().all()
    assert tf.AutoTokenizer.from_pretrained(export).model_max_length == 50


def test_finetune_lengthens_too_and_refuses_a_transfer(tmp_path):
    stock("roberta", tmp_path / "start")
    rows = [f"{' '.join(['long words'] * 60)} {number},{number % 2}\n" for number in range(20)]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    model = {"name": str(tmp_path / "start"), "positions": 64}
    config = {"out": str(tmp_path / "run"), "data": {"train": str(tmp_path / "train.csv")}, "train": {"steps": 1}}
    with pytest.raises(UserError, match=r"model\.vocabulary"):
        finetune(config | {"model": model | {"vocabulary": "transfer"}})
    result = finetune(config | {"model": model})
    ids = tf.AutoTokenizer.from_pretrained(result.model)(rows[0], truncation=True, return_tensors="pt").input_ids
    assert ids.shape[1] == 64 and result.load_model()(ids).logits.shape == (1, 2)


def test_what_cannot_be_lengthened_is_refused(tmp_path):
    stock("bert", tmp_path / "bert")
    tf.T5Config().save_pretrained(tmp_path / "t5")
    factors = dict.fromkeys(("short_factor", "long_factor"), [1.0] * 48)
    tf.Phi3Config(rope_parameters={"rope_type": "longrope", **factors}).save_pretrained(tmp_path / "phi3")
    cases = [
        ("bert", {"data__block_size": 40}, "lengthen the model with model.positions=40"),
        ("bert", {"data__block_size": 41, "model__positions": 40}, "at most 40"),
        ("bert", {"model__positions": 31}, "already takes 32 tokens"),
        ("bert", {"model__positions": 10**9}, "at most 16777216"),
        ("bert", {"model__positions": 40, "model__config": {"max_position_embeddings": 40}}, "Drop one"),
        ("t5", {"model__positions": 1024}, "has no max_position_embeddings"),
        ("phi3", {"model__positions": 8192}, "of the type longrope"),
    ]
    for kind, settings, cause in cases:
        with pytest.raises(UserError, match=cause):
            run(tmp_path / "run", **continuing(tmp_path / kind) | settings)
        assert not (tmp_path / "run" / "run.json").exists()
