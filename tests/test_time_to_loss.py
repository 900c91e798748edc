from dataclasses import replace

import pytest

from benchmarks.loss_sides import recipe_of
from benchmarks.time_to_loss import Results, Trial, check_best_is_inside, print_table, steps_to


def ladder(*runs, seed=0):
    return [Trial("mlm", "pretrain", seed, steps, recipe=recipe_of("mlm"), loss=loss) for steps, loss in runs]


def filled(folder, trials):
    results = Results(folder)
    for trial in trials:
        results.done(replace(trial, loss=None), lambda loss=trial.loss: loss)
    return results


def test_steps_are_interpolated_only_between_close_runs():
    runs = ladder((100, 5.0), (144, 4.0), (1000, 3.0))
    assert steps_to(4.5, runs) == pytest.approx(120)
    assert [steps_to(loss, runs) for loss in (5.5, 3.5, 2.5)] == [None] * 3


def test_nothing_is_trained_twice_unless_the_preset_was_edited(tmp_path):
    [trial] = ladder((100, 5.0))
    results = filled(tmp_path, [replace(trial, recipe="earlier", loss=9.0), trial])
    assert Results(tmp_path).done(replace(trial, loss=None), pytest.fail) == trial
    assert results.trials() == [trial]


def test_each_seed_is_compared_with_its_own_baseline_at_the_best_rate(tmp_path, capsys):
    runs = [(0, 1e-3, 4.9), (0, 3e-3, 4.5), (1, 3e-3, 4.0)]
    baselines = [Trial("mlm", "Trainer", seed, 1000, 32, lr, loss=loss) for seed, lr, loss in runs]
    ours = ladder((100, 5.0), (144, 4.0)) + ladder((250, 4.1), (280, 4.0), seed=1)
    print_table(filled(tmp_path, baselines + ours), {("mlm", "Trainer", 32): 0.2, ("mlm", "pretrain", 0): 0.1})
    row = "| mlm, 1000 steps of 32 at 0.003 | 4.500, 4.000 | 200 | 120, 280 | 12, 28 | 0.10 |"
    assert row in capsys.readouterr().out


def test_the_two_best_batches_race_and_a_best_setting_at_an_edge_is_refused(tmp_path):
    runs = [(16, 2e-3, 4.0), (16, 1e-3, 4.1), (32, 2e-3, 4.2), (16, 4e-3, 4.3), (8, 2e-3, 4.4)]
    trials = [Trial("mlm", "Trainer", 0, 1600 // batch, batch, lr, loss=loss) for batch, lr, loss in runs]
    assert filled(tmp_path, trials[::-1]).races() == [[trials[0]], [trials[2]]]
    check_best_is_inside(trials)
    for missing in trials[1:]:
        with pytest.raises(SystemExit, match=r"16:0\.002, is at the edge"):
            check_best_is_inside([trial for trial in trials if trial != missing])
