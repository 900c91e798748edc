import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.batch import NO_TARGET
from pipeline.data.batches import Layout
from pipeline.finetuning.batches import MOST_BUCKETS, ExampleSource, epoch_batches
from pipeline.finetuning.encoding import Encoded


def source_of(lengths, batch_size, seed=0, grouped=True, bucketed=False):
    """Example n consists of the id n + 1."""
    inputs = [np.full(length, number + 1) for number, (length, _) in enumerate(lengths)]
    labels = [np.full(target, 7) if target else np.array(0) for _, target in lengths]
    places = [f"line {number + 1}" for number in range(len(lengths))]
    return ExampleSource(
        Encoded({"input_ids": inputs, "labels": labels}, 0), places, batch_size, seed, grouped, bucketed
    )


def varied(count):
    return [(int(length), 0) for length in np.random.default_rng(0).lognormal(4, 0.8, count).clip(4, 512)]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 20)), min_size=1, max_size=50),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(1, 3)),
    switches=st.tuples(st.booleans(), st.booleans()),
    epoch=st.integers(0, 3),
)
def test_an_epoch_holds_every_example_once_and_whole(lengths, sizes, switches, epoch):
    batch_size, micro_batch_size, processes = sizes
    source, seen, shapes = source_of(lengths, batch_size, 1, *switches), [], []
    for step in range(epoch * source.steps_per_epoch + 1, (epoch + 1) * source.steps_per_epoch + 1):
        for rank in range(processes):
            for micro_batch in Layout(micro_batch_size, rank, processes, False).micro_batches(source.rows(step)):
                ids, mask, labels = (micro_batch[name] for name in ("input_ids", "attention_mask", "labels"))
                assert mask.bool().equal(ids != 0)
                shapes.append([ids.shape[1], labels.shape[1]])
                for row in range(micro_batch_size):
                    if targets := int((labels[row] != NO_TARGET).sum()):
                        seen.append((int(ids[row, 0]) - 1, (int(mask[row].sum()), targets)))
    assert sorted(seen) == list(enumerate(lengths))
    assert source.epochs_by(step) == epoch + 1
    assert source.buckets is None or all(shape in source.buckets.tolist() for shape in shapes)


def test_order_is_a_function_of_seed_and_step():
    def examples(source, step):
        return frozenset(source.rows(step).examples.tolist())

    lengths = varied(800)
    source = source_of(lengths, 16)
    in_turn = [examples(source, step) for step in range(1, 151)]
    assert [examples(source_of(lengths, 16), step) for step in (150, 7, 51)] == [in_turn[149], in_turn[6], in_turn[50]]
    assert examples(source_of(lengths, 16, seed=1), 7) != in_turn[6]
    assert len(set(in_turn[:50]) & set(in_turn[50:100])) < 15, "examples get other neighbours in the next epoch"
    widths = [max(lengths[example][0] for example in batch) for batch in in_turn[:50]]
    assert widths[0] == max(widths)
    assert abs(np.corrcoef(range(49), widths[1:])[0, 1]) < 0.4, "lengths do not rise or fall through an epoch"


def test_order_is_the_same_in_every_release():
    batches = epoch_batches(np.array([[n % 4 + 3, 0] for n in range(10)]), 3, seed=5, epoch=2, grouped=True)
    assert [batch.tolist() for batch in batches] == [[7, 2, 6], [1, 9, 5], [4, 8, 0], [3]]


def test_grouping_leaves_little_padding():
    lengths = varied(4000)
    assert source_of(lengths, 16).padding() < 0.06
    assert source_of(lengths, 16, grouped=False).padding() > 0.5
    bucketed = source_of(lengths, 16, bucketed=True)
    assert len(bucketed.buckets) <= MOST_BUCKETS
    assert bucketed.padding() < 0.16
    assert len(source_of([(20, 0), (50, 0)] * 64, 16, bucketed=True).buckets) == 2


@pytest.mark.parametrize(
    ("examples", "tokens", "epochs", "steps"),
    [(10, None, None, 40), (180, None, None, 300), (600, None, None, 600), (10, None, 0.5, 2), (10, 250, None, 10)],
)
def test_length_of_a_run(examples, tokens, epochs, steps):
    assert source_of([(10, 0)] * examples, 3).steps_for(tokens=tokens, epochs=epochs) == steps
