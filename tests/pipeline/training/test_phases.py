import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from blocktrain import UserError, pretrain
from data_prep import open_corpus, prepare
from data_prep.common.errors import OutOfMemoryError
from pipeline.config import PretrainConfig
from pipeline.runs.settings import config_from_arguments
from tests.helpers import (
    CORPUS,
    MODELS,
    StopAt,
    assembled,
    column,
    command,
    flags,
    history,
    load,
    results,
    run,
    same_weights,
    status,
    tiny,
)
from tests.pipeline.engines.cases import EVERY, assert_same_training, interrupted

pytestmark = pytest.mark.slow

EMBEDDINGS_FIRST = [{"match": "embed"}, {"match": ".", "lr_scale": 0}]
FIRST = {
    "model__config": MODELS["bert"] | {"hidden_dropout_prob": 0.1, "max_position_embeddings": 64},
    "objective__mask_rate": 0.3,
    "train__steps": 8,
    "optim__groups": EMBEDDINGS_FIRST,
    "optim__schedule": "1-sqrt",
    "optim__decay": 0.4,
    "eval__every": 3,
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    texts = [f"Line {number} of another text." for number in range(300)]
    tokenizer = open_corpus(CORPUS).load_tokenizer()
    return str(prepare(texts, tokenizer=tokenizer, out=tmp_path_factory.mktemp("data") / "best", validation=0.2).path)


@pytest.fixture(scope="module")
def changes(other):
    return {
        2: {"train.batch_size": 12, "optim.groups": [{"match": "query", "weight_decay": 5}]},
        4: {"objective.mask_rate": 0.5},
        6: {"data.block_size": 64, "train.batch_size": 3, "data.sources": [str(CORPUS), {"path": other, "weight": 2}]},
    }


@pytest.fixture(scope="module")
def recipe(changes):
    return FIRST | {"phases": [{"at": step} | change for step, change in changes.items()]}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_phases_equal_a_chain_of_branches(optimizer, recipe, changes, alone, tmp_path):
    phased = alone(**recipe, optim__name=optimizer)
    parent = tmp_path / "first"
    run(parent, **FIRST, optim__name=optimizer, hooks=[StopAt(2)])
    losses = column(parent)
    for step, change in changes.items():  # each takes all else from its parent
        stop = [StopAt(step + 2)] if step < 6 else []
        pretrain(change | {"out": str(out := tmp_path / str(step)), "train.branch_from": str(parent), "hooks": stop})
        losses += column(out)
        parent = out
    assert losses == column(phased) and same_weights(parent, phased)


def test_each_change_is_in_force(recipe, tmp_path):
    seen = []

    class Watch:
        def on_start(self, view):
            self.model = view.model
            self.query = view.model.bert.encoder.layer[0].attention.self.query.weight
            self.before = self.query.clone()

        def on_step(self, view):
            seen.append(not torch.equal(self.query, self.before))

    def shape(view):
        return {"length": view.batch["input_ids"].shape[1], "masked": len(view.targets) / view.batch["labels"].numel()}

    run(
        tmp_path,
        **recipe,
        hooks=[Watch()],
        log__metrics=[shape],
        eval__metrics=[lambda v: {"wide": shape(v)["length"]}],
    )
    assert seen == [False] * 2 + [True] * 6
    assert column(tmp_path, "train/tokens") == [256, 512, 896, 1280, 1664, 2048, 2240, 2432]
    assert column(tmp_path, "length") == [32] * 6 + [64] * 2
    assert column(tmp_path, "masked") == pytest.approx([0.28] * 4 + [0.45] * 4, abs=0.06)
    assert column(tmp_path, "wide") == [32] * 4
    # The later source is watched from the start, and never counts in the run's own loss.
    assert len(column(tmp_path, "eval/best/loss")) == 4
    assert column(tmp_path, "eval/loss") == column(tmp_path, "eval/corpus-v1/loss")


def test_a_run_resumes_exactly_at_and_between_boundaries(recipe, alone, tmp_path):
    for step in (1, 2, 5, 6, 7):
        interrupted(step, tmp_path, **recipe)
    run(tmp_path, **recipe)
    whole = alone(**recipe, optim__name="adamw")
    assert same_weights(tmp_path, whole) and results(tmp_path) == results(whole)


def test_the_saved_config_and_a_moved_corpus_resume_it(recipe, other, alone, tmp_path):
    interrupted(3, out := tmp_path / "run", **recipe)
    (tmp_path / "$x").mkdir()
    moved = shutil.copytree(other, tmp_path / "$x" / "best")
    saved = (out / "config.yaml").read_text().replace(other, str(moved).replace("$", "$$"))
    (tmp_path / "moved.yaml").write_text(saved)
    assert not pretrain(tmp_path / "moved.yaml", hooks=[StopAt(5)]).finished
    pretrain(out / "config.yaml", hooks=[])
    assert same_weights(out, alone(**recipe, optim__name="adamw"))


def test_longer_blocks_go_on_with_unseen_text(tmp_path):

    phases = [{"at": 4, "data.block_size": 50}, {"at": 6, "data.block_size": 16}]
    parts = assembled(tiny(tmp_path, train__steps=20, phases=phases))
    source = parts.source
    read = []
    for step in range(1, 21):
        for sample in map(source.rows(step).sample, range(8)):
            stride = len(sample.blocks[0]) - 2
            read += range(sample.index * stride, (sample.index + 1) * stride)
    assert len(set(read)) == len(read) == 8 * (4 * 30 + 2 * 48 + 14 * 14)


def test_a_source_that_runs_out_of_unseen_long_blocks_says_so(tmp_path, capsys):
    phases = [{"at": 3, "data.block_size": 256, "train.batch_size": 2}]
    run(tmp_path, "llama", train__steps=5, train__batch_size=100, phases=phases)
    assert "unseen blocks of 256 tokens, and then begins a new pass" in capsys.readouterr().err
    assert AutoTokenizer.from_pretrained(tmp_path / "model").model_max_length == 256


def test_tokens_count_across_phases_and_a_share_is_of_them(tmp_path, capsys):
    phases = [{"at": 0.5, "train.batch_size": 16, "data.block_size": 64}]
    run(tmp_path, train__steps=None, train__tokens=4096, phases=phases)
    assert column(tmp_path, "train/tokens") == [*range(256, 2049, 256), 3072, 4096]
    shown = "steps 9 to 10: 16 x 64 tokens"
    assert f"phase 2, {shown}" in capsys.readouterr().err
    assert command("status", tmp_path) == 0 and f"done, {shown}" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert "16 x 64 tokens" in page and 'class="phase"' in page


def test_a_longer_run_moves_a_share_until_its_phase_has_begun(alone, tmp_path):
    settings = {"phases": [{"at": 0.5, "train.batch_size": 4}], "optim__schedule": "constant", "optim__warmup": 0}
    interrupted(2, tmp_path, **settings)
    interrupted(5, tmp_path, **settings, train__steps=8)
    with pytest.raises(UserError, match="phase 2 began after step 4"):
        run(tmp_path, **settings, train__steps=12)
    with pytest.raises(UserError, match="phases: was"):
        run(tmp_path, **settings | {"phases": []}, train__steps=8)
    run(tmp_path, **settings, train__steps=8)
    assert same_weights(tmp_path, alone(**settings, train__steps=8))


def test_a_branch_of_a_phased_run_goes_on_through_its_phases(recipe, alone, tmp_path):
    interrupted(5, tmp_path / "parent", **recipe)
    arguments = [f"--train.branch_from={tmp_path / 'parent'}", f"--out={tmp_path / 'branch'}"]
    assert command(*arguments, "--hooks=[]", "--train.time_limit_minutes=1e-9") == 75
    shutil.rmtree(tmp_path / "parent")
    assert command(*arguments, "--train.time_limit_minutes=null") == 0
    assert same_weights(tmp_path / "branch", alone(**recipe, optim__name="adamw"))


def test_a_branch_neither_undoes_a_phase_nor_is_overridden_by_it(other, tmp_path):
    phase = {"at": 0.34, "train.batch_size": 4, "data.path": other}
    interrupted(4, tmp_path / "parent", phases=[phase], optim__schedule="constant")
    branch = {"out": str(tmp_path / "branch"), "train.branch_from": str(tmp_path / "parent"), "hooks": []}
    for change, message in [
        ({"train.batch_size": 2}, "Phase 2 sets train.batch_size and has begun"),
        ({"data.path": other}, "Phase 2 sets the corpus"),
        ({"train.steps": 30}, "Phase 2 began after step [23], and in a run of 30 steps"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrain(branch | change)
    pretrain(branch | {"phases": [phase | {"train.batch_size": 2}]})
    assert np.diff(column(tmp_path / "branch", "train/tokens")).tolist() == [64]
    assert "train.micro_batch_size" not in status(tmp_path / "branch")["record"]["asked"]["phases"][0]


def test_a_branch_lengthens_rotary_positions_and_refuses_a_table(alone, tmp_path):
    longer = {"data.block_size": 64, "train.steps": 8}
    pretrain(longer | {"out": str(tmp_path / "a"), "train.branch_from": str(alone("llama"))})
    assert AutoConfig.from_pretrained(tmp_path / "a" / "model").max_position_embeddings == 64
    assert AutoTokenizer.from_pretrained(tmp_path / "a" / "model").model_max_length == 64
    with pytest.raises(UserError, match=r"positions for 32 tokens.*model\.positions"):
        pretrain(longer | {"out": str(tmp_path / "b"), "train.branch_from": str(alone())})


def test_a_phase_that_does_not_fit_fails_after_the_first_step(tmp_path):
    class SmallDevice:
        def on_start(self, view):
            def allocate(module, inputs):
                if inputs[0].shape[1] > 32:
                    raise torch.OutOfMemoryError

            view.model.get_input_embeddings().register_forward_pre_hook(allocate)

    with pytest.raises(OutOfMemoryError, match="Phase 2 was tried ahead"):
        run(tmp_path, train__steps=1000, phases=[{"at": 0.9, "data.block_size": 64}], hooks=[SmallDevice()])
    assert history(tmp_path)[-1]["step"] <= 1


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"train.batch_size": 4}], "phase 2 needs `at`"),
        ([{"at": 2.5, "train.batch_size": 4}], "phase 2 needs `at`"),
        ([{"at": 2}], "changes nothing"),
        ([{"at": 2, "optim": {"lr": 1}}], "sets optim.lr, but a phase can change only"),
        ([{"at": 2, "train": {"batchsize": 1}}], "Did you mean 'train.batch_size'"),
        ([{"at": 2, "objective.mask_rate": 2}], "phase 2: objective.mask_rate is 2"),
        ([{"at": 3, "train.batch_size": 4}, {"at": 2, "train.batch_size": 2}], "Put them in order"),
        ([{"at": 0.7, "train.batch_size": 4}, {"at": 2, "train.batch_size": 2}], "phase 2, at 0.7, would have no step"),
        ([{"at": 6, "train.batch_size": 4}], "would have no step"),
        ([{"at": 5, "data.path": "nowhere"}], "nowhere"),
        ([{"at": 5, "data.block_size": 10**6}], "under one block"),
        ([{"at": 5, "optim.groups": [{"match": "qery"}]}], "matches no trained weight"),
    ],
)
def test_a_bad_phase_is_refused_before_step_one(phases, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tmp_path, phases=phases)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_file_and_a_flag_give_the_same_phases(tmp_path):
    phases = [{"at": 1e3, "data": {"path": "007"}, "objective": {"args": {"a": 1}}}]
    (tmp_path / "run.yaml").write_text("phases:\n  - {at: 1e3, data: {path: 007}, objective.args.a: 1}")

    flagged = config_from_arguments(PretrainConfig, flags({"phases": phases}))
    assert load(tmp_path / "run.yaml").phases == flagged.phases
    assert flagged.phases[0]["data.sources"][0].path == "007"


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1", "zero2", "zero3", "zero2-offload"])
def test_two_processes_go_through_phases_as_one_does(engine, recipe, pair, alone, tmp_path):
    # One pass a step at first, and then two.
    settings = recipe | {"model__config": MODELS["bert"], "train__micro_batch_size": 4, "eval__max_blocks": 4}
    pair(run, tmp_path / "whole", **settings, **EVERY[engine])
    assert_same_training(tmp_path / "whole", alone(**settings))
    pair(interrupted, 6, tmp_path / "broken", **settings, **EVERY[engine])
    pair(run, tmp_path / "broken", **settings, **EVERY[engine])
    assert same_weights(tmp_path / "broken", tmp_path / "whole")
