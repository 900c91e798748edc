"""Batches whose length varies, a classification head and generation, under every engine."""

import pytest

from tests.helpers import MODELS, column, run
from tests.pipeline.engines.cases import ENGINES, assert_same_training
from tests.pipeline.finetuning.labelled import command, records, settings, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(request, tmp_path_factory):
    """Flags, and the folder of the run that they give on one process."""
    folder = tmp_path_factory.mktemp(request.param)
    shallow = MODELS[request.param] | {"num_hidden_layers": 1}
    if request.param == "t5":
        shallow["num_decoder_layers"] = 1
    model = run(folder / "pretrained", request.param, model__config=shallow, train__steps=1, data__block_size=64).model
    held = write(folder / "held.jsonl", records(3, seed=1))
    flags = settings(folder, model, data__validation=held, train__steps=3, train__micro_batch_size=2, optim__lr=1e-3)
    assert command(*flags) == 0
    return flags, folder / "run"


@pytest.mark.parametrize(
    ("task", "engine"),
    [("roberta", "fsdp"), ("roberta", "zero1"), ("t5", "ddp"), ("t5", "zero2"), ("t5", "zero3")],
    indirect=["task"],
    scope="module",
)
def test_finetuning_is_the_same(pair, task, tmp_path, engine):
    flags, reference = task
    own = [f"--{key.replace('__', '.')}={value}" for key, value in ENGINES[engine].items()]
    assert pair(command, *flags, *own, f"--out={tmp_path}") == [0, 0]
    assert_same_training(tmp_path, reference)
    for key in ("eval/accuracy", "eval/exact_match"):
        assert column(tmp_path, key) == pytest.approx(column(reference, key))
