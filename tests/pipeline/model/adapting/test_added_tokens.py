import copy

import pytest
import torch
import transformers as tf

from tests.helpers import run
from tests.pipeline.model.adapting import TOKENIZER, built, continuing, corpus_of, logits, stock

IDS = torch.arange(10, 34).view(2, 12)


def with_tokens(**special):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.add_tokens(["heparin", "thrombosis"])
    tokenizer.add_special_tokens(special)
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("esm", {"position_embedding_type": "rotary"}),
        ("ibert", {}),
        ("mobilebert", {"embedding_size": 16, "intra_bottleneck_size": 16}),
        ("deberta-v2", {"legacy": False}),
        ("bart", {}),
        ("t5gemma", {}),
    ],
)
def test_every_table_grows_and_the_old_logits_stay(tmp_path, kind, settings):
    before = stock(kind, tmp_path / "start", **settings)
    tokenizer = with_tokens()
    built(tmp_path / "start", tokenizer)[0].save_pretrained(tmp_path / "grown")
    after, report = type(before).from_pretrained(tmp_path / "grown", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(after, IDS)[..., :-2], logits(before, IDS), atol=1e-4, rtol=1e-4)
    assert logits(after, IDS * 0 + len(tokenizer) - 1).shape[-1] == len(tokenizer)


@pytest.mark.parametrize("kind", ["llama", "t5gemma"])
def test_generation_stops_at_a_new_end_token_and_at_the_old(tmp_path, kind):
    stock(kind, tmp_path / "start")
    tokenizer = with_tokens(eos_token="<|done|>")
    settings = continuing(tmp_path / "start", data__path=corpus_of(tokenizer, tmp_path / "corpus"), train__steps=1)
    export = run(tmp_path / "run", **settings).model
    assert tf.GenerationConfig.from_pretrained(export).eos_token_id == [len(tokenizer) - 1, TOKENIZER.eos_token_id]
    assert tf.AutoConfig.from_pretrained(export).eos_token_id == len(tokenizer) - 1
