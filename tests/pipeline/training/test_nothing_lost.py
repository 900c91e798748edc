"""The user's files, the last good state and the machine's memory outlast whatever a run does."""

import json
import re
import shutil
import weakref

import pytest
import torch

from data_prep import UserError
from pipeline.cli import finetune
from pipeline.cli.pretrain.status import status_of
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.exporting.export_folder import UNLISTED_CARD
from pipeline.runs.lease import Lease
from tests.helpers import CORPUS, MODELS, command, files, flags, run, same_weights, tiny
from tests.pipeline.finetuning import labelled

GROWING = {"optim__schedule": "constant", "optim__warmup": 0, "train__steps": 2, "eval__max_blocks": 2}
LONGER = GROWING | {"train__steps": 3}
RELEASE_CARD = """---
library_name: transformers
pipeline_tag: fill-mask
tags:
- blocktrain
---

# BertForMaskedLM

Trained from scratch with blocktrain: 2 steps, 512 tokens, objective `mlm`. Load it with `from_pretrained`.

## Results

| | |
|---|---|
| `eval/loss` | `6.2` |
"""


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"), **GROWING).model.parent


@pytest.fixture
def out(tmp_path, finished_once):
    return shutil.copytree(finished_once, tmp_path / "run")


def as_released(out):
    """Version 0.1 kept no list of what it had exported."""
    (out / ".model.files.json").unlink()
    (out / "model" / "README.md").write_text(RELEASE_CARD)


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_a_longer_run_keeps_what_the_user_wrote(out, finished_once, is_old):
    model = out / "model"
    if is_old:
        as_released(out)
    card = (model / "README.md").read_text() + "\nMy own words.\n"
    config = (model / "config.json").read_text().replace("{", '{"mine": 1,', 1)
    (model / "notes").mkdir()
    written = {"README.md": card, "notes/plan.txt": "keep me", "config.json": config}
    for name, text in written.items():
        (model / name).write_text(text)

    run(out, **LONGER)
    assert not same_weights(out, finished_once)
    assert [(model / name).read_text() for name in ("README.md", "notes/plan.txt")] == [card, "keep me"]
    assert "3 steps" in (model / "README.new.md").read_text()
    assert (out / "model-replaced-1" / "config.json").read_text() == config
    assert (out / "model-replaced-1" / "model.safetensors").exists() == is_old  # nothing tells whose they are


@pytest.mark.parametrize("is_old", [False, True])
def test_an_untouched_card_is_brought_up_to_date(out, is_old):
    if is_old:
        as_released(out)
    names = sorted(file.name for file in (out / "model").iterdir())
    run(out, **LONGER)
    assert sorted(file.name for file in (out / "model").iterdir()) == names
    assert "3 steps" in (out / "model" / "README.md").read_text()
    assert (out / "model-replaced-1").exists() == is_old
    assert not UNLISTED_CARD.fullmatch(RELEASE_CARD.replace("tags:", "license: mit\ntags:").encode())


def test_exporting_again_keeps_what_the_user_wrote(out):
    assert command("export", out) == 0
    export = out / "exports" / "step-2-fp32"
    for name in ("README.md", "notes.txt"):
        (export / name).write_text("mine")
    assert command("export", out) == 0
    assert [(export / name).read_text() for name in ("README.md", "notes.txt")] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("name", "size", "is_old"),
    [("model.safetensors", None, False), ("model.safetensors", 9000, True), ("tokenizer.json", None, True)],
)
def test_a_model_that_lacks_a_file_is_exported_again(out, finished_once, capsys, name, size, is_old):
    if is_old:
        as_released(out)
    file = out / "model" / name
    whole = file.read_bytes()
    file.unlink()
    if size:
        file.write_bytes(whole[:size])
    assert run(out, **GROWING).finished and file.read_bytes() == whole
    assert f"{name} is missing or damaged" in capsys.readouterr().err


def test_a_whole_export_of_the_release_is_left_alone(out):
    as_released(out)
    before = files(out)
    assert run(out, **GROWING).finished and files(out) == before


def test_a_copy_of_a_live_run_is_not_in_use(out, tmp_path):
    (out / "run.json").write_text(json.dumps(json.loads((out / "run.json").read_text()) | {"state": "running"}))
    (lease := Lease(out)).acquire()
    copy = shutil.copytree(out, tmp_path / "copy")
    (tmp_path / "link").symlink_to(out)
    assert [status_of(each)["state"] for each in (out, copy)] == ["running", "killed"]
    assert run(copy, **LONGER).finished and lease.is_held()
    with pytest.raises(UserError, match="in use by process"):
        Lease(tmp_path / "link").acquire()
    lease.release()


def test_the_last_good_checkpoint_is_kept_and_named(tmp_path):
    out = tmp_path / "run"
    settings = {"train__steps": 20, "checkpoint__every": 1, "checkpoint__keep": 1, "train__max_skipped": 4}
    good = out / "checkpoints" / "step-00000001"  # the warm-up takes step 1 at rate 0
    with pytest.raises(UserError, match=f"last good checkpoint is that of step 1.*--train.branch_from={good}"):
        run(out, optim__lr=1e10, **settings)
    assert [checkpoint.path for checkpoint in checkpoints_in(out)] == [good]
    assert run(tmp_path / "branch", train__branch_from=str(good), train__steps=3).metrics["eval/loss"] < 6.3


def test_a_run_that_ends_broken_exports_nothing_and_can_start_again(tmp_path):
    with pytest.raises(UserError, match=r"has diverged.*last good state is step 0"):
        run(tmp_path, optim__lr=1e10, train__steps=4, checkpoint__every=2)
    assert not (tmp_path / "model").exists() and not checkpoints_in(tmp_path)
    assert run(tmp_path, train__steps=2).metrics["eval/loss"] < 6.3


def test_a_checkpoint_gives_way_once_the_next_has_proved_sound(tmp_path):
    seen = []

    class Look:
        def on_step(self, view):
            seen.append([checkpoint.step for checkpoint in checkpoints_in(view.out)])

    run(tmp_path, checkpoint__every=2, checkpoint__keep=1, checkpoint__background=False, hooks=[Look()])
    assert seen == [[], [], [2], [2], [2, 4], [4]]


MODELS_SEEN = []


class CountsModels:
    def on_start(self, view):
        self.view = view  # one more cycle
        assert not any(model() for model in MODELS_SEEN), "an earlier run's model is still in memory"
        MODELS_SEEN.append(weakref.ref(view.model))


@pytest.mark.slow
def test_compare_frees_each_model_before_the_next_and_knows_the_home_folder(out, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(out / "model", tmp_path / "twin")
    MODELS_SEEN.clear()
    (tmp_path / "hooks.yaml").write_text(f"hooks: ['{__name__}:CountsModels']")
    words = labelled.settings(tmp_path, "", model__name=None, train__steps=1, out="~/compared")
    assert (
        command("compare", "~/run/model", "~/twin", "--config=~/hooks.yaml", "--seeds=2", *words, program=finetune) == 0
    )
    assert len(MODELS_SEEN) == len(list(tmp_path.glob("compared/*/seed-*/model"))) == 4


def test_a_call_from_python_frees_a_large_model(tmp_path):
    MODELS_SEEN.clear()
    wide = MODELS["bert"] | {"intermediate_size": 8192}
    run(tmp_path, model__config=wide, train__steps=1, train__batch_size=1, eval__max_blocks=1, hooks=[CountsModels])
    assert [model() for model in MODELS_SEEN] == [None]


def too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def too_much_for_python(*_):
    bytes(2**60)


@pytest.mark.parametrize("key", ["model.transform", "log.metrics", "objective.name"])
def test_lack_of_memory_is_no_mistake_in_the_input(tmp_path, capsys, key):
    code = f"{__name__}:{'too_much_for_python' if key == 'log.metrics' else 'too_much'}"
    if key == "objective.name":  # while its file is imported
        (tmp_path / "greedy.py").write_text("bytes(2**60)")
        code = f"{tmp_path}/greedy.py:Objective"
    assert command(*flags(tiny(tmp_path / "run") | {key: code})) == 1
    assert re.search("error: (Memory ran out|The device ran out of memory)", capsys.readouterr().err)


def test_a_model_that_cannot_fit_is_no_mistake_either(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pipeline.training.settling.memory.free_memory", lambda device: 1000)
    assert command(*flags(tiny(tmp_path))) == 1 and "Not even one block" in capsys.readouterr().err


def test_every_command_knows_the_home_folder(out, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert command("export", "~/run", "--out=~/exported") == 0 and (tmp_path / "exported" / "config.json").exists()
    assert command("status", "~/run") == command("eval", "~/run") == 0
    assert command("~/run/config.yaml", "--out=~/run", f"--data.path={CORPUS}") == 0
    assert command("demo", "--out=~/run") == 2
    said = capsys.readouterr().err
    assert f"{out} is already finished" in said and f"{out} holds something else" in said

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (out / "slurm").mkdir()
    (out / "slurm" / "7.starts").write_text("2 2 2\n")
    assert command("supervise", "~/run", "--", "true") == 1
    assert "3 starts in a row saved nothing after step 2" in capsys.readouterr().err
    assert not list((tmp_path / "elsewhere").iterdir())
