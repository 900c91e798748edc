import re

import pytest

from benchmarks import kills
from tests.pipeline.launch.real import PRELOADED


@pytest.mark.slow
def test_a_run_killed_anywhere_ends_bit_identical(monkeypatch, capsys):
    monkeypatch.setattr(kills, "PRELOADED", PRELOADED)  # a process has one fork server
    monkeypatch.setattr(kills, "STEPS", 20)  # into the second epoch
    kills.main([f"--kills={4 * len(kills.RUNS)}"])
    shown = capsys.readouterr().out
    identical = re.findall(r"^\| `(\S+)` \|(.*)\| ([1-9]) of \3 \|$", shown, re.MULTILINE)
    counts = {name: sum(map(int, cells.split("|"))) for name, cells, _ in identical}
    assert counts == dict.fromkeys(kills.RUNS, 4), shown
