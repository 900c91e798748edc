"""model.freeze and model.lora: what is trained, what is exported, and what is refused."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file

from blocktrain import pretrain
from data_prep.common.errors import UserError
from pipeline.config import LoraConfig, ModelConfig
from pipeline.model.adapting.partial_training import restrict_training
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.tensors import TensorReader
from tests.helpers import StopAt, column, command, flags, run, same_weights, tiny, weights
from tests.pipeline.engines.cases import assert_same_training, probed
from tests.pipeline.finetuning import labelled
from tests.pipeline.model import adapting

pytestmark = pytest.mark.slow

AUTO = {"bert": tf.AutoModelForMaskedLM, "modernbert": tf.AutoModelForMaskedLM, "t5": tf.AutoModelForSeq2SeqLM}
LORA = {"model__lora__rank": 2}
IDS = torch.arange(10, 34).view(2, 12)


def starting_from(base, **settings):
    named = {"model__type": None, "model__config": {}, "model__name": str(base)}
    return named | {"train__steps": 3, "optim__lr": 1e-2, "eval__max_blocks": 2} | settings


def logits(model):
    decoding = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **decoding).logits


def with_adapter(auto, export):
    """As docs/partial-training.md has it."""
    name = peft.PeftConfig.from_pretrained(export / "adapter").base_model_name_or_path
    base = auto.from_pretrained(name, config=tf.AutoConfig.from_pretrained(export), ignore_mismatched_sizes=True)
    return peft.PeftModel.from_pretrained(base, export / "adapter")


def changed(out, base):
    before, after = load_file(base / "model.safetensors"), weights(out)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def with_optimizer_state(out):
    names = TensorReader(checkpoints_in(out)[-1].tensor_files).shapes
    return {name.split("/")[1] for name in names if name.startswith("optimizer/")}


def test_frozen_weights_get_no_gradient_no_state_and_no_decay(pretrained, tmp_path):
    base, with_gradient = pretrained("bert"), set()

    def watch(model):
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda _, name=name: with_gradient.add(name))
        return model

    # The output layer is the embeddings by another name.
    frozen = {"model__freeze": [r"decoder\.weight", r"layer\.0\."], "optim__weight_decay": 0.5}
    run(tmp_path, **starting_from(base, **frozen, model__transform=watch))
    trained = {name for name in weights(tmp_path) if "layer.0." not in name and "word_embeddings" not in name}
    assert changed(tmp_path, base) == with_optimizer_state(tmp_path) == with_gradient == trained


@pytest.mark.parametrize(
    ("kind", "also_train"),
    [
        ("bert", ["word_embeddings", "bias", "LayerNorm", "transform.dense"]),
        ("gpt2", ["lm_head"]),
        ("t5", ["relative_attention_bias", "final_layer_norm"]),
        ("llama", ["embed_tokens", "lm_head", "norm", "0.mlp"]),
        ("mixtral", []),
    ],
)
def test_the_export_is_the_trained_model_and_so_is_the_adapter_on_its_base(pretrained, tmp_path, kind, also_train):
    base, auto = pretrained(kind), AUTO.get(kind, tf.AutoModelForCausalLM)
    settings = starting_from(base, **LORA, model__lora__alpha=5, model__lora__also_train=also_train)
    trained = probed(lambda live: logits(live.accelerator.model), tmp_path, **settings)
    merged = auto.from_pretrained(tmp_path / "model")
    assert not any("lora" in name for name in merged.state_dict())
    assert (trained - logits(auto.from_pretrained(base))).abs().max() > 1e-2
    adapter = tmp_path / "model" / "adapter"
    for model in (merged, peft.PeftModel.from_pretrained(auto.from_pretrained(base), adapter)):
        assert (logits(model) - trained).abs().max() < 1e-4
    if kind not in ("bert", "gpt2"):  # transformers' own loader reads no tied weight or lone bias
        assert (logits(auto.from_pretrained(adapter)) - trained).abs().max() < 1e-4
    if not also_train:
        assert all("lora_" in name for name in with_optimizer_state(tmp_path))
        assert 2 * len(changed(tmp_path, base)) == len(load_file(adapter / "adapter_model.safetensors"))


def test_frozen_layers_get_no_adapter(pretrained, tmp_path):
    base = pretrained("bert")
    run(tmp_path, **starting_from(base, **LORA, model__lora__targets=["query$"], model__freeze=[r"layer\.0\."]))
    assert changed(tmp_path, base) == {"bert.encoder.layer.1.attention.self.query.weight"}
    card = (tmp_path / "model" / "README.md").read_text()
    assert "`model.lora.rank` | `2`" in card
    assert str(base) not in card


def add_gain(model):
    model.transformer.h[0].mlp.c_fc.weight.data *= 2
    model.transformer.ln_f = torch.nn.Sequential(model.transformer.ln_f, torch.nn.PReLU())
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"model__freeze": ["wte", r"h\.0"], "optim__name": "adafactor"},
        LORA | {"optim__name": "muon", "model__lora__dropout": 0.2, "model__lora__also_train": ["ln_f"]},
        LORA | {"optim__name": "adamw_8bit", "model__transform": add_gain, "model__lora__also_train": ["ln_f"]},
    ],
)
def test_a_resume_is_exact_and_needs_no_base_model(pretrained, tmp_path, settings):
    base = Path(shutil.copytree(pretrained("gpt2"), tmp_path / "base"))
    settings = starting_from(base, **settings)
    trained = probed(lambda live: logits(live.accelerator.model), tmp_path / "whole", **settings)
    assert not run(tmp_path / "resumed", hooks=[StopAt(2)], **settings).finished
    shutil.rmtree(base)
    result = run(tmp_path / "resumed", **settings)
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert (logits(result.load_model()) - trained).abs().max() < 1e-4


def test_the_fast_head_and_recomputation_change_nothing(pretrained, tmp_path):
    settings = starting_from(pretrained("bert"), **LORA, model__lora__dropout=0.2)
    run(tmp_path / "plain", **settings, train__fast_head=False)
    run(tmp_path / "fast", **settings, train__fast_head=True, train__gradient_checkpointing=True)
    assert_same_training(tmp_path / "fast", tmp_path / "plain")


def test_a_model_object_gets_adapters_and_stays_as_it_is(pretrained, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(pretrained("llama"))
    before = logits(model)
    config = tiny(tmp_path, **starting_from("", **LORA) | {"model__name": None})
    merged = pretrain(config, model=model).load_model()
    assert torch.equal(logits(model), before)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "model" / "adapter")
    assert (logits(adapted) - logits(merged)).abs().max() < 1e-4 < (logits(merged) - before).abs().max()


def test_evaluating_a_run_uses_its_own_adapters(pretrained, tmp_path, capsys):
    settings = starting_from(pretrained("gpt2"))
    result = run(tmp_path, **settings, **LORA, model__lora__alpha=30)
    capsys.readouterr()
    assert command("eval", *flags(tiny(tmp_path, **settings)), "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(result.metrics["eval/loss"], abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
def test_a_classifier_trains_its_new_head_and_the_adapter_carries_it(pretrained, tmp_path, kind):
    out = labelled.finetune(tmp_path / "first", pretrained(kind), **LORA, train__steps=4)
    in_full = {name.rpartition(".")[0] for name in with_optimizer_state(out) if "lora_" not in name}
    heads = {"bert": {"classifier", "bert.pooler.dense"}, "roberta": {"classifier.dense", "classifier.out_proj"}}
    assert in_full == heads.get(kind, {"score"})
    auto = tf.AutoModelForSequenceClassification
    merged = auto.from_pretrained(out / "model")
    assert (logits(with_adapter(auto, out / "model")) - logits(merged)).abs().max() < 1e-4

    if kind != "gpt2":
        again = labelled.finetune(tmp_path / "second", out / "model" / "adapter", train__steps=1, optim__lr=0)
        assert (logits(auto.from_pretrained(again / "model")) - logits(merged)).abs().max() < 1e-4


def test_text_to_text_from_an_adapter(pretrained, tmp_path):
    first = labelled.finetune(tmp_path / "first", pretrained("t5"), **LORA, train__steps=2)
    second = labelled.finetune(tmp_path / "second", first / "model" / "adapter", **LORA, train__steps=2)
    assert column(second, "eval/loss")[0] == pytest.approx(min(column(first, "eval/loss")[1:]), abs=1e-4)


def advised(refusal):
    return yaml.safe_load(str(refusal.value).partition("also_train=")[2].partition(", or name")[0])


def without_head(base, folder):
    tf.AutoModel.from_pretrained(base).save_pretrained(folder)
    return tf.AutoTokenizer.from_pretrained(base).save_pretrained(folder) and folder


def with_fewer_rows(base, folder):
    model = tf.AutoModelForMaskedLM.from_pretrained(base)
    model.resize_token_embeddings(model.config.vocab_size - 3)
    model.save_pretrained(folder)
    return tf.AutoTokenizer.from_pretrained(base).save_pretrained(folder) and folder


@pytest.mark.parametrize(("make", "new"), [(without_head, "cls.predictions"), (with_fewer_rows, "word_embeddings")])
def test_new_weights_do_not_stay_untrained_in_silence(pretrained, tmp_path, capsys, make, new):
    settings = starting_from(make(pretrained("bert"), tmp_path / "base"), **LORA)
    with pytest.raises(UserError, match=f"LoRA would never train them: .*{new}") as refusal:
        adapting.built(tmp_path / "base", lora=LoraConfig(rank=2))
    advice = advised(refusal)
    for name, mend in {"trained": {"model__lora__also_train": advice}, "frozen": {"model__freeze": advice}}.items():
        capsys.readouterr()
        export = run(tmp_path / name, **settings, **mend).model
        assert ("they are never trained" in capsys.readouterr().err) == (name == "frozen")
        merged = logits(tf.AutoModelForMaskedLM.from_pretrained(export))
        assert (logits(with_adapter(tf.AutoModelForMaskedLM, export)) - merged).abs().max() < 1e-4

    again, origin = adapting.built(export / "adapter")
    ours = again.state_dict() | origin.tensors  # the base's pooler too
    assert all(torch.allclose(ours[name], each, atol=1e-6) for name, each in weights(export.parent).items())


@pytest.mark.parametrize("kind", ["roberta", "bart"])
def test_lora_with_a_new_vocabulary_and_length(tmp_path, kind):
    """Also from an adapter. The vocabulary is of the same size, so no shape shows that it has changed."""
    auto = type(adapting.stock(kind, tmp_path / "base"))
    first = tmp_path / "base"
    if kind == "roberta":
        first = run(tmp_path / "first", **starting_from(first, **LORA, train__steps=2)).model
    changes = {"model__vocabulary": "transfer", "model__positions": 40, "data__block_size": 40}
    changes |= LORA | {"data__path": adapting.corpus_of(adapting.shuffled()[0], tmp_path / "corpus")}
    with pytest.raises(UserError, match=r"LoRA would never train them: .*(embed|shared)") as refusal:
        adapting.built(first, adapting.shuffled()[0], vocabulary="transfer", positions=40, lora=LoraConfig(rank=2))
    changes["model__lora__also_train"] = advised(refusal)

    trained = probed(lambda live: logits(live.accelerator.model), tmp_path / "run", **starting_from(first, **changes))
    for model in (auto.from_pretrained(tmp_path / "run" / "model"), with_adapter(auto, tmp_path / "run" / "model")):
        assert (logits(model) - trained).abs().max() < 1e-4
    if kind == "bart":
        return
    from_adapter = starting_from(first / "adapter", **changes)
    assert not run(tmp_path / "resumed", **from_adapter, hooks=[StopAt(1)]).finished
    run(tmp_path / "resumed", **from_adapter)
    # Until the first update, after which it shows that the new adapters began at other random values.
    assert column(tmp_path / "resumed")[:2] == pytest.approx(column(tmp_path / "run")[:2], abs=1e-4)


@pytest.mark.parametrize(
    ("freeze", "lora", "message"),
    [
        (["embeddings", "embedings"], {}, r"model.freeze: 'embedings' matches no parameter.*layer\.\{0-11\}"),
        (["layer.[0-5"], {}, "model.freeze: .* is not a regular expression"),
        (["."], {}, "nothing to train"),
        ([], {"alpha": 8}, "model.lora.alpha has no effect without a rank"),
        ([], {"also_train": ["bias"]}, "model.lora.also_train has no effect"),
        ([], {"rank": 10**6}, "no weight to adapt has a rank above 768"),
        ([], {"rank": 2, "targets": ["*query"]}, "model.lora.targets: .* is not a regular expression"),
        ([], {"rank": 2, "targets": ["query", "word_embeddings"]}, "'word_embeddings' matches no linear layer"),
        ([], {"rank": 2, "targets": ["decoder"]}, "'decoder' matches no linear layer"),
        ([], {"rank": 2, "also_train": ["pooler"]}, "also_train: 'pooler' matches no parameter"),
        (["query"], {"rank": 2, "targets": ["query"]}, "'query' leaves no layer to adapt"),
        (["encoder"], {"rank": 2}, "the default leaves no layer to adapt"),
        (["cls"], {"rank": 2, "also_train": ["transform"]}, "model.freeze takes all that 'transform' matches"),
    ],
)
def test_what_would_do_nothing_is_refused(freeze, lora, message):
    with torch.device("meta"):
        model = tf.BertForMaskedLM(tf.BertConfig())
    with pytest.raises(UserError, match=message):
        restrict_training(model, ModelConfig(freeze=freeze, lora=LoraConfig(**lora)))


def test_lora_on_a_new_model_is_refused():
    with pytest.raises(UserError, match=r"model\.lora is for a trained model"):
        adapting.built(type="bert", config=adapting.SHAPES["bert"], lora=LoraConfig(rank=2))


def test_adapters_are_counted_without_weights():
    with torch.device("meta"):
        model = tf.GPT2LMHeadModel(tf.GPT2Config())
    restrict_training(model, ModelConfig(lora=LoraConfig(rank=16)))
    assert all(parameter.is_meta for parameter in model.parameters())
    sides = (768 + 2304) + (768 + 768) + 2 * (768 + 3072)
    assert sum(each.numel() for each in model.parameters() if each.requires_grad) == 12 * 16 * sides
