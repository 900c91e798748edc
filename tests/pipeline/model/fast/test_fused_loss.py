import pytest
import torch

from pipeline.model.fast.fused_loss import CHUNK_BYTES, FusedLoss, LogitTransform, softmax_pass


def gradients(hidden, weight, labels, is_fused):
    """Of the mean loss, unscaled. The fused one is in fp16 at the first loss scale; the other is exact."""
    inputs = [each.clone().requires_grad_() for each in (hidden, weight)]
    if is_fused:
        with torch.autocast("cpu", torch.float16):
            loss, _ = FusedLoss.apply(*inputs, None, labels, softmax_pass, LogitTransform(), True)
    else:
        loss = torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, labels, reduction="sum")
    return [each / 2**16 for each in torch.autograd.grad(loss * 2**16 / len(labels), inputs)]


@pytest.mark.parametrize("case", ["a sum that would overflow", "probabilities that would vanish"])
def test_fp16_gradients_survive(case):
    labels = torch.zeros(2048, dtype=torch.long)
    weight = torch.zeros(64, 2)
    hidden = torch.full((2048, 2), 64.0 if "overflow" in case else 1.0)
    if "vanish" in case:
        weight[2:] = -9  # a probability of 8e-9, under fp16's least
    for ours, exact in zip(*(gradients(hidden, weight, labels, is_fused) for is_fused in (True, False)), strict=True):
        torch.testing.assert_close(ours, exact, rtol=0.01, atol=0)


@pytest.mark.parametrize("spread", [1e-3, 1.0, 30.0])
def test_in_fp32_the_pass_works_in_place_and_is_exact_for_flat_and_for_sharp_logits(spread):
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 4), (5000, 4), (5000,))]
    weight.detach().mul_(spread)
    exact_logits = hidden.double() @ weight.double().T + bias.double()
    labels = torch.cat([exact_logits[:4].argmax(dim=1), torch.tensor([0, 1, -100, 3, 4999])])

    def softmax(products, *rest):
        results = softmax_pass(products, *rest)
        assert results[0].data_ptr() == products.data_ptr()
        return results

    loss, correct = FusedLoss.apply(*inputs, labels, softmax, LogitTransform(), True)
    exact = torch.nn.functional.cross_entropy(exact_logits, labels, reduction="sum").float()
    assert correct == 4
    both = ((each, torch.autograd.grad(each, inputs)) for each in (loss, exact))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-4 * spread + 1e-6)


@pytest.mark.parametrize(("scale", "soft_cap", "width"), [(1.0, None, 128), (0.5, None, 128), (0.5, 2.0, 67)])
def test_an_odd_vocabulary_is_aligned_and_the_filler_gets_no_probability(monkeypatch, scale, soft_cap, width):
    monkeypatch.setitem(CHUNK_BYTES, "cpu", 1000)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 4), (67, 4), (67,))]
    labels, widths = torch.tensor([0, 66, -100, 5, 6, 7, 8, 9, 66]), set()
    transform = LogitTransform(scale, soft_cap)

    def softmax(products, *rest):
        widths.add(products.shape[1])
        return softmax_pass(products, *rest)

    loss, _ = FusedLoss.apply(*inputs, labels, softmax, transform, True)
    expected = torch.nn.functional.cross_entropy(transform.logits(hidden @ weight.T, bias), labels, reduction="sum")
    assert widths == {width}
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in (loss, expected)))


@pytest.mark.parametrize("label", [-1, -101, 67, 127])
def test_a_label_that_is_no_token_is_an_error_even_within_the_filler(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        FusedLoss.apply(
            torch.ones(1, 4), torch.ones(67, 4), None, torch.tensor([label]), softmax_pass, LogitTransform(), True
        )


def test_second_derivatives_are_refused_rather_than_left_out():
    hidden = torch.ones(1, 4, requires_grad=True)
    loss, _ = FusedLoss.apply(hidden, torch.ones(9, 4), None, torch.tensor([1]), softmax_pass, LogitTransform(), True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(loss, hidden, create_graph=True)
