"""What is wrong with a run's data, model or export is said before it begins."""

import json
import math

import pytest
import torch
import transformers as tf

from blocktrain import finetune, pretrain
from data_prep import UserError, open_corpus, prepare
from pipeline.config.families import CAUSAL
from pipeline.model.fast import self_check
from pipeline.model.scorer import Scoring
from tests.helpers import CORPUS, DECODER, ENCODER, MODELS, column, run, tiny

TOKENIZER = open_corpus(CORPUS).load_tokenizer()
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "##a"]


def corpus_of(folder, line):
    (folder / "text.txt").write_text("".join(f"{line} {'b ' * number}\n" for number in range(9)))
    tokenizer = tf.BertTokenizer(vocab={piece: number for number, piece in enumerate(PIECES)})
    options = {"document": "line", "validation": 0, "block_size": 32, "allow_lossy": True}
    return str(prepare(folder / "text.txt", tokenizer=tokenizer, out=folder / "corpus", **options).path)


def refusal(out, *model, **settings):
    with pytest.raises(UserError) as caught:
        run(out, *model, **settings)
    assert not (out / "run.json").exists()
    return str(caught.value)


def test_mostly_unknown_tokens_are_refused(tmp_path):
    assert "90% of the tokens" in refusal(tmp_path / "run", data__path=corpus_of(tmp_path, "x " * 36))


def test_many_unknown_tokens_are_warned_of(tmp_path, capsys):
    run(tmp_path / "run", data__path=corpus_of(tmp_path, "a " * 32 + "x " * 4), train__steps=1)
    assert "Warning: 10% of the tokens" in capsys.readouterr().err


def test_a_masked_share_far_from_the_rate_is_refused_or_warned_of(tmp_path, capsys):
    long_words = corpus_of(tmp_path, " ".join(["a" * 90] * 9))
    said = refusal(tmp_path / "words", data__path=long_words, objective__whole_word=True)
    assert "objective.mask_rate is 15.0%" in said and "whole_word off" in said
    run(tmp_path / "short", data__path=long_words, data__block_size=4, train__steps=1)
    assert "Warning: 50.0% of the first blocks' tokens are masked" in capsys.readouterr().err


@pytest.mark.slow
def test_only_a_continued_model_that_knows_nothing_is_warned_of(tmp_path, capsys):
    model = tf.BertForMaskedLM(tf.BertConfig(vocab_size=len(TOKENIZER), **ENCODER))
    config = tiny(tmp_path / "random", train__steps=1, model__type=None, model__config={})
    pretrain(config, model=model)
    first = column(tmp_path / "random", "eval/loss")[0]
    assert f"a loss of {first:.2f}, and a random one at {math.log(len(TOKENIZER)):.2f}" in capsys.readouterr().err
    model.cls.predictions.bias.data = torch.tensor(open_corpus(CORPUS).token_counts() + 1.0).log().float()
    pretrain(config | {"out": str(tmp_path / "informed")}, model=model)
    run(tmp_path / "new", train__steps=1)
    assert "a random one" not in capsys.readouterr().err


def test_the_look_ahead_check_falls_back_on_the_model_itself(monkeypatch):
    monkeypatch.setattr(self_check, "_shrunken", lambda _: 1 / 0)
    monkeypatch.setattr(self_check, "CHEAP_WORK", 0)
    for is_decoder, expected in ((True, None), (False, self_check.DIFFERS)):
        model = tf.BertLMHeadModel(tf.BertConfig(vocab_size=99, is_decoder=is_decoder, **ENCODER))
        assert self_check.SelfCheck(model, Scoring(CAUSAL)).look_ahead() == expected


def test_a_look_ahead_check_that_could_not_run_has_not_passed(tmp_path, monkeypatch):
    stock = tf.LlamaModel.forward
    monkeypatch.setattr(
        tf.LlamaModel, "forward", lambda self, **inputs: stock(self, **inputs) if self.training else 1 / 0
    )
    assert "not shown that this llama model cannot see the tokens" in refusal(tmp_path, "llama")


def test_a_model_that_cannot_take_a_step_is_refused(tmp_path):
    said = refusal(tmp_path, "gptj", model__config={"n_layer": 1, "n_embd": 32, "n_head": 2, "rotary_dim": 64})
    assert "not shown that this gptj model takes a step" in said
    experts = DECODER | {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
    assert "router_aux_loss_coef=0" in refusal(tmp_path, "llama4_text", model__config=experts)


def test_a_model_that_could_not_be_exported_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.LlamaForCausalLM, "save_pretrained", lambda *_, **__: 1 / 0)
    assert "Cannot export this llama model" in refusal(tmp_path, "llama")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mobilebert", ENCODER | {"embedding_size": 32, "intra_bottleneck_size": 32}),  # has an empty tensor
        ("doge", ENCODER),  # has a weight for a balancing loss, but no experts
    ],
)
def test_odd_models_train_and_export(tmp_path, kind, settings):
    result = run(tmp_path, kind, model__config=settings, train__steps=2)
    auto_class = tf.AutoModelForMaskedLM if kind == "mobilebert" else tf.AutoModelForCausalLM
    assert not any(auto_class.from_pretrained(result.model, output_loading_info=True)[1].values())


def test_the_checks_leave_the_model_as_it_was():
    model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=99, **MODELS["gpt2"])).eval()
    model.transformer.ln_f = torch.nn.BatchNorm1d(self_check.LENGTH).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert self_check.SelfCheck(model, Scoring(CAUSAL)).training() is None
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_filler_rows_do_not_change_what_mbart_learns(tmp_path):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    ids = {f"{role}_token_id": getattr(TOKENIZER, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    config = tf.MBartConfig(vocab_size=len(TOKENIZER), d_model=16, dropout=0.0, **sizes, **ids)
    tf.MBartForConditionalGeneration(config).save_pretrained(tmp_path / "start")
    TOKENIZER.save_pretrained(tmp_path / "start")
    data = {}
    for split, words in (("train", ["one", "two", "three"]), ("validation", ["four"])):
        data[split] = tmp_path / f"{split}.jsonl"
        data[split].write_text("".join(json.dumps({"text": f"say {word}", "label": word}) + "\n" for word in words))
    for rows in (1, 2):
        train = {"steps": 2, "batch_size": 4, "micro_batch_size": rows, "precision": "fp32", "compile": False}
        settings = {"model": {"name": tmp_path / "start"}, "data": data, "train": train, "log": {"every": 1}}
        finetune(settings | {"out": tmp_path / f"by-{rows}"})
    assert column(tmp_path / "by-2") == pytest.approx(column(tmp_path / "by-1"), abs=1e-5)
