import pytest

from benchmarks.kills import RUNS, soak


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_killed_anywhere_ends_bit_identical(tmp_path, name):
    fell, identical = soak(name, 4, tmp_path)
    assert fell.total() == 4 and identical and all(identical)
