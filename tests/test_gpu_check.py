import pytest

from benchmarks import gpu_check

pytestmark = pytest.mark.slow


def test_a_part_runs_apart_and_writes_its_results(tmp_path, forked_python):
    gpu_check.main(["engines", "--out", str(tmp_path)])
    results = (tmp_path / "engines.txt").read_text()
    assert "engines on " in results and results.count("\nok ") == 5


def test_a_part_that_overruns_is_ended_and_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "PART_S", 0.5)
    with pytest.raises(SystemExit, match="over its time: equality"):
        gpu_check.main(["equality", "--out", str(tmp_path)])


def test_a_check_that_raises_fails_and_the_next_still_runs(monkeypatch, capsys):
    checks = [("first", lambda: 1 / 0, 1), ("second", lambda: 2, 1), ("third", lambda: 1, 1)]
    monkeypatch.setitem(gpu_check.CHECKS, "memory", lambda scratch: checks)
    with pytest.raises(SystemExit, match="memory"):
        gpu_check.main(["memory", "--here"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["FAILED", "FAILED", "ok"]


def test_the_comparisons_with_trainer_run(capsys, forked_python):
    gpu_check.main(["trainer", "modernbert-base-512", "--here"])
    shown = capsys.readouterr().out
    assert shown.count("\nok ") == 2 and "Trainer, best flags" in shown and "GFLOP/s" in shown
