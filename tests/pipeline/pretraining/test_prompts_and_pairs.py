"""eval.prompts and eval.pairs, during a run."""

import html
import json
import re

import pytest
import torch

from blocktrain import UserError
from pipeline.config import ModelConfig
from pipeline.inference.trained_model import load_trained
from pipeline.monitor.prompts import NEW_TOKENS, Prompts
from tests.helpers import MODELS, column, history, load, results, run, same_weights, tiny
from tests.pipeline.engines.cases import BRIEF, ENGINES
from tests.pipeline.inference import stock
from tests.pipeline.monitor.support import wandb_records

pytestmark = pytest.mark.slow

MARKUP = "<img src=x> [MASK]"
DROPOUT = {"model__config": MODELS["bert"] | {"hidden_dropout_prob": 0.2}}


def completions(out):
    return [json.loads(line) for line in (out / "completions.jsonl").read_text().splitlines()]


def completed(folder, kind, texts):
    model = stock.saved(folder, kind)
    trained = load_trained(ModelConfig(name=str(folder)))
    with torch.no_grad():
        return model, Prompts(texts, trained.spec).completions(trained.model)


def test_gaps_get_the_stock_models_best_guesses(tmp_path):
    model, found = completed(tmp_path, "roberta", ["1 [MASK] 3 [MASK]"])
    ids = stock.tokenizer()("1<mask> 3<mask>", return_tensors="pt").input_ids
    best = model(ids).logits[ids == 4].softmax(-1).topk(5)
    lines = found["1 [MASK] 3 [MASK]"].split("\n")
    assert [re.findall(r"\(([\d.]+%)\)", line) for line in lines] == [[f"{p:.1%}" for p in row] for row in best.values]
    assert lines[0].startswith(stock.tokenizer().decode(best.indices[0, 0]).strip())


@pytest.mark.parametrize(("kind", "gap"), [("gpt2", ""), ("llama", ""), ("t5", "<extra_id_0>"), ("bart", "<mask>")])
def test_completions_are_those_of_greedy_generate(tmp_path, kind, gap):
    prompts = [text + " [MASK]" * bool(gap) for text in ("1 2", "10 11 12 13 14")]
    model, found = completed(tmp_path, kind, prompts)
    longest = len(stock.tokenizer().encode("10 11 12 13 14<mask>"))
    options = {"max_new_tokens": NEW_TOKENS + longest * (kind == "bart"), "forced_eos_token_id": None}
    for prompt in prompts:
        ids = stock.tokenizer()(prompt.replace(" [MASK]", gap), return_tensors="pt").input_ids
        ids = ids if gap else ids[:, :-1]
        generated = model.generate(ids, use_cache=False, **options)[0, 1 if gap else ids.shape[1] :]
        assert found[prompt] == stock.tokenizer().decode(generated)


class Crash:
    def on_step(self, view):
        assert view.step != 5


def test_training_is_the_same_and_each_evaluation_is_shown_once(tmp_path, alone):
    out = tmp_path / "run"
    plain = DROPOUT | {"eval__every": 2}
    settings = plain | {"eval__prompts": [MARKUP, "1 [MASK]"], "eval__pairs": [stock.write_pairs(tmp_path / "p.jsonl")]}
    with pytest.raises(UserError, match="Crash"):
        run(out, hooks=[Crash], **settings)
    model = run(out, **settings).load_model()
    assert same_weights(out, alone(**plain))
    assert all(
        theirs.items() <= ours.items() for ours, theirs in zip(results(out), results(alone(**plain)), strict=True)
    )
    assert not (alone(**plain) / "completions.jsonl").exists()

    assert column(out, "eval/pairs/accuracy")[-1] == stock.plain_accuracy(model, 32)
    assert column(out, "eval/pairs/tokens") == [sum(len(stock.ids_of(each)) for p in stock.PAIRS for each in p)] * 4
    assert [row["step"] for row in completions(out)] == [0, 0, 2, 2, 4, 4, 6, 6]
    page = (out / "report.html").read_text()
    assert "<img" not in page
    assert all(
        row["prompt"] in html.unescape(page) and row["completion"] in html.unescape(page) for row in completions(out)
    )


@pytest.mark.parametrize(("engine", "kind"), [("ddp", "bert"), ("fsdp", "bert"), ("fsdp", "t5"), ("zero3", "llama")])
def test_under_every_engine(pair, alone, tmp_path, engine, kind):
    settings = BRIEF | ENGINES[engine] | {"eval__every": 2}
    prompts = ["1 2" if kind == "llama" else "1 [MASK] 3"]
    pairs = [] if kind == "t5" else [stock.write_pairs(tmp_path / "pairs.jsonl")]
    result, _ = pair(run, tmp_path / "shown", kind, eval__prompts=prompts, eval__pairs=pairs, **settings)
    assert column(tmp_path / "shown") == pytest.approx(column(alone(kind, **BRIEF)), abs=1e-4)
    trained = load_trained(ModelConfig(name=str(result.model)))
    with torch.no_grad():
        expected = Prompts(prompts, trained.spec).completions(trained.model)
    assert completions(tmp_path / "shown")[2:] == [
        {"step": 4, "prompt": prompts[0], "completion": expected[prompts[0]]}
    ]
    if pairs:
        assert result.metrics["eval/pairs/accuracy"] == stock.plain_accuracy(trained.model, 32)


def test_completions_reach_both_trackers_as_text(tmp_path, capsys, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    out = tmp_path / "run"
    run(out, train__steps=2, eval__prompts=[MARKUP], log__trackers=["wandb", "tensorboard"], log__offline=True)
    assert "failed" not in capsys.readouterr().err and len(wandb_records(out)) == 1
    expected = [list(row.values()) for row in completions(out)]
    tables = [json.loads(file.read_text()) for file in out.glob("wandb/offline-run-*/files/media/table/*")]
    assert sorted(row for table in tables for row in table["data"]) == expected
    texts = events.EventAccumulator(str(out / "tensorboard")).Reload().Tensors("completions/1/text_summary")
    assert [(each.step, each.tensor_proto.string_val[0].decode()) for each in texts] == [
        (step, f"    {prompt}\n    → {completion}") for step, prompt, completion in expected
    ]


def test_pairs_can_pick_the_best_checkpoint(tmp_path):
    file = stock.write_lines(tmp_path / "own.jsonl", [{"a": good, "b": bad} for good, bad in stock.PAIRS])
    pairs = [{"path": file, "good": "a", "bad": "b", "name": "counting"}]
    run(tmp_path / "run", "gpt2", eval__pairs=pairs, eval__every=2, eval__best_metric="eval/counting/accuracy")
    state = json.loads((tmp_path / "run" / "checkpoints" / "step-00000006" / "state.json").read_text())
    assert state["best"]["value"] == max(column(tmp_path / "run", "eval/counting/accuracy")[1:])
    assert history(tmp_path / "run")[0]["eval/accuracy"] == history(tmp_path / "run")[0]["eval/corpus-v1/accuracy"]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bert", {"eval__prompts": ["1 [MASK]", "1 2"]}, r"prompt 2 has no \[MASK\]"),
        ("gpt2", {"eval__prompts": ["1 [MASK]"]}, "causal model cannot fill"),
        ("gpt2", {"eval__prompts": ["1 " * 40]}, "from 1 to 31"),
        ("gpt2", {"eval__prompts": ["\ud800"]}, "surrogate"),
        ("t5", {"eval__pairs": ["pairs.jsonl"]}, "masked or a causal"),
        ("bert", {"eval__pairs": ["pairs.jsonl", "pairs.jsonl"]}, "name of its own"),
        ("bert", {"eval__pairs": [{"path": "pairs.jsonl", "good": "fine"}]}, "line 1: the record has no field 'fine'"),
        ("bert", {"eval__pairs": [{"name": "blimp"}]}, "has no 'path'"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path, monkeypatch, kind, settings, message):
    monkeypatch.chdir(tmp_path)
    stock.write_pairs(tmp_path / "pairs.jsonl")
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", kind, **settings)
    assert not (tmp_path / "run").exists()


def test_a_prompt_stays_text_whatever_it_looks_like(tmp_path):
    prompts = ["[MASK]", "a: b", "1e3", "null", "${HOME}", "", " two\nlines ", "- x"]
    assert load(tiny(tmp_path, eval__prompts=prompts)).eval.prompts == prompts
