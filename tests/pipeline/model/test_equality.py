"""Our arithmetic against the stock model's own, and against `Trainer`."""

import numpy as np
import pytest
import torch
from pipeline.training.run import Training
from transformers import Trainer, TrainingArguments

from pipeline.launch.processes import Processes
from pipeline.model.build import build_model
from pipeline.model.fast import fused_loss
from pipeline.pretraining.task import pretraining_task
from pipeline.runs.folder import RunFolder
from pipeline.system.signals import Stop
from pipeline.training.startup import start_up
from tests.helpers import MODELS, column, load, run, tiny, weights

ISOLATING = ["bert", "roberta", "modernbert", "gpt2", "llama", "gemma2"]


def new_model(config):
    return build_model(pretraining_task(config).model)[0]


def assembled(out, model, **settings):
    """A run, and a separate stock model with the same weights, none of which is trivially 0 or 1."""
    startup = start_up(load(tiny(out, model, optim__clip=0, **settings)), Processes())
    ours = Training(startup, startup.request.new(), RunFolder(out), Stop(None))
    for parameter in ours.accelerator.model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    stock = new_model(startup.config).train()
    stock.load_state_dict(ours.accelerator.model.state_dict())
    return ours, stock


def batch_of(ours, step, rows=None):
    examples = ours.source.rows(step)
    return {name: torch.from_numpy(array) for name, array in examples.arrays(rows or range(len(examples))).items()}


def take_step(ours, micro_batches):
    """The run's first, by the real loop."""
    ours.step = 1
    ours.run_loop(ours.begin_step(batches) for batches in [micro_batches])


def loss_and_gradients(ours, rows=None):
    gradients = {}
    parameters = dict(ours.accelerator.model.named_parameters())
    ours.accelerator.update = lambda: gradients.update({name: each.grad for name, each in parameters.items()})
    take_step(ours, list(ours.layout.micro_batches(rows or ours.source.rows(1))))
    return ours.outcome.loss, gradients


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("micro_batch_size", "checkpointing"), [(8, False), (3, True)])
def test_loss_and_gradients_equal_the_stock_models(tmp_path, monkeypatch, model, micro_batch_size, checkpointing):
    monkeypatch.setitem(fused_loss.CHUNK_BYTES, "cpu", 2 * 7000)
    parts, options = [range(8)], {}
    if model == "mixtral":  # its balancing loss is averaged per micro-batch
        micro_batch_size = {3: 4}.get(micro_batch_size, micro_batch_size)
        parts = [range(start, start + micro_batch_size) for start in range(0, 8, micro_batch_size)]
        options = {"output_router_logits": True}
    settings = {"train__micro_batch_size": micro_batch_size, "train__gradient_checkpointing": checkpointing}
    ours, stock = assembled(tmp_path, model, **settings)
    assert ours.accelerator.scorer.speedups.fast_head

    loss, gradients = loss_and_gradients(ours)
    expected = sum(stock(**batch_of(ours, 1, part), **options).loss for part in parts) / len(parts)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-5, rtol=1e-5)


def test_unequal_target_counts_and_a_micro_batch_without_targets_change_nothing(tmp_path):
    ours, stock = assembled(tmp_path, "bert", train__micro_batch_size=1)
    batch = batch_of(ours, 1)
    batch["labels"][0], batch["labels"][1, :16] = -100, -100

    class Edited(list):
        def arrays(self, rows):
            return {name: tensor[rows].numpy() for name, tensor in batch.items()}

    loss, gradients = loss_and_gradients(ours, Edited(range(8)))
    (expected := stock(**batch).loss).backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients, {n: p.grad for n, p in stock.named_parameters()}, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_twenty_steps_match_trainer(tmp_path, model):
    settings = {"train__steps": 20, "optim__schedule": "linear", "optim__warmup": 4, "optim__weight_decay": 0.1}
    run(tmp_path / "ours", model, train__micro_batch_size=3, **settings)

    ours, _ = assembled(tmp_path / "unused", model, **settings)
    torch.manual_seed(0)
    stock = new_model(ours.config)
    batches = [batch_of(ours, step) for step in range(1, 21)]
    for batch in batches:  # never a target, but Trainer would count it in GPT-2's mean
        batch["labels"] = batch["labels"].index_fill(1, torch.tensor(0), -100)

    class SameBatches(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(batches, batch_size=None)

    rates = {"learning_rate": 1e-3, "warmup_steps": 4, "weight_decay": 0.1, "lr_scheduler_type": "linear"}
    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    trainer = SameBatches(
        stock, TrainingArguments(tmp_path / "trainer", max_steps=20, logging_steps=1, **rates, **quiet)
    )
    trainer.train()
    for key, theirs in (("train/loss", "loss"), ("train/lr", "learning_rate"), ("train/grad_norm", "grad_norm")):
        expected = [row[theirs] for row in trainer.state.log_history[:20]]
        assert column(tmp_path / "ours", key) == pytest.approx(expected, rel=2e-5, abs=1e-9)
    for name, tensor in weights(tmp_path / "ours").items():
        if (
            "key.bias" not in name and "c_attn.bias" not in name
        ):  # their gradient is rounding noise, which Adam scales up
            torch.testing.assert_close(tensor, stock.state_dict()[name], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", ISOLATING)
@pytest.mark.parametrize("attention", ["auto", "eager"])
def test_an_isolated_document_gets_the_logits_it_gets_alone(tmp_path, model, attention):
    settings = {"data__isolate_documents": True, "data__block_size": 96, "model__attention": attention}
    ours, stock = assembled(tmp_path, model, **settings)
    batch, samples = batch_of(ours, 1), [ours.source.rows(1).sample(row) for row in range(8)]
    together, pieces = ours.accelerator.model(**ours.accelerator.scorer.inputs(batch)).logits, 0
    for row, sample in enumerate(samples):
        documents = sample.blocks.document_numbers(sample.index)
        for part in (np.flatnonzero(documents == number) for number in np.unique(documents)):
            alone = stock(input_ids=batch["input_ids"][row, part][None]).logits[0]
            torch.testing.assert_close(together[row, part], alone, atol=1e-5, rtol=1e-5)
            if ours.layout.shifts_labels:
                assert (batch["labels"][row, part] == -100).tolist() == [True] + [False] * (len(part) - 1)
            pieces += 1
    assert pieces > len(samples)


def saved_bytes(ours):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        ours.model(**batch_of(ours, 1))
    return sum(sizes)


def test_the_fast_head_never_holds_full_logits_and_runs_on_targets_only(tmp_path, monkeypatch):
    monkeypatch.setitem(fused_loss.CHUNK_BYTES, "cpu", 2 * 5000)
    ours, _ = assembled(tmp_path, "bert")
    head, shapes = ours.accelerator.scorer, []
    head.softmax_pass = lambda logits, *rest: shapes.append(logits.shape) or fused_loss.softmax_pass(logits, *rest)
    loss_and_gradients(ours)
    assert sum(rows for rows, _ in shapes) == 8 * round(0.15 * 32)
    assert len(shapes) > 1 and max(shape.numel() for shape in shapes) < 5000 + shapes[0][1]


@pytest.mark.parametrize(("scale", "soft_cap", "width"), [(1.0, None, 128), (0.5, None, 128), (0.5, 2.0, 67)])
def test_an_odd_vocabulary_is_aligned_and_the_filler_gets_no_probability(monkeypatch, scale, soft_cap, width):
    monkeypatch.setitem(fused_loss.CHUNK_BYTES, "cpu", 1000)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 4), (67, 4), (67,))]
    labels, widths = torch.tensor([0, 66, -100, 5, 6, 7, 8, 9, 66]), set()
    transform = fused_loss.LogitTransform(scale, soft_cap)

    def softmax(products, *rest):
        widths.add(products.shape[1])
        return fused_loss.softmax_pass(products, *rest)

    loss, _ = fused_loss.FusedLoss.apply(*inputs, labels, softmax, transform, True)
    expected = torch.nn.functional.cross_entropy(transform.logits(hidden @ weight.T, bias), labels, reduction="sum")
    assert widths == {width}
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in (loss, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "modernbert", "llama", "t5"])
def test_gradient_checkpointing_keeps_fewer_activations(tmp_path, model):
    kept = [saved_bytes(assembled(tmp_path, model, train__gradient_checkpointing=on)[0]) for on in (True, False)]
    assert kept[0] < kept[1] / 3


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_in_force_with_fp32_weights_and_close_gradients(tmp_path, precision, dtype):
    ours, stock = assembled(tmp_path, "llama", train__precision=precision)
    seen = []
    ours.accelerator.model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    _, gradients = loss_and_gradients(ours)
    stock(**batch_of(ours, 1)).loss.backward()
    assert seen == [dtype] and {p.dtype for p in ours.accelerator.model.parameters()} == {torch.float32}
    assert ours.accelerator.loss_scale == (2**16 if precision == "fp16" else 1)
    for name, parameter in stock.named_parameters():
        assert (gradients[name] - parameter.grad).norm() < 0.05 * parameter.grad.norm()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bert", "modernbert", "gpt2", "llama", "t5"])
def test_a_step_reads_from_the_device_once(tmp_path, monkeypatch, model):
    ours, _ = assembled(tmp_path, model, train__micro_batch_size=2)
    micro_batches = list(ours.layout.micro_batches(ours.source.rows(1)))
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "cpu"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *args, name=name, stock=stock: reads.append(name) or stock(*args)
        )
    take_step(ours, micro_batches)
    assert reads == ["tolist"]
