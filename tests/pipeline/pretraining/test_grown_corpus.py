import pytest

from blocktrain import pretrain
from data_prep import open_corpus, prepare
from tests.helpers import CORPUS, results, run, same_weights
from tests.pipeline.engines.cases import interrupted


@pytest.mark.slow
def test_a_run_resumes_on_the_corpus_that_it_began_with_and_a_branch_reads_the_grown_one(tmp_path, capsys):
    options = {"tokenizer": open_corpus(CORPUS).load_tokenizer(), "out": tmp_path / "notes", "validation": 0.2}
    prepare([f"Line {number} of the first text." for number in range(200)], **options)
    watched = options | {"out": tmp_path / "held"}
    prepare([f"Item {number} that is held out." for number in range(100)], **watched)
    settings = {"data__path": str(tmp_path / "notes"), "eval__every": 2, "eval__sets": {"held": str(tmp_path / "held")}}
    run(tmp_path / "whole", **settings)
    interrupted(3, tmp_path / "run", **settings)
    grown = prepare([f"Row {number} of what came later." for number in range(200)], append=True, **options)
    prepare([f"Far harder words, like {number} zebras." for number in range(100)], append=True, **watched)
    run(tmp_path / "run", **settings)
    assert "has grown" in capsys.readouterr().err
    assert same_weights(tmp_path / "run", tmp_path / "whole")
    assert results(tmp_path / "run") == results(tmp_path / "whole")

    pretrain({"out": str(tmp_path / "branch"), "train.branch_from": str(tmp_path / "run"), "train.steps": 7})
    assert grown.fingerprint in (tmp_path / "branch" / "run.json").read_text()


def test_losses_on_another_text_are_not_compared_with_the_best_so_far(tmp_path, capsys):
    texts = [f"Line {number} of another text." for number in range(100)]
    other = prepare(texts, tokenizer=CORPUS / "tokenizer", out=tmp_path / "other", validation=0.3)
    settings = {"eval__every": 1, "eval__best_metric": "eval/held/loss", "train__steps": 2}
    interrupted(1, tmp_path / "run", eval__sets={"held": str(CORPUS)}, **settings)
    run(tmp_path / "run", eval__sets={"held": str(other.path)}, **settings)
    assert "search for the best checkpoint starts again" in capsys.readouterr().err
