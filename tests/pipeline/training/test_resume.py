import json
import math
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM

from blocktrain import pretrain
from data_prep import UserError, prepare
from pipeline.runs import checkpoint as store
from pipeline.runs.locate import locate
from pipeline.runs.tensors import TensorReader
from pipeline.training import saver
from tests.helpers import CORPUS, MODELS, StopAt, column, command, files, flags, results, run, same_weights, tiny

FIXTURE = CORPUS.parent / "checkpoint-v1"
OFTEN = {"train__steps": 10, "checkpoint__every": 2, "model__config": MODELS["bert"] | {"hidden_dropout_prob": 0.1}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), **OFTEN).model.parent


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    assert not run(out, hooks=[StopAt(6)], **OFTEN).finished
    return out


@pytest.fixture
def stopped(tmp_path, stopped_once):
    """A run of 10 steps with checkpoints of steps 4 and 6, in a folder that it was not started in."""
    return shutil.copytree(stopped_once, tmp_path / "moved")


def kept(out):
    return [checkpoint.step for checkpoint in store.checkpoints_in(out)]


def test_the_same_command_resumes_to_the_same_weights_and_one_history(stopped, whole):
    with (stopped / "metrics.jsonl").open("a") as history:
        history.write('{"step": 7, "train/loss": 1.0}\n{"step": 8, "tra')
    assert run(stopped, **OFTEN).finished
    assert same_weights(stopped, whole) and results(stopped) == results(whole)


def test_a_finished_run_says_so_and_changes_nothing(whole, capsys):
    before = files(whole)
    assert command(*flags(tiny(whole, **OFTEN))) == 0
    assert "already finished" in capsys.readouterr().err and files(whole) == before


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["tensors-00000.safetensors", "state.json", "manifest.json", "config.json"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_every_kind_of_damage_is_found(stopped, name, harm):
    harm(stopped / "checkpoints" / "step-00000006" / name)
    assert store.checkpoints_in(stopped)[-1].damage().startswith(name)
    assert locate(stopped).checkpoint().step == 4


@pytest.mark.parametrize(("name", "harm"), [("tensors-00000.safetensors", flip), ("state.json", Path.unlink)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped, whole, capsys, name, harm):
    harm(stopped / "checkpoints" / "step-00000006" / name)
    run(stopped, **OFTEN)
    log = capsys.readouterr().err
    assert f"step-00000006 is damaged ({name}" in log and "from step 4" in log
    assert same_weights(stopped, whole) and results(stopped) == results(whole)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda path: flip(path / "state.json")])
def test_without_a_usable_checkpoint_it_never_starts_over(stopped, harm):
    for checkpoint in store.checkpoints_in(stopped):
        harm(checkpoint.path)
    before = files(stopped)
    with pytest.raises(UserError, match="no usable checkpoint"):
        run(stopped, **OFTEN)
    assert files(stopped) == before


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_a_disk_that_fills_during_a_save_harms_nothing(stopped, whole, background):
    before, limits = files(stopped / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # the kernel cuts the write short
    try:
        with pytest.raises(UserError, match=r"Cannot write .*step-00000008.*free space"):
            run(stopped, checkpoint__background=background, checkpoint__keep=1, **OFTEN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(stopped / "checkpoints") == before
    run(stopped, **OFTEN)
    assert same_weights(stopped, whole)


def test_a_poisoned_state_is_never_saved(stopped):
    class Poison:
        def on_step(self, view):
            if view.step == 8:
                next(view.model.parameters()).data[0, 0] = math.inf

    with pytest.raises(UserError, match="not finite"):
        run(stopped, hooks=[Poison()], **OFTEN)
    assert kept(stopped) == [4, 6]


@pytest.mark.slow
def test_settings_that_leave_the_mathematics_alone_are_applied(tmp_path, capsys):
    run(tmp_path / "whole")
    run(tmp_path / "run", hooks=[StopAt(2)])
    corpus = shutil.copytree(CORPUS, tmp_path / "elsewhere")
    changes = {"train__micro_batch_size": 2, "train__gradient_checkpointing": True, "train__fast_head": False}
    capsys.readouterr()
    run(tmp_path / "run", data__path=str(corpus), log__every=3, train__precision="auto", **changes)
    log = capsys.readouterr().err
    assert all(part in log for part in ("micro-batches of 2", "checkpointing on", "fast head off", "precision fp32"))
    expected = column(tmp_path / "whole")
    assert column(tmp_path / "run") == pytest.approx([*expected[:3], expected[5]], abs=1e-5)


@pytest.mark.slow
def test_a_continued_run_resumes_after_its_base_model_has_moved_or_gone(tmp_path, whole):
    base = shutil.copytree(whole / "model", tmp_path / "base")
    settings = {"model__type": None, "model__config": {}}
    run(tmp_path / "run", model__name=str(base), hooks=[StopAt(2)], **settings)
    base = base.rename(tmp_path / "moved")
    run(tmp_path / "run", model__name=str(base), hooks=[StopAt(4)], **settings)
    shutil.rmtree(base)
    assert run(tmp_path / "run", model__name=str(base), **settings).finished


def other_corpus(folder):
    (folder / "other.txt").write_text("\n\n".join(f"Some other text, number {n}." for n in range(900)))
    return str(prepare(folder / "other.txt", tokenizer=CORPUS / "tokenizer", out=folder / "other", validation=0.2).path)


def test_other_settings_are_refused_by_name(stopped, tmp_path):
    before = files(stopped)
    for key, value in {
        "seed": 1,
        "optim.lr": 0.5,
        "train.batch_size": 4,
        "train.precision": "bf16",
        "train.steps": 9,
        "objective.mask_rate": 0.3,
        "data.block_size": 16,
        "model.config.num_hidden_layers": 1,
        "data.path": other_corpus(tmp_path),
    }.items():
        with pytest.raises(UserError, match=rf"(?s){key.replace('path', 'fingerprints')}.*branch_from"):
            pretrain(tiny(stopped, **OFTEN) | {key: value})
    assert files(stopped) == before


@pytest.mark.slow
def test_a_run_may_grow_until_its_rate_decays(stopped, tmp_path, whole, capsys):
    longer = OFTEN | {"train__steps": 15}
    run(stopped, **longer)
    assert "extended from 10 to 15" in capsys.readouterr().err
    run(tmp_path / "planned", **longer)
    assert same_weights(stopped, tmp_path / "planned")
    with pytest.raises(UserError, match="decayed since step 8"):
        run(whole, **longer)


@pytest.mark.slow
def test_a_branched_cool_down_equals_a_run_planned_that_way(tmp_path, whole):
    parent, settings = tmp_path / "parent", OFTEN | {"optim__warmup": 1}
    run(parent, **settings | {"train__steps": 12, "optim__schedule": "constant", "checkpoint__pin": [6]})
    before = files(parent)
    branch = settings | {"train__branch_from": str(parent / "checkpoints" / "step-00000006")}
    run(tmp_path / "branch", hooks=[StopAt(7)], **branch)
    assert files(parent) == before
    shutil.rmtree(parent)
    run(tmp_path / "branch", **branch)
    assert same_weights(tmp_path / "branch", whole)
    assert json.loads((tmp_path / "branch" / "run.json").read_text())["record"]["parent"]["step"] == 6


@pytest.mark.slow
def test_a_branch_may_change_the_mixture_but_not_the_model(stopped, tmp_path):
    sources = [{"path": str(CORPUS), "weight": 1, "name": "old"}, {"path": other_corpus(tmp_path), "weight": 3}]
    branch = OFTEN | {"train__branch_from": str(stopped), "data__path": None, "data__sources": sources}
    metrics = run(tmp_path / "mixed", train__batch_size=4, **branch).metrics
    assert metrics["eval/loss"] == pytest.approx(0.25 * metrics["eval/old/loss"] + 0.75 * metrics["eval/other/loss"])
    phase = json.loads((tmp_path / "mixed" / "run.json").read_text())["record"]["phases"][-1]
    assert (phase["start_step"], phase["batch_size"], list(phase["consumed"].values())) == (6, 4, [48])
    with pytest.raises(UserError, match=r"(?s)cannot change.*optim\.name"):
        run(tmp_path / "refused", optim__name="muon", **branch)


@pytest.mark.slow
def test_latest_best_and_pinned_survive_keep_1_and_each_exports(tmp_path, capsys):
    # The loss falls, so its maximum is at the first evaluation.
    settings = {"checkpoint__keep": 1, "checkpoint__pin": [5], "eval__every": 3, "eval__best_mode": "max"}
    run(out := tmp_path / "run", **OFTEN | settings)
    assert kept(out) == [3, 5, 10]
    for choice, step, dtype in ((["--best"], 3, torch.float32), (["--step", 5, "--dtype", "bf16"], 5, torch.bfloat16)):
        capsys.readouterr()
        assert command("export", out, *choice) == 0
        model = AutoModelForMaskedLM.from_pretrained(capsys.readouterr().out.strip())
        saved = TensorReader(locate(out).checkpoint(step).tensor_files).weights()
        assert all(torch.equal(weight, saved[name].to(dtype)) for name, weight in model.named_parameters())
    assert command("export", out, "--step", 4) == 2 and "It has 3, 5, 10" in capsys.readouterr().err


def test_checkpoints_by_minutes(tmp_path):
    run(tmp_path, checkpoint__minutes=1e-9, checkpoint__keep=9)
    assert kept(tmp_path) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_early_stopping_counts_across_a_resume(tmp_path):
    settings = OFTEN | {"eval__every": 2, "eval__best_mode": "max", "eval__patience": 2}
    run(tmp_path, hooks=[StopAt(5)], **settings)
    result = run(tmp_path, **settings)
    assert (result.finished, result.step) == (True, 6) and run(tmp_path, **settings).step == 6


@pytest.mark.parametrize("key", ["auto_map", "_attn_implementation", "attn_implementation"])
def test_a_strangers_checkpoint_runs_no_code(stopped, tmp_path, key):
    folder, marker = stopped / "checkpoints" / "step-00000006", tmp_path / "ran"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    config, state = (json.loads((folder / name).read_text()) for name in ("config.json", "state.json"))
    config |= {key: {"AutoConfig": "own.Config"}, "model_type": "own"} if key == "auto_map" else {key: "./own"}
    state["record"]["settings"] |= {"hooks": [f"{folder}/own.py:x"], "model.trust_remote_code": True}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "state.json").write_text(json.dumps(state))
    listed = {path.name: store.describe_file(path) for path in folder.iterdir() if path.name != "manifest.json"}
    (folder / "manifest.json").write_text(json.dumps(store.manifest_for(listed)))
    assert command("export", stopped) == 2 and command(*flags(tiny(stopped, **OFTEN))) == 2
    assert not marker.exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped, monkeypatch):
    monkeypatch.setattr(store, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="newer blocktrain"):
        run(stopped, **OFTEN)


def test_a_version_1_checkpoint_exports_and_resumes(tmp_path):
    """The fixture is a run that was stopped at step 3 of 6. The figures are those of the release that wrote it."""
    out = shutil.copytree(FIXTURE, tmp_path / "run")
    assert command("export", out, "--out", tmp_path / "model") == 0
    model = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    assert sum(weight.abs().sum().item() for weight in model.parameters()) == pytest.approx(228.438, abs=1e-2)
    run(out, model__config=MODELS["bert"] | {"hidden_size": 8, "intermediate_size": 8}, optim__lr=0.02)
    assert column(out) == pytest.approx([6.25044, 6.24841, 6.15296, 5.94929, 5.8025, 5.56404], abs=1e-4)


def test_a_deleted_export_is_made_again(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    assert run(out, **OFTEN).finished and same_weights(out, whole) and results(out) == results(whole)


def test_a_branch_with_a_larger_batch_chooses_its_micro_batch_anew(stopped, tmp_path, capsys):
    run(tmp_path / "branch", train__branch_from=str(stopped), train__batch_size=32, **OFTEN)
    assert "micro-batches of 32" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
def test_the_writer_runs_beside_training_and_its_thread_ends(tmp_path, monkeypatch, background):
    trained_on, overlapped, write = threading.Event(), [], saver.write_pieces

    def slow_write(*arguments):
        overlapped.append((trained_on.wait(10 if background else 0), threading.current_thread()))
        write(*arguments)

    class Watch:
        def on_step(self, view):
            if view.step == 4:
                trained_on.set()
            if view.step == 5:
                overlapped[0][1].join(10)
                assert not overlapped[0][1].is_alive()

    monkeypatch.setattr(saver, "write_pieces", slow_write)
    run(tmp_path / "run", checkpoint__pin=[2], checkpoint__background=background, hooks=[Watch()])
    run(tmp_path / "stopped", hooks=[StopAt(2)])
    saved = [TensorReader(locate(tmp_path / out).checkpoint(2).tensor_files).weights() for out in ("run", "stopped")]
    assert overlapped[0][0] == background
    torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_outlives_the_loss_of_its_run_file(tmp_path):
    class Delete:
        def on_step(self, view):
            if view.step == 3:
                (view.out / "run.json").unlink()

    run(tmp_path, hooks=[Delete()], checkpoint__pin=[1], checkpoint__keep=1, checkpoint__background=False)
    status = json.loads((tmp_path / "run.json").read_text())
    assert (status["state"], status["record"]["steps"], kept(tmp_path)) == ("finished", 6, [1, 6])
