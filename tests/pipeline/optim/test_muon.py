import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForMaskedLM, ModernBertConfig

from blocktrain import make_optimizer
from pipeline.optim import muon
from pipeline.system.parameters import embedding_weights

SHAPES = [(16, 24), (24, 16), (16, 24), (8, 8), (16, 24)]


def torchs(weights):
    return torch.optim.Muon(weights, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")


def ours(weights):
    return muon.Muon(weights, lr=0.1, weight_decay=0.1)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((operation, args[0]))
        return operation(*args, **kwargs or {})


def moved(make):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    before = [weight.detach().clone() for weight in weights]
    optimizer = make(weights)
    for step in range(3):
        for number, weight in enumerate(weights):
            weight.grad = None if (step, number) == (1, 2) else 10**number * torch.randn_like(weight)
        gradient = weights[0].grad.clone()
        optimizer.step()
        assert torch.equal(weights[0].grad, gradient)
    return [(weight - old, optimizer.state[weight]) for weight, old in zip(weights, before, strict=True)]


@pytest.mark.parametrize(("has_bf16", "stack_elements"), [(True, 2**27), (False, 2**27), (True, 800)])
def test_the_updates_and_state_are_torchs_and_bf16_is_used_only_where_native(monkeypatch, has_bf16, stack_elements):
    monkeypatch.setattr(muon, "has_native_bf16", lambda _: has_bf16)
    monkeypatch.setattr(muon, "STACK_ELEMENTS", stack_elements)
    with Operations() as operations:
        found = moved(ours)
    products = {operand.dtype for operation, operand in operations.seen if operation == torch.ops.aten.baddbmm.default}
    assert products == {torch.bfloat16 if has_bf16 else torch.float32}
    for (update, state), (expected, expected_state) in zip(found, moved(torchs), strict=True):
        assert torch.dist(update, expected) < 0.04 * expected.norm()
        torch.testing.assert_close(state, expected_state)


@pytest.mark.parametrize("has_legacy_rules", [False, True])
def test_query_key_and_value_move_as_three_matrices_unless_the_run_began_otherwise(has_legacy_rules):
    torch.manual_seed(0)
    # Wi is three times as tall as wide too, and stays whole.
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = AutoModelForMaskedLM.from_config(ModernBertConfig(**shape))
    model.has_legacy_rules = has_legacy_rules
    copies = {}
    for layer in model.model.layers:
        for weight, parts in ((layer.attn.Wqkv.weight, 1 if has_legacy_rules else 3), (layer.mlp.Wi.weight, 1)):
            weight.grad = torch.randn_like(weight) * torch.logspace(-2, 0, len(weight))[:, None]
            copies[weight] = [torch.nn.Parameter(part.clone()) for part in weight.detach().chunk(parts)]
            for part, gradient in zip(copies[weight], weight.grad.chunk(parts), strict=True):
                part.grad = gradient.clone()
    make_optimizer(model, "muon", lr=0.1, weight_decay=0.1).step()
    for weight, parts in copies.items():
        ours(parts).step()
        torch.testing.assert_close(weight, torch.cat(parts))


@pytest.mark.slow
def test_a_step_at_base_size_takes_a_tenth_of_the_operations():
    with torch.device("meta"):
        model = AutoModelForMaskedLM.from_config(ModernBertConfig())
    weights = [each for each in model.parameters() if each.ndim == 2 and each not in embedding_weights(model)]
    counts = []
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    warm = ours(weights)
    warm.step()
    for optimizer in (warm, torchs(weights)):
        with Operations() as operations:
            optimizer.step()
        counts.append(len(operations.seen))
    assert 10 * counts[0] <= counts[1] - len(weights)  # torch's has made its state as well
