"""The parts in other people's loops."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers import AutoConfig, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from blocktrain import BlockDataset, Collator, UserError, make_optimizer, speed_up
from tests.helpers import CORPUS, MODELS
from tests.pipeline.model import adapting

BLOCKS = BlockDataset(CORPUS, block_size=32)
FAMILIES = dict.fromkeys(["bert", "roberta", "distilbert", "modernbert"], "mlm") | {"t5": "span"}
CLASSES = {"mlm": "AutoModelForMaskedLM", "causal": "AutoModelForCausalLM", "span": "AutoModelForSeq2SeqLM"}
SERVED = ["bert", "roberta", "modernbert", "gpt2", "llama"]


def stock_model(name, **changes):
    torch.manual_seed(0)
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep", "decoder_start")}
    config = AutoConfig.for_model(name, vocab_size=512, **MODELS[name] | ids | changes)
    model = getattr(transformers, CLASSES[FAMILIES.get(name, "causal")]).from_config(config)
    for parameter in model.parameters():  # so that zero biases and unit norms cannot hide a difference
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def batch_for(name):
    return Collator(BLOCKS.tokenizer, FAMILIES.get(name, "causal"))([BLOCKS[row] for row in range(4)])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_stock_loss_and_gradients_without_logits(name):
    stock = stock_model(name, **({"output_router_logits": True} if name == "mixtral" else {}))
    given = copy.deepcopy(stock)
    assert speed_up(given) is given is speed_up(given)
    batch = batch_for(name) | {"attention_mask": None}
    for options in ({}, {"num_items_in_batch": torch.tensor(77)}):
        ours, theirs = (model(**batch, **options) for model in (given, stock))
        assert ours.logits is None
        torch.testing.assert_close(ours.loss, theirs.loss)
        (ours.loss + theirs.loss).backward()
    torch.testing.assert_close(*({n: p.grad for n, p in model.named_parameters()} for model in (given, stock)))


def with_adapted_head(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))


def with_hook_on_head(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    return model


@pytest.mark.parametrize(
    ("kind", "then", "options"),
    [
        ("llama", with_adapted_head, {}),
        ("llama", with_hook_on_head, {}),
        ("llama", None, {"ignore_index": int(BLOCKS[0]["input_ids"][5])}),
        ("dbrx", None, {"output_router_logits": True}),
    ],
)
def test_what_is_added_later_or_asked_for_in_a_call_counts_as_in_the_stock_model(kind, then, options):
    results = []
    ids = batch_for("llama")["input_ids"]
    for model in (adapting.stock(kind), speed_up(adapting.stock(kind))):
        torch.manual_seed(0)
        model = (then(model) if then else model).train()
        loss = model(input_ids=ids, labels=ids, **options).loss
        loss.backward(retain_graph=True)
        loss.backward()
        results.append([loss, *(each.grad for each in model.parameters() if each.requires_grad)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_everything_else_is_stock(tmp_path):
    stock = stock_model("bert").eval()
    state = torch.get_rng_state()
    fast = speed_up(copy.deepcopy(stock))
    assert not fast.training and torch.equal(torch.get_rng_state(), state)
    batch = batch_for("bert")
    assert torch.equal(fast(**batch).logits, stock(**batch).logits)
    assert torch.equal(fast.train()(batch["input_ids"]).logits, stock(**batch).logits)
    assert inspect.signature(fast.forward) == inspect.signature(stock.forward)
    for name, model in {"fast": fast, "stock": stock}.items():
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fast" / file.name).read_bytes()


def test_a_copy_trains_its_own_weights_and_an_interrupt_leaves_no_trace():
    fast = speed_up(stock_model("bert"))
    batch = batch_for("bert")
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        output = twin(**batch)
        output.loss.backward()
        assert output.logits is None and twin.cls.predictions.bias.grad.any() and fast.cls.predictions.bias.grad is None

    def interrupt(*_):
        raise KeyboardInterrupt

    with fast.bert.encoder.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fast(**batch)
    assert fast.eval()(**batch).logits.shape == (4, 32, 512)


def trainer_log(name, folder, is_fast, **arguments):
    """Losses, then gradient norms. transformers' own collator masks another number of tokens in each batch."""
    model = stock_model(name)
    is_masked = name in FAMILIES
    collator = DataCollatorForLanguageModeling(BLOCKS.tokenizer) if is_masked else Collator(BLOCKS.tokenizer, "causal")
    settings = {"max_steps": 4, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "logging_steps": 1}
    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(folder, learning_rate=1e-2, **settings, **quiet, **arguments)
    has_logits = []
    model.register_forward_hook(lambda _, __, output: has_logits.append(output.logits is not None))
    trainer = Trainer(speed_up(model) if is_fast else model, arguments, collator, train_dataset=BLOCKS)
    has_logits.clear()
    trainer.train()
    assert has_logits == [not is_fast] * 8
    return [row[key] for key in ("loss", "grad_norm") for row in trainer.state.log_history[:4]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "modernbert", "llama"])
def test_trainer_gives_the_stock_losses_under_accumulation(tmp_path, name):
    assert trainer_log(name, tmp_path, True) == pytest.approx(trainer_log(name, tmp_path, False), abs=1e-4)


@pytest.mark.slow
def test_compile_reaches_the_trunk_and_ends_although_the_targets_vary():
    stock = stock_model("bert", num_hidden_layers=1)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code.count("scaled_dot_product_attention("))
        return graph

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(speed_up(copy.deepcopy(stock)), backend=backend)
    counts = []
    for hidden in range(1, 4):
        batch = batch_for("bert")
        batch["labels"][:, : 3 * hidden] = -100
        output = compiled(**batch)
        output.loss.backward()
        assert output.logits is None and output.loss.item() == pytest.approx(stock(**batch).loss.item(), abs=1e-4)
        counts.append(len(graphs))
    assert sum(graphs) == 1, "the layer is compiled, and once"
    assert counts[1] == counts[-1]


class Smoothed(transformers.BertForMaskedLM):
    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, **options)
        if labels is not None:
            flat = output.logits.flatten(0, 1), labels.flatten()
            output.loss = torch.nn.functional.cross_entropy(*flat, label_smoothing=0.5) * 1.01
        return output


def with_learnt_scale():
    model = stock_model("bert")
    model.scale = torch.nn.Parameter(torch.ones(()))
    model.cls.register_forward_hook(lambda _, __, logits: logits * model.scale)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "takes a transformers model"),
        (lambda: stock_model("bert").bert, "BertModel has no language-model head"),
        (lambda: Smoothed(stock_model("bert").config), "not the plain cross-entropy"),
        (with_learnt_scale, "changes the logits after its output layer"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_and_left_alone(make, message):
    model = make()
    kind = type(model)
    with pytest.raises(UserError, match=message):
        speed_up(model)
    assert type(model) is kind


def test_the_collator_follows_torchs_seed_and_takes_the_objectives_settings():
    collate = Collator(BLOCKS.tokenizer, "mlm", mask_rate=0.5)
    items = [BLOCKS[row] for row in range(16)]
    torch.manual_seed(1)
    first, second = (collate(items)["labels"] for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(collate(items)["labels"], first) and not torch.equal(first, second)
    assert (first != -100).float().mean() == pytest.approx(0.5, abs=0.05)
    with pytest.raises(UserError, match="one length"):
        collate([BLOCKS[0], {"input_ids": [5, 6]}])
    with pytest.raises(UserError, match=r"Did you mean 'objective\.mask_rate'"):
        Collator(BLOCKS.tokenizer, "mlm", mlm_probability=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon", "adamw_8bit"])
def test_an_optimizer_goes_on_exactly_from_its_state_dict(name):
    def stepped(model, optimizer):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    first = stock_model("llama").train()
    first.model.layers[0].mlp.up_proj.weight.data = torch.randn(256, 32)  # large enough for 8 bits
    optimizer = make_optimizer(first, name, lr=0.01)
    before = stepped(first, optimizer)
    second = copy.deepcopy(first)
    restored = make_optimizer(second, name, lr=0.5)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    after = stepped(second, restored)
    torch.testing.assert_close(after, stepped(first, optimizer), atol=0, rtol=0)
    assert not any(torch.equal(after[key], before[key]) for key in after)
