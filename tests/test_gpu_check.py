import pytest

from benchmarks import gpu_check


@pytest.mark.slow
def test_the_gpu_check_passes_and_compares_with_trainer(capsys):
    gpu_check.main(["modernbert-base-512"])
    shown = capsys.readouterr().out
    assert shown.count("\nok ") >= 12 and "Trainer, best flags" in shown and "GFLOP/s" in shown
