"""`pretrain score` and `pretrain eval --text`."""

import csv
import json
import math
import shutil
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from blocktrain import open_corpus, prepare
from pipeline.config import ModelConfig
from pipeline.inference.trained_model import load_trained
from pipeline.model.likelihood import TextScorer
from pipeline.runs import owned
from tests.helpers import CORPUS, StopAt, command, run
from tests.pipeline.inference import stock
from tests.pipeline.inference.stock import PAIRS, TEXTS, ids_of, plain_log_prob, write_lines, write_pairs

LONG = " ".join(map(str, range(10, 70)))
FIELDS = ("sentence_good", "sentence_bad")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """kind -> its folder, and the model."""
    folder = tmp_path_factory.mktemp("stock")
    return cache(lambda kind: (folder / kind, stock.saved(folder / kind, kind)))


@pytest.fixture
def texts(tmp_path):
    return write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])


def printed(capsys, *words):
    capsys.readouterr()
    assert command(*words) == 0, capsys.readouterr().err
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def log_probs(capsys, *words):
    return [line["log_prob"] for line in printed(capsys, "score", *words)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*stock.MASKED, *stock.CAUSAL])
def test_scores_equal_a_plain_loop(models, texts, capsys, kind):
    folder, model = models(kind)
    lines = printed(capsys, "score", folder, texts)
    assert [(line["file"], line["record"]) for line in lines] == [(str(texts), n + 1) for n in range(len(TEXTS))]
    assert [line["tokens"] for line in lines] == [len(ids_of(text)) for text in TEXTS]
    expected = [plain_log_prob(model, text) for text in TEXTS]
    assert [line["log_prob"] for line in lines] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "window"), [("roberta", 47), ("gpt2", 48), ("llama", 8), ("bert", 9)])
def test_a_long_text_is_scored_whole_in_windows(models, tmp_path, capsys, kind, window):
    folder, model = models(kind)
    (tmp_path / "long.txt").write_text(LONG)
    (line,) = printed(capsys, "score", folder, tmp_path / "long.txt", *[f"--window={window}"] * (window < 40))
    assert line["tokens"] == len(ids_of(LONG)) > stock.POSITIONS
    assert line["log_prob"] == pytest.approx(plain_log_prob(model, LONG, window), abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_every_token_counts_once_however_texts_are_batched_and_dealt(models, kind):
    spec = load_trained(ModelConfig(name=str(models(kind)[0]))).spec
    scorer = TextScorer(spec)
    passes = []
    scorer._target_log_probs = lambda _, batch: passes.append(1) or [w.ids[i] for w in batch for i in w.targets]

    @given(
        st.lists(st.lists(st.integers(1, 99), max_size=30)), st.integers(2, 9), st.integers(1, 60), st.integers(1, 3)
    )
    def check(rows, room, batch_tokens, count):
        scorer.room = room
        total = 0
        counts = set()
        for rank in range(count):
            passes.clear()
            total += scorer.log_probs(None, [torch.tensor(row).numpy() for row in rows], batch_tokens, rank, count)
            counts.add(len(passes))
        assert total.tolist() == list(map(sum, rows)) and len(counts) == 1

    check()


def test_masked_copies_share_passes_and_only_their_position_reaches_the_end(models):
    trained = load_trained(ModelConfig(name=str(models("bert")[0])))
    seen = []
    for layer in (trained.model.bert.encoder.layer[-1].intermediate, trained.model.get_output_embeddings()):
        layer.register_forward_hook(lambda _, __, output: seen.append(tuple(output.shape[:2])))
    scorer = TextScorer(trained.spec)
    encoded = [scorer.encode(text) for text in ("1 2 3 4", "5 6 7 8")]
    scorer.log_probs(trained.model, encoded, 1000)
    assert seen == [(1, sum(map(len, encoded)))] * 2


def test_pairs_in_any_format_and_in_small_chunks(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pipeline.inference.scoring.CHUNK_RECORDS", 4)
    folder, model = models("bert")
    lines = write_pairs(tmp_path / "pairs.jsonl")
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Sentence Good", "Sentence Bad"), *PAIRS, ("7", "7")])
    out = tmp_path / "new" / "out.jsonl"
    assert command("score", folder, lines, tmp_path / "pairs.csv", "--pairs", *FIELDS, "--out", out) == 0
    right = [plain_log_prob(model, good) > plain_log_prob(model, bad) for good, bad in PAIRS]
    assert 0 < sum(right) < len(right)
    assert [json.loads(line)["right"] for line in out.read_text().splitlines()] == [*right, *right, False]  # a tie
    first, _, total = capsys.readouterr().out.splitlines()
    assert first == f"{lines}: accuracy {sum(right) / 11:.4f} ({sum(right)} of 11 pairs)"
    assert total == f"accuracy {2 * sum(right) / 23:.4f} ({2 * sum(right)} of 23 pairs)"


@pytest.mark.slow
def test_a_run_its_export_and_its_checkpoint(tmp_path, texts, capsys):
    out = tmp_path / "run"
    run(out, "llama", hooks=[StopAt(2)], checkpoint__pin=[2])
    early = log_probs(capsys, out, texts)
    model = run(out, "llama", checkpoint__pin=[2]).load_model()
    assert log_probs(capsys, out / "checkpoints" / "step-00000002", texts) == early
    expected = pytest.approx([plain_log_prob(model, text) for text in TEXTS], abs=1e-4)
    assert log_probs(capsys, out, texts) == log_probs(capsys, out / "model", texts) == expected != early


def test_a_transformed_model_needs_its_transform(tmp_path, texts, capsys):
    (tmp_path / "edit.py").write_text(
        "def mix(model):\n"
        "    model.bert.encoder.layer[-1].register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))\n"
        "    return model\n"
    )
    transform = f"{tmp_path}/edit.py:mix"
    model = run(tmp_path / "run", train__steps=1, model__transform=transform).load_model()
    assert command("score", tmp_path / "run", texts) == 2 and "Give the same" in capsys.readouterr().err
    found = log_probs(capsys, tmp_path / "run", texts, "--model.transform", transform)
    assert found == pytest.approx([plain_log_prob(model, text, 32) for text in TEXTS], abs=1e-4)


def test_refusals_name_the_cause_and_leave_files_alone(models, tmp_path, texts, capsys):
    bert = models("bert")[0]
    out = tmp_path / "out.jsonl"
    with owned.writing_file(out) as draft:
        draft.write_text("earlier")
    (tmp_path / "torn.jsonl").write_text('{"text": "1 2"}\n{"text": "secret\n')
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n')
    half = write_lines(tmp_path / "half.jsonl", [{"a": "1", "b": "2"}, {"a": "secret", "b": " "}])
    tuned = shutil.copytree(bert, tmp_path / "tuned")
    transformers.AutoModelForSequenceClassification.from_pretrained(bert).save_pretrained(tuned)
    bare = shutil.copytree(bert, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    for words, message in (
        ([bert, tmp_path / "torn.jsonl"], "torn.jsonl, line 2"),
        ([bert, tmp_path / "empty.jsonl"], "no text"),
        ([bert, tmp_path / "absent.txt"], "absent.txt"),
        ([bert, half, "--pairs", "a", "b"], "line 2: the field 'b' is empty"),
        ([bert, half, "--pairs", "a", "c"], "no field 'c'"),
        ([bert, half, "--pairs", "a", "A"], "Both texts"),
        ([bert, texts, "--window=49"], "at most 48"),
        ([bert, texts, "--window=3"], "no room"),
        ([bert, texts, "--out", texts], "one of the inputs"),
        ([bert, texts, "--out", tmp_path / "scores.csv"], "JSON Lines"),
        ([bert, texts, "--out", half], "not as blocktrain wrote it"),
        ([bert, texts, "--out", tmp_path], "not a file"),
        ([tuned, texts], "not a whole language model"),
        ([bare, texts], "tokenizer"),
        ([tmp_path / "absent", texts], "absent"),
        ([models("t5")[0], texts], "encoder-decoder"),
    ):
        assert command("score", "--out", out, *words) == 2
        error = capsys.readouterr().err
        assert message in error and "secret" not in error
    assert out.read_text() == "earlier" and not list(tmp_path.glob(".*.unfinished"))


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [4, 16, 48])
def test_a_causal_evaluation_of_text_predicts_every_token_once(models, tmp_path, capsys, monkeypatch, block_size):
    monkeypatch.setattr("pipeline.inference.trained_model.CPU_BATCH_TOKENS", 50)
    folder, model = models("gpt2")
    documents = [LONG, "1 2 3", LONG[:40]]
    file = write_lines(tmp_path / "text.jsonl", [{"text": text} for text in documents])
    (metrics,) = printed(capsys, "eval", folder, "--text", file, f"--data.block_size={block_size}", "--json")
    stream = torch.tensor([token for text in documents for token in (2, *ids_of(text), 3)])
    blocks = [stream[None, start : start + block_size] for start in range(0, len(stream) - 1, block_size - 1)]
    blocks = [block.index_fill(1, torch.tensor([0]), 2) for block in blocks]  # each opens with the tokenizer's BOS
    loss = sum(model(block, labels=block).loss.item() * (block.numel() - 1) for block in blocks)
    assert metrics["eval/tokens"] == len(stream) - 1
    assert metrics["eval/loss"] == pytest.approx(loss / (len(stream) - 1), abs=1e-4)
    assert metrics["eval/bits_per_byte"] == pytest.approx(loss / math.log(2) / len("".join(documents)), rel=1e-4)


@pytest.mark.parametrize("kind", ["bert", "t5", "bart"])
def test_any_model_evaluates_a_file_shorter_than_a_block(models, tmp_path, capsys, kind):
    (tmp_path / "text.txt").write_text("1 2 3 4 5 6 7 8")
    assert command("eval", models(kind)[0], f"--text={tmp_path / 'text.txt'}") == 0
    metrics = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert metrics["eval/tokens"] == str(len(ids_of("1 2 3 4 5 6 7 8")) + 3) and float(metrics["eval/loss"]) > 0


def test_unknown_tokens_are_counted(models, tmp_path, capsys):
    folder = shutil.copytree(models("bert")[0], tmp_path / "bert", ignore=shutil.ignore_patterns("tokenizer*"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    (tmp_path / "text.txt").write_text("a x b y\na b a b\n")
    assert [line["unknown_tokens"] for line in printed(capsys, "score", folder, tmp_path / "text.txt")] == [2, 0]
    assert (
        command("score", folder, tmp_path / "text.txt") == command("eval", folder, "--text", tmp_path / "text.txt") == 0
    )
    assert capsys.readouterr().err.count("2 of the 8 tokens (25.0%) are the unknown token") == 2


def test_an_export_has_its_runs_loss_after_the_corpus_has_grown(tmp_path, capsys):
    options = {"tokenizer": CORPUS / "tokenizer", "out": tmp_path / "corpus", "block_size": 32, "validation": 0.5}
    first, more = ([{"text": f"{n} {n * n} " * 9} for n in numbers] for numbers in (range(20), range(20, 40)))
    prepare(write_lines(tmp_path / "first.jsonl", first), **options)
    result = run(tmp_path / "run", train__steps=1, data__path=str(tmp_path / "corpus"), eval__max_blocks=100)
    prepare(write_lines(tmp_path / "more.jsonl", more), append=True, **options)
    assert printed(capsys, "eval", result.model, "--json") == [pytest.approx(result.metrics)]


def test_a_masked_evaluation_of_text_is_the_runs(tmp_path, capsys):
    result = run(tmp_path / "run", eval__mask_rate=0.4, eval__max_blocks=200)
    blocks = open_corpus(CORPUS).blocks("validation", 32)
    text = stock.tokenizer().decode([token for n in range(len(blocks)) for token in blocks[n][1:-1]])
    file = write_lines(tmp_path / "text.jsonl", [{"text": each} for each in text.split("</s>")])
    capsys.readouterr()
    assert command("eval", result.model, "--text", file, "--json") == 0
    out, err = capsys.readouterr()
    assert "Blocks of 32 tokens, with a mask rate of 0.4" in err
    assert json.loads(out)["eval/loss"] == pytest.approx(result.metrics["eval/loss"], rel=0.02)  # under other masks
    assert json.loads(out)["eval/tokens"] == pytest.approx(32 * len(blocks), abs=4)
