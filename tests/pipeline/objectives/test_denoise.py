"""BART's text infilling."""

import re

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from blocktrain import Collator, speed_up
from data_prep import UserError
from pipeline.loop import train
from pipeline.objectives.denoise import TextInfilling
from tests.helpers import CORPUS, StopAt, column, run, same_weights
from tests.pipeline.model.adapting import BART, TOKENIZER, continuing, stock

BOS, EOS, MASK = TOKENIZER.bos_token_id, TOKENIZER.eos_token_id, TOKENIZER.mask_token_id
FIRST = 1000  # of the ids in these blocks


def corrupted(size, rows=4, tokenizer=TOKENIZER, **settings):
    blocks = np.tile(np.arange(FIRST, FIRST + size), (rows, 1))
    return TextInfilling(tokenizer, **settings).collate(blocks, np.arange(rows, dtype=np.uint64) * 7919)


@given(st.integers(4, 200), st.floats(0.01, 0.99), st.floats(1, 20))
def test_the_input_is_the_framed_block_with_one_mask_for_each_span(size, mask_rate, mean_span):
    batch = corrupted(size, mask_rate=mask_rate, mean_span=mean_span)
    for inputs, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        assert labels == [BOS, *range(FIRST + 1, FIRST + size - 1), EOS]
        assert (inputs[0], inputs[-1]) == (BOS, EOS)
        pattern = "".join(".*" if each == MASK else re.escape(chr(each)) for each in inputs)
        assert re.fullmatch(pattern, "".join(map(chr, labels))) and ".*.*" not in pattern
        assert size - (len(inputs) - inputs.count(MASK)) == max(1, round((size - 2) * mask_rate))


def test_span_lengths_are_poisson_and_a_row_depends_on_its_key_alone():
    inputs = corrupted(1002, 50, mask_rate=0.3)["input_ids"]
    assert np.array_equal(inputs[:3], corrupted(1002, 3, mask_rate=0.3)["input_ids"])
    inputs[:, [0, -1]] = FIRST, FIRST + 1001
    rows, places = np.nonzero(inputs == MASK)
    lengths = inputs[rows, places + 1] - inputs[rows, places - 1] - 1
    expected = torch.distributions.Poisson(3.0).log_prob(torch.arange(8)).exp()
    assert np.bincount(lengths)[:8] / len(lengths) == pytest.approx(expected.numpy(), abs=0.015)
    assert np.mean(places < inputs.shape[1] / 2) == pytest.approx(0.5, abs=0.02)


def test_mbarts_decoder_starts_from_the_language_code():
    tokenizer = tf.AutoTokenizer.from_pretrained(CORPUS / "tokenizer")
    tokenizer.add_special_tokens({"extra_special_tokens": ["en_XX", "fi_FI"]})
    english, finnish = tokenizer.convert_tokens_to_ids(["en_XX", "fi_FI"])
    ending = [("</s>", EOS), ("en_XX", english)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s> en_XX", special_tokens=ending)
    blocks = np.tile(np.arange(200, 232), (3, 1))
    blocks[1:, -1] = EOS, finnish  # as where a document ends, and as `prep --closing fi_FI` leaves it
    batch = Collator(tokenizer, "denoise")([{"input_ids": block} for block in blocks])
    assert (
        batch["labels"][:, -2:].tolist()
        == batch["input_ids"][:, -2:].tolist()
        == [[EOS, english]] * 2 + [[EOS, finnish]]
    )
    starts = stock("mbart", tokenizer=tokenizer).prepare_decoder_input_ids_from_labels(batch["labels"])[:, 0]
    assert starts.tolist() == [english, english, finnish]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bart", "mbart"])
@pytest.mark.parametrize("fast_head", [False, True])
def test_auto_trains_with_the_stock_loss_and_gradient(tmp_path, kind, fast_head, capsys):
    model = stock(kind, tmp_path / "start")
    seen = []

    def loop(live):
        seen.append({name: torch.from_numpy(each) for name, each in live.parts.source.rows(1).arrays(range(5)).items()})
        train(live)

    uneven = {"train__batch_size": 5, "train__micro_batch_size": 3, "train__steps": 1}
    run(tmp_path / "run", **continuing(tmp_path / "start", train__fast_head=fast_head, train__loop=loop, **uneven))
    said = capsys.readouterr().err
    assert "objective denoise" in said and "framed for an encoder" not in said
    loss = model(**seen[0]).loss
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    assert column(tmp_path / "run")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert column(tmp_path / "run", "train/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)


def test_speed_up_keeps_barts_own_bias():
    model = stock("bart").train()
    batch = Collator(TOKENIZER, "denoise")([{"input_ids": np.arange(200, 232)}])
    expected = model(**batch).loss
    output = speed_up(model)(**batch)
    assert output.logits is None and output.loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
def test_a_new_bart_resumes_exactly_and_generates_with_the_corpuss_ids(tmp_path):
    settings = {"model__config": BART | {"dropout": 0.1}, "train__steps": 3, "eval__max_blocks": 2}
    run(tmp_path / "whole", "bart", **settings)
    run(tmp_path / "parts", "bart", hooks=[StopAt(2)], **settings)
    model = run(tmp_path / "parts", "bart", **settings).load_model()
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    generated = model.generate(torch.tensor([[BOS, 200, MASK, EOS]]), max_new_tokens=3)[0]
    assert generated[0] == generated[-1] == EOS


def test_a_bart_that_began_with_span_goes_on_with_it(tmp_path, capsys):
    settings = {"model__config": BART, "train__steps": 2, "eval__max_blocks": 2}
    run(tmp_path, "bart", hooks=[StopAt(1)], objective__name="span", **settings)
    capsys.readouterr()
    assert run(tmp_path, "bart", **settings).finished and "objective span" in capsys.readouterr().err


def test_it_is_refused_without_a_decoder_or_a_mask_token(tmp_path):
    with pytest.raises(UserError, match="bert cannot learn the denoise objective"):
        run(tmp_path, objective__name="denoise")
    with pytest.raises(UserError, match="needs a tokenizer with a mask"):
        Collator(tf.ByT5Tokenizer(), "denoise")
