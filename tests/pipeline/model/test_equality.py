"""Our arithmetic against the stock model's own, and against `Trainer`."""

import copy

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments

from blocktrain import BlockDataset, Collator
from pipeline.config.families import FAMILIES
from pipeline.config.settled import Speedups
from pipeline.model.architecture import first_position
from pipeline.model.fast import fused_loss
from pipeline.model.fast.self_check import SelfCheck
from pipeline.model.scorer import Scorer, Scoring
from tests.helpers import CORPUS, MODELS, column, run, weights
from tests.pipeline.model.adapting import FAMILY, SHAPES, built, stock

BLOCKS = BlockDataset(CORPUS, block_size=32)
FAST = Speedups(fast_head=True)


def batch_for(kind):
    torch.manual_seed(0)
    return dict(Collator(BLOCKS.tokenizer, FAMILY.get(kind, "mlm"))([BLOCKS[row] for row in range(8)]))


def scorer_of(kind, speedups=FAST, precision="fp32", **options):
    family = FAMILIES[FAMILY.get(kind, "mlm")]
    scoring = Scoring(family, max_targets=8 if family.is_framed else None, is_stock=True, **options)
    return Scorer(stock(kind), scoring, speedups, precision).train()


def gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters()}


class Watch:
    """A hook that notes the model before step 1, each micro-batch, and the gradients that each update gets."""

    def __init__(self):
        self.batches = []
        self.applied = []

    def on_start(self, view):
        def note(scorer, _, batch):
            if scorer.training and batch:
                self.batches.append({name: each.clone() for name, each in batch.items()})

        self.start = copy.deepcopy(view.model).train()
        view.accelerator.scorer.register_forward_pre_hook(note, with_kwargs=True)
        view.optimizer.register_step_pre_hook(lambda *_: self.applied.append(gradients(view.model)))

    def steps(self, count):
        """Each step's micro-batches, joined."""
        size = len(self.batches) // count
        parts = [self.batches[first : first + size] for first in range(0, len(self.batches), size)]
        return [{name: torch.cat([each[name] for each in part]) for name in part[0]} for part in parts]


@pytest.mark.parametrize("kind", [*MODELS, "dbrx"])
def test_loss_and_gradients_equal_the_stock_models_and_the_check_says_so(monkeypatch, kind):
    monkeypatch.setitem(fused_loss.CHUNK_BYTES, "cpu", 2 * 7000)
    batch = batch_for(kind)
    model = stock(kind).train()
    expected = model(**batch, **{"output_router_logits": True} if kind in ("mixtral", "dbrx") else {}).loss
    expected.backward()
    for speedups in (FAST, Speedups(fast_head=True, gradient_checkpointing=True)):
        scorer = scorer_of(kind, speedups)
        score = scorer(**batch)
        (score.loss_sum / score.targets).backward()
        torch.testing.assert_close(score.loss_sum / score.targets, expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(gradients(scorer.model), gradients(model), atol=1e-5, rtol=1e-5)
    assert SelfCheck(model, scorer.scoring).speedups(speedups) is None


def test_a_model_with_a_z_loss_is_trained_on_its_own_loss_without_the_fast_head(tmp_path, capsys):
    watch = Watch()
    run(tmp_path, "bamba", model__config=SHAPES["bamba"], hooks=[watch], train__steps=1, optim__clip=0)
    assert "train.fast_head is off: the model's loss has further terms" in capsys.readouterr().err
    (batch,) = watch.steps(1)
    expected = watch.start(**batch).loss
    expected.backward()
    assert column(tmp_path) == pytest.approx([expected.item()], abs=1e-5)
    torch.testing.assert_close(watch.applied[0], gradients(watch.start), atol=1e-6, rtol=1e-4)
    filler = batch | {"labels": torch.full_like(batch["labels"], -100)}
    assert Scorer(watch.start, Scoring(FAMILIES["causal"]))(**filler).loss_sum == 0


@pytest.mark.parametrize(
    ("kind", "changes"), [("bamba", {"z_loss_coefficient": 0.0}), ("mixtral", {"output_router_logits": True})]
)
def test_a_plain_or_a_balancing_loss_is_not_taken_for_one_of_the_models_own(kind, changes):
    assert not built(type=kind, config=SHAPES[kind] | changes)[0].has_own_loss


def test_unequal_target_counts_and_a_micro_batch_without_targets_change_nothing(tmp_path):
    def fewer_targets(scorer, _, batch):
        if scorer.training:  # none in the first row, and about half in the second
            batch["labels"][:, : 32 - 16 * min(2, len(watch.batches))] = -100

    class Edit:
        def on_start(self, view):
            view.accelerator.scorer.register_forward_pre_hook(fewer_targets, with_kwargs=True)

    watch = Watch()
    run(tmp_path, hooks=[Edit(), watch], train__steps=1, train__micro_batch_size=1, optim__clip=0)
    (batch,) = watch.steps(1)
    assert len(set((batch["labels"] != -100).sum(dim=1).tolist())) == 3
    expected = watch.start(**batch).loss * (batch["labels"] != -100).sum() / 32  # the step counted 4 in each row
    expected.backward()
    assert column(tmp_path) == pytest.approx([expected.item()], abs=1e-5)
    torch.testing.assert_close(watch.applied[0], gradients(watch.start), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_twenty_steps_match_trainer(tmp_path, kind):
    settings = {"train__steps": 20, "optim__schedule": "linear", "optim__warmup": 4, "optim__weight_decay": 0.1}
    watch = Watch()
    run(tmp_path / "ours", kind, hooks=[watch], train__micro_batch_size=3, **settings)
    batches = watch.steps(20)
    for batch in batches:  # never a target, but Trainer would count it in GPT-2's mean
        batch["labels"][:, 0] = -100

    class SameBatches(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(batches, batch_size=None)

    rates = {"learning_rate": 1e-3, "warmup_steps": 4, "weight_decay": 0.1, "lr_scheduler_type": "linear"}
    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path / "trainer", max_steps=20, logging_steps=1, **rates, **quiet)
    trainer = SameBatches(watch.start, arguments)
    trainer.train()
    for key, theirs in (("train/loss", "loss"), ("train/lr", "learning_rate"), ("train/grad_norm", "grad_norm")):
        expected = [row[theirs] for row in trainer.state.log_history[:20]]
        assert column(tmp_path / "ours", key) == pytest.approx(expected, rel=2e-5, abs=1e-9)
    for name, tensor in weights(tmp_path / "ours").items():
        if "key.bias" not in name and "c_attn.bias" not in name:  # Adam scales their rounding noise up
            torch.testing.assert_close(tensor, watch.start.state_dict()[name], atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "gpt2", "llama", "gemma2"])
@torch.no_grad()
def test_an_isolated_document_gets_the_logits_it_gets_alone(kind):
    scorer = scorer_of(kind, isolate_documents=True)
    model = scorer.model
    ids = batch_for(kind)["input_ids"][:2]
    rows = [[3, 1, 28], [20, 12]]
    positions = first_position(model) + torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    for attention in (model.config._attn_implementation, "eager"):
        model.set_attn_implementation(attention)
        together = model(**scorer.inputs({"input_ids": ids, "labels": ids, "position_ids": positions})).logits
        alone = [model(part[None]).logits[0] for row in range(2) for part in ids[row].split(rows[row])]
        torch.testing.assert_close(together.flatten(0, 1), torch.cat(alone), atol=2e-5, rtol=1e-5)
    assert SelfCheck(model, scorer.scoring).isolation() is None


@pytest.mark.parametrize("kind", ["roberta", "llama"])
def test_a_run_restarts_the_positions_at_each_document_and_predicts_no_first_token(tmp_path, kind):
    watch = Watch()
    run(tmp_path, kind, hooks=[watch], data__isolate_documents=True, data__block_size=96, train__steps=1)
    (batch,) = watch.steps(1)
    total = 0
    documents = 0
    for ids, labels, positions in zip(batch["input_ids"], batch["labels"], batch["position_ids"], strict=True):
        starts = np.flatnonzero(positions == first_position(watch.start))[1:].tolist()
        for part, wanted in zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True):
            assert BLOCKS.tokenizer.eos_token_id not in part[:-2]
            if kind == "llama":
                assert (wanted == -100).tolist() == [True] + [False] * (len(part) - 1)
            targets = (wanted != -100).sum()
            total += watch.start(input_ids=part[None], labels=wanted[None]).loss.item() * targets if targets else 0
            documents += 1
    assert documents > 8
    assert column(tmp_path) == pytest.approx([float(total / (batch["labels"] != -100).sum())], abs=1e-5)


def test_the_fast_head_never_holds_full_logits_and_runs_on_targets_only(tmp_path, monkeypatch):
    monkeypatch.setitem(fused_loss.CHUNK_BYTES, "cpu", 2 * 5000)
    shapes = []

    class Look:
        def on_start(self, view):
            def softmax_pass(logits, *rest):
                shapes.extend([logits.shape] if view.model.training else [])
                return fused_loss.softmax_pass(logits, *rest)

            view.accelerator.scorer.softmax_pass = softmax_pass

    run(tmp_path, hooks=[Look()], train__steps=1)
    assert sum(rows for rows, _ in shapes) == 8 * round(0.15 * 32)
    assert len(shapes) > 1 and max(shape.numel() for shape in shapes) < 5000 + shapes[0][1]


@pytest.mark.parametrize("kind", ["bert", "modernbert", "llama", "t5"])
def test_gradient_checkpointing_keeps_fewer_activations(kind):
    def saved_bytes(speedups):
        sizes = []
        scorer = scorer_of(kind, speedups)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            scorer(**batch_for(kind))
        return sum(sizes)

    assert saved_bytes(Speedups(fast_head=True, gradient_checkpointing=True)) < saved_bytes(FAST) / 3


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_in_force_with_fp32_weights_and_close_gradients(tmp_path, precision, dtype):
    seen = set()

    class Look:
        def on_start(self, view):
            view.model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))

        def on_step(self, view):
            assert view.accelerator.loss_scale == (2**16 if precision == "fp16" else 1)

    watch = Watch()
    run(tmp_path, "llama", hooks=[watch, Look()], train__precision=precision, train__steps=1, optim__clip=0)
    watch.start(**watch.steps(1)[0]).loss.backward()
    assert seen == {dtype}
    for name, expected in gradients(watch.start).items():
        found = watch.applied[0][name]
        assert found.dtype == torch.float32 and (found - expected).norm() < 0.05 * expected.norm()


@pytest.fixture
def reads(monkeypatch):
    """The calls that would wait for a device."""
    calls = []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "cpu"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *args, name=name, own=own: calls.append(name) or own(*args))
    return calls


@pytest.mark.parametrize("kind", ["bert", "modernbert", "gpt2", "llama", "t5"])
def test_a_pass_never_reads_from_the_device(reads, kind):
    scorer = scorer_of(kind)
    batch = batch_for(kind)
    reads.clear()
    scorer(**batch).loss_sum.backward()
    assert reads == []


def test_a_step_reads_from_the_device_once(tmp_path, reads):
    by_step = []

    class Note:
        def on_step(self, _):
            by_step.append(list(reads))
            reads.clear()

    run(tmp_path, hooks=[Note()], train__micro_batch_size=2, train__steps=4, log__every=100)
    assert by_step[2] == ["tolist"]
