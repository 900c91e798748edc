"""A transferred, lengthened model, and BART, on two processes."""

import pytest

from tests.helpers import run
from tests.pipeline.engines.cases import BRIEF, ENGINES, HALF_WAY, assert_resumes_exactly, assert_same_training
from tests.pipeline.model.adapting import continuing, corpus_of, shuffled, stock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model", "engine"), [("roberta", "fsdp"), ("bart", "zero3")])
def test_an_engine_trains_it_as_one_process_does_and_resumes_exactly(pair, tmp_path, model, engine):
    stock(model, tmp_path / "start")
    corpus = corpus_of(shuffled()[0], tmp_path / "corpus")
    changes = {"model__vocabulary": "transfer", "model__positions": 40, "data__block_size": 40}
    settings = continuing(tmp_path / "start", data__path=corpus, train__fast_head=True, **changes) | BRIEF | HALF_WAY
    run(tmp_path / "alone", **settings)
    pair(run, tmp_path / "whole", **ENGINES[engine], **settings)
    assert_same_training(tmp_path / "whole", tmp_path / "alone")
    assert_resumes_exactly(pair, tmp_path / "whole", **ENGINES[engine], **settings)
