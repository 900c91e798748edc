"""A `model.name` that is an adapter which peft saved."""

import json

import peft
import pytest
import torch
import transformers as tf

from data_prep import UserError
from tests.helpers import run, weights
from tests.pipeline.model.adapting import built, continuing
from tests.pipeline.model.test_partial_training import IDS, logits


def made_by_peft(base, folder, auto=tf.AutoModelForCausalLM, labels=2, **settings):
    lora = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(auto.from_pretrained(base, num_labels=labels), lora)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"task_type": "CAUSAL_LM", "use_dora": True}),
        ("llama", {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"modules_to_save": ["lm_head"]}),  # these two untie the head
        ("gpt2", {"target_modules": ["wte", "c_attn"]}),
    ],
)
def test_an_adapter_made_by_peft_is_continued(pretrained, tmp_path, kind, settings):
    adapted = made_by_peft(pretrained(kind), tmp_path / "adapter", **settings)
    model = built(tmp_path / "adapter")[0]
    if kind == "gpt2":  # the export must keep the head apart
        model = run(tmp_path / "run", **continuing(tmp_path / "adapter", optim__lr=0, train__steps=1)).load_model()
    assert (logits(model) - logits(adapted)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("auto", "task"), [(tf.AutoModelForSequenceClassification, "SEQ_CLS"), (tf.AutoModel, "FEATURE_EXTRACTION")]
)
def test_an_adapter_for_another_head_gives_its_body(pretrained, tmp_path, auto, task):
    adapted = made_by_peft(pretrained("bert"), tmp_path / "adapter", auto, labels=5, task_type=task)
    model = built(tmp_path / "adapter")[0]
    expected = adapted.get_base_model().base_model.eval()(IDS).last_hidden_state
    assert (model.bert(IDS).last_hidden_state - expected).abs().max() < 1e-4
    head = "cls.predictions.transform.dense.weight"
    assert torch.equal(model.get_parameter(head), weights(pretrained("bert").parent)[head])


def based_on(name):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name(folder)}))

    return change


def narrowed(folder):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": ["q_proj"]}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (based_on(lambda folder: None), "names no base model"),
        (based_on(lambda folder: str(folder / "gone")), "base model, .*gone, is not there"),
        (based_on(str), "is its own base"),
        (narrowed, "differ in 24 tensors"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "as JSON"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut"), "Cannot merge the adapter"),
        (lambda folder: (folder / "model.safetensors").touch(), "both a whole model and an adapter"),
    ],
)
def test_a_broken_adapter_is_refused(pretrained, tmp_path, damage, message):
    made_by_peft(pretrained("llama"), tmp_path / "adapter")
    damage(tmp_path / "adapter")
    with pytest.raises(UserError, match=message):
        built(tmp_path / "adapter")
