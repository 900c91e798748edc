from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data import order
from pipeline.data.hashing import HASH_VERSION, mix, permute, uniform
from pipeline.data.order import BlockOrder, Segment, continued

SEEDS = st.integers(0, 2**63 - 1)
WEIGHTS = st.lists(st.floats(0.001, 100), min_size=1, max_size=12).map(lambda w: {f"s{i}": x for i, x in enumerate(w)})


def test_golden_values_of_hash_version_1():
    assert HASH_VERSION == 1
    assert mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0
    assert mix(1, 2, 3) == 7702586659592502839
    assert uniform(np.array([7], dtype=np.uint64), 1, 2).tolist() == [[0.5864623136951428, 0.4219800124298144]]
    assert [BlockOrder(10**7, 512, 3)[position] for position in (0, 1, 10**7, 10**12)] == [
        3889914,
        4484222,
        4994796,
        5815128,
    ]


@given(st.integers(1, 300), SEEDS)
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


@given(st.integers(1, 1500), st.sampled_from([128, 2**16, 2**19]), SEEDS, st.integers(0, 3))
def test_an_epoch_reads_every_block_once(blocks, block_size, seed, epoch):
    shuffled = BlockOrder(blocks, block_size, seed)
    assert sorted(shuffled[epoch * blocks + position] for position in range(blocks)) == list(range(blocks))


def test_a_small_corpus_is_fully_shuffled_and_differently_by_epoch_and_seed():
    epochs = [
        [BlockOrder(2000, 512, seed)[first + i] for i in range(2000)] for seed, first in ((0, 0), (0, 2000), (1, 0))
    ]
    correlations = np.corrcoef([range(2000), *epochs]) - np.eye(4)
    assert abs(correlations).max() < 0.1


def test_neighbouring_samples_of_a_large_corpus_come_from_one_window_of_scattered_extents():
    extent_blocks = order.EXTENT_TOKENS // 512
    extents = {BlockOrder(10**9, 512, 0)[position] // extent_blocks for position in range(8000)}
    assert len(extents) == order.WINDOW_EXTENTS
    assert max(extents) - min(extents) > 0.9 * 10**9 / extent_blocks


@given(WEIGHTS, st.integers(0, 10**12))
def test_shares_are_within_one_point_over_any_thousand_blocks(weights, start):
    segment = Segment(8, weights)
    counts = Counter(segment.locate(sample)[0] for sample in range(start, start + 1000))
    for source, weight in weights.items():
        assert abs(counts[source] / 1000 - weight / sum(weights.values())) < 0.01


@given(WEIGHTS, WEIGHTS, st.integers(1, 9), st.integers(1, 9))
def test_each_source_is_read_without_gap_or_repeat_across_phases(before, after, old_batch, new_batch):
    segments = continued(continued([], 0, old_batch, before), 10, new_batch, after)
    read = [segments[0].locate(sample) for sample in range(segments[0].samples_by(10))]
    read += [segments[-1].locate(sample) for sample in range(len(read), segments[-1].samples_by(20))]
    assert len(read) == 10 * (old_batch + new_batch)
    for source, count in segments[-1].consumed_by(20).items():
        assert [position for name, position in read if name == source] == list(range(count))
