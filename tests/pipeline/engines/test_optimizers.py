"""8-bit Adam, Muon, Adafactor and the user's own, with resumes and under the engines that can run them."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engines import state
from pipeline.engines.state import Span
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.tensors import TensorReader, write_pieces
from pipeline.system.parameters import local
from tests.helpers import MODELS, column, run, same_weights
from tests.pipeline.engines.cases import (
    BRIEF,
    DDP,
    ENGINES,
    FSDP,
    HALF_WAY,
    SHALLOW,
    SHALLOW_T5,
    assert_resumes_exactly,
    assert_same_training,
    interrupted,
    probed,
    stopped_and_resumed,
    zero,
)

pytestmark = pytest.mark.slow


def own_optimizer(groups, lr):
    return torch.optim.RMSprop(groups, lr=lr, momentum=0.5, eps=1e-4)


def state_elements(live):
    values = [value for each in live.accelerator.optimizer.state.values() for value in each.values()]
    return sum(local(value).numel() for value in values)


@pytest.mark.parametrize(
    ("name", "model"), [("muon", "llama"), ("muon", "modernbert"), ("adafactor", "t5"), (own_optimizer, "gpt2")]
)
def test_optimizers_that_need_whole_tensors(pair, alone, tmp_path, name, model):
    settings, sizes = (SHALLOW_T5 if model == "t5" else SHALLOW) | {"optim__name": name}, {}
    for engine in ("ddp", "fsdp"):
        whole = tmp_path / engine
        sizes[engine] = pair(probed, state_elements, whole, model, **ENGINES[engine], **settings, **HALF_WAY)
        assert_same_training(whole, alone(model, **settings), 1e-4 if name == "muon" else 1e-5)  # Muon uses bf16
    assert max(sizes["fsdp"]) < 0.7 * sizes["ddp"][0]
    assert_resumes_exactly(pair, tmp_path / "fsdp", model, **FSDP, **settings)


@pytest.mark.parametrize(("name", "model"), [("muon", "llama"), ("adafactor", "t5")])
def test_their_state_moves_between_engines(pair, alone, tmp_path, name, model):
    settings = (SHALLOW_T5 if model == "t5" else SHALLOW) | {"optim__name": name}
    pair(interrupted, 1, tmp_path, model, **FSDP, **settings)
    interrupted(2, tmp_path, model, **settings)
    pair(run, tmp_path, model, **(DDP if name == "muon" else FSDP), **settings)
    assert_same_training(tmp_path, alone(model, **settings), 1e-4)


def eight_bit(tied=True):
    """Wide enough for 8 bits, which both libraries use from 4,096 elements on, the embeddings too."""
    config = MODELS["llama"] | {"hidden_size": 96, "intermediate_size": 128, "tie_word_embeddings": tied}
    return BRIEF | {"optim__name": "adamw_8bit", "model__config": config | {"num_hidden_layers": 1}}


def assert_only_hidden_matrices_are_8_bit(out):
    reader = TensorReader(checkpoints_in(out)[-1].tensor_files)
    moments = {name: reader.read(name).dtype for name in reader.shapes if name.endswith(("exp_avg", "exp_avg_sq"))}
    assert any("embed_tokens" in name for name in moments)
    assert moments == {name: torch.uint8 if "_proj" in name else torch.float32 for name in moments}


def test_8_bit_adam_on_one_process_with_untied_embeddings(alone, tmp_path):
    settings = eight_bit(tied=False)
    stopped_and_resumed(tmp_path, "llama", **settings)
    assert same_weights(tmp_path, alone("llama", **settings))
    assert_only_hidden_matrices_are_8_bit(tmp_path)
    exact = column(alone("llama", **settings | {"optim__name": "adamw"}))
    assert exact != column(tmp_path) == pytest.approx(exact, abs=2e-3)


@pytest.mark.parametrize("engine", ["fsdp", "zero1", "zero3"])
def test_8_bit_adam_resumes_exactly_when_it_is_sharded(pair, alone, tmp_path, engine):
    pair(run, tmp_path / "whole", "llama", **ENGINES[engine], **eight_bit(), **HALF_WAY)
    resumed = assert_resumes_exactly(pair, tmp_path / "whole", "llama", **ENGINES[engine], **eight_bit())
    assert_only_hidden_matrices_are_8_bit(resumed)
    assert column(tmp_path / "whole") == pytest.approx(column(alone("llama", **eight_bit())), abs=2e-3)


def test_8_bit_state_moves_between_its_libraries(pair, alone, tmp_path):
    settings = eight_bit()
    pair(interrupted, 1, tmp_path, "llama", **FSDP, **settings)
    pair(interrupted, 2, tmp_path, "llama", **zero(2), **settings)
    interrupted(3, tmp_path, "llama", **FSDP, **settings)
    pair(run, tmp_path, "llama", **DDP, **settings)
    assert column(tmp_path) == pytest.approx(column(alone("llama", **settings)), abs=2e-3)
    assert_only_hidden_matrices_are_8_bit(tmp_path)


def partitioned(size, cuts, padding, gradient):
    """A parameter cut into flat partitions as ZeRO does. Those under 300 elements keep 32-bit state."""
    from bitsandbytes.optim import AdamW8bit

    edges, holdings = [0, *sorted({cut % size for cut in cuts} - {0}), size], {}
    for start, stop in pairwise(edges):
        holder = torch.nn.Parameter(torch.zeros(padding + stop - start))
        holder.grad = torch.cat([torch.zeros(padding), gradient[start:stop]])
        holdings[holder] = [Span("w", (size,), start, stop - start, padding)]
    optimizer = AdamW8bit(list(holdings), min_8bit_size=300)
    optimizer.step()
    return optimizer, holdings


def first_moment(optimizer, holdings):
    parts = []
    for holder, (span,) in holdings.items():
        own = optimizer.state[holder]
        values = own["state1"]
        if values.dtype == torch.uint8:
            values = own["qmap1"][values.int()] * own["absmax1"].repeat_interleave(256)[: len(values)]
        parts.append(span.within(values))
    return torch.cat(parts)


LAYOUTS = st.tuples(st.lists(st.integers(0, 2000), max_size=3), st.integers(0, 300))


@given(st.integers(1, 2000), LAYOUTS, LAYOUTS)
def test_8_bit_state_survives_any_change_of_partitions(tmp_path_factory, size, before, after):
    folder, gradient = tmp_path_factory.mktemp("pieces"), torch.randn(size, generator=torch.manual_seed(size))
    saved = partitioned(size, *before, gradient)
    for number, (holder, spans) in enumerate(saved[1].items()):
        write_pieces(folder / str(number), state.optimizer_pieces(saved[0], {holder: spans}))
    expected = first_moment(*saved)
    for layout, tolerance in ((before, 0), (after, 0.01 * expected.abs().max())):
        loaded = partitioned(size, *layout, torch.zeros(size))
        state.fill_state(*loaded, TensorReader(list(folder.iterdir())))
        assert (first_moment(*loaded) - expected).abs().max() <= tolerance
