"""What the card and `pretrain eval` say about a run."""

import shutil

from tests.helpers import CORPUS, command, run
from tests.pipeline.finetuning import labelled


def test_the_card_leads_with_before_and_after_and_has_the_phases(tmp_path):
    phase = {"at": 0.5, "train": {"batch_size": 4}, "data": {"path": str(CORPUS)}}
    result = run(tmp_path, phases=[phase])
    card = (result.model / "README.md").read_text()
    before, after = (f"`{row['eval/loss']:.6g}`" for row in (result.history[0], result.metrics))
    assert f"`eval/loss` went from {before} before training to {after} after." in card.partition("\n## ")[0]
    assert "| `3` | `train.batch_size 4; data.sources." in card
    assert "validation.sets" not in card and str(CORPUS.parent) not in card


def test_eval_says_how_many_tokens_it_saw_and_completes_the_prompts(tmp_path, capsys):
    other = shutil.copytree(CORPUS, tmp_path / "other")
    run(tmp_path / "run", train__steps=1, eval__sets={"other": str(other)})
    assert command("eval", tmp_path / "run", "--eval.max_blocks=5", "--eval.prompts=1 [MASK]") == 0
    out, err = capsys.readouterr()
    assert {"eval/tokens 160", "eval/other/tokens 160"} <= {*out.splitlines()} and "'1 [MASK]' -> " in err


def test_finetuning_refuses_pairs(tmp_path, capsys):
    assert labelled.command(*labelled.settings(tmp_path, "any", eval__pairs=["pairs.jsonl"])) == 2
    assert "eval.pairs is for pretraining" in capsys.readouterr().err
