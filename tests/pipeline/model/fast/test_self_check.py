"""The comparison with the stock model, and what a run makes of it."""

import pytest
import torch

from data_prep import UserError
from pipeline.config.families import CAUSAL, MLM
from pipeline.config.settled import Speedups
from pipeline.model.fast.fused_loss import GRADIENT_SCALES, LogitTransform
from pipeline.model.fast.self_check import DIFFERS, SelfCheck, compare
from pipeline.model.scorer import Scoring
from tests.helpers import MODELS, column, run
from tests.pipeline.model.adapting import stock

ONE_STEP = {"train__steps": 1, "eval__max_blocks": 1}


def giving(*values):
    return lambda: [torch.tensor(values)]


def test_two_ways_agree_within_the_tolerance_or_within_the_stock_ways_own_rounding():
    assert compare(giving(1.00005), giving(1.0)) is None
    for wrong in (giving(1.0002), giving(torch.nan), giving(1.0, 1.0)):
        assert compare(wrong, giving(1.0)) == DIFFERS
    assert compare(giving(1.12), giving(1.03), exact=giving(1.0)) is None
    assert compare(giving(1.14), giving(1.03), exact=giving(1.0)) == DIFFERS


def test_both_ways_draw_the_same_numbers_and_leave_the_callers_generator_alone():
    state = torch.get_rng_state()
    assert compare(lambda: [torch.rand(9)], lambda: [torch.rand(9)]) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_a_check_that_cannot_run_has_not_passed_and_lack_of_memory_is_no_fault_of_the_models():
    assert "could not be checked (ZeroDivisionError" in compare(lambda: 1 / 0, list)
    with pytest.raises(MemoryError):
        compare(lambda: bytearray(2**60), list)


def test_the_stock_reference_is_computed_once_for_all_paths(monkeypatch):
    model = stock("bert")
    forward = type(model).forward
    passes = []
    monkeypatch.setattr(type(model), "forward", lambda *own, **inputs: passes.append(1) or forward(*own, **inputs))
    check = SelfCheck(model, Scoring(MLM, max_targets=5))
    assert check.speedups(Speedups(True)) is None and check.speedups(Speedups(True, True)) is None
    assert len(passes) == 3


def test_a_fast_head_that_is_wrong_only_in_bf16_is_found(monkeypatch):
    model = stock("llama")
    assert SelfCheck(model, Scoring(CAUSAL)).speedups(Speedups(True), precision="bf16") is None
    monkeypatch.setitem(GRADIENT_SCALES, torch.bfloat16, 2.0**-140)  # all its gradients vanish
    assert SelfCheck(model, Scoring(CAUSAL)).speedups(Speedups(True), precision="bf16") == DIFFERS


@pytest.mark.slow
def test_a_fast_head_that_disagrees_is_turned_off_or_refused(tmp_path, monkeypatch, capsys):
    run(tmp_path / "right", "gemma2", **ONE_STEP)
    assert "fast head on" in capsys.readouterr().err
    monkeypatch.setattr(LogitTransform, "of", lambda _: LogitTransform())  # as for a head that we know nothing of
    run(tmp_path / "auto", "gemma2", **ONE_STEP)
    assert "train.fast_head is off: its results differ" in capsys.readouterr().err
    assert column(tmp_path / "auto") == pytest.approx(column(tmp_path / "right"), abs=1e-5)
    mild = MODELS["gemma2"] | {"final_logit_softcapping": 30.0}
    with pytest.raises(UserError, match=r"train\.fast_head cannot be used"):
        run(tmp_path / "asked", "gemma2", train__fast_head=True, model__config=mild)


@pytest.mark.slow
def test_compile_auto_skips_short_runs_and_a_missing_compiler_is_named(tmp_path, monkeypatch, capsys):
    run(tmp_path / "short", train__compile="auto", **ONE_STEP)
    assert "compile off" in capsys.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"no C\+\+ compiler"):
        run(tmp_path / "asked", train__compile=True)
    monkeypatch.setattr("pipeline.training.settling.speedups.COMPILE_REPAYS_AFTER_S", 0)
    assert run(tmp_path / "long", train__compile="auto", **ONE_STEP).finished
    assert "train.compile is off: no C++ compiler" in capsys.readouterr().err


@pytest.mark.slow
def test_a_compiler_that_is_there_but_broken_fails_the_check(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", broken)
    assert "Python.h" in SelfCheck(stock("gpt2"), Scoring(CAUSAL)).speedups(Speedups(compile=True))


@pytest.mark.slow
def test_compile_loss_leaves_the_blocks_alone_and_cuda_graphs_need_cuda(tmp_path, monkeypatch, capsys, alone):
    graphs = []
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", lambda graph, _: graphs.append(graph.code) or graph)
    monkeypatch.setattr(SelfCheck, "speedups", lambda *_: None)
    run(tmp_path / "loss", train__compile="loss")
    assert "compile loss" in capsys.readouterr().err
    assert any("amax" in code for code in graphs) and not any("attention" in code for code in graphs)
    assert column(tmp_path / "loss") == pytest.approx(column(alone()), abs=1e-5)
    with pytest.raises(UserError, match="cuda_graphs needs a CUDA device"):
        run(tmp_path / "graphs", train__compile="cuda_graphs")
