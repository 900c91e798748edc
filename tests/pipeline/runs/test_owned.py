"""Only what we wrote is replaced or deleted, and nothing holds a run's whole history."""

import json
import shutil
import tracemalloc

import pytest

from blocktrain import UserError
from pipeline.cli.pretrain.status import status_of
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.history import History, iter_history
from pipeline.runs.owned import check_replaceable, writing_file


def write(file, text):
    with writing_file(file) as draft:
        draft.write_text(text)


def test_our_own_file_is_replaced_until_the_user_edits_it(tmp_path):
    file = tmp_path / "new" / "scores.jsonl"
    for text in ("first", "second"):
        check_replaceable(file)
        write(file, text)
    assert [each.read_text() for each in file.parent.glob("[!.]*")] == ["second"]
    file.write_text("edited")
    with pytest.raises(UserError, match="not as blocktrain wrote it"):
        check_replaceable(file)
    write(file, "third")
    assert (file.read_text(), file.with_name("scores-replaced-1.jsonl").read_text()) == ("third", "edited")


def test_two_writers_never_mix_and_a_failure_leaves_the_old_file(tmp_path):
    file = tmp_path / "out.txt"
    with writing_file(file) as draft, draft.open("w") as first:
        first.write("A")
        write(file, "BBBB")
        first.write("A")
    with pytest.raises(KeyError), writing_file(file) as draft:
        draft.write_text("half")
        raise KeyError
    assert file.read_text() == "AA" and len(list(tmp_path.iterdir())) == 2


def test_a_pruned_checkpoint_leaves_the_users_files(uninterrupted, tmp_path):
    out = shutil.copytree(uninterrupted, tmp_path / "run")
    [checkpoint] = checkpoints_in(out)
    (checkpoint.path / "hf").mkdir()
    (checkpoint.path / "hf" / "config.json").write_text("mine")
    checkpoint.remove()
    left = [file for file in (out / "checkpoints").rglob("*") if file.is_file()]
    assert [(file.name, file.read_text()) for file in left] == [("config.json", "mine")]
    assert not checkpoints_in(out)


def test_a_checkpoint_without_its_manifest_is_set_aside_and_replaces_no_other(uninterrupted, tmp_path):
    [original] = checkpoints_in(uninterrupted)
    for _ in range(2):
        copy = shutil.copytree(original.path, tmp_path / "checkpoints" / original.path.name)
        (copy / "manifest.json").unlink()
        checkpoints_in(tmp_path)[0].remove()
    assert len(list(tmp_path.glob("checkpoints/damaged-step-*/state.json"))) == 2


def test_status_and_a_resume_read_the_history_row_by_row(uninterrupted, tmp_path):
    shutil.copy(uninterrupted / "run.json", tmp_path)
    history = History(tmp_path / "metrics.jsonl")
    history.path.write_text("".join(json.dumps({"step": step, "train/loss": 1.5}) + "\n" for step in range(10_000)))
    tracemalloc.start()
    history.resume_at(9_000)
    step = status_of(tmp_path)["step"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert step == 9_000 == sum(1 for _ in iter_history(history.path)) - 1
    assert peak < history.path.stat().st_size
