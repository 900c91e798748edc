import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from blocktrain import UserError
from data_prep import open_corpus
from pipeline.engines import Engine
from pipeline.model.build import build_model
from pipeline.model.cost import FlopCount
from pipeline.model.scorer import Scorer
from pipeline.monitor import pace
from pipeline.pretraining.task import pretraining_task
from tests.helpers import (
    CORPUS,
    StopAt,
    column,
    command,
    flags,
    history,
    load,
    results,
    run,
    same_weights,
    tiny,
    weights,
)


def test_built_in_metrics_agree_with_the_exported_model(tmp_path):
    run(tmp_path, "llama", eval__max_blocks=100, train__micro_batch_size=3)
    last, corpus = history(tmp_path)[-1], open_corpus(CORPUS)
    blocks = torch.tensor([block.tolist() for block in corpus.blocks("validation", 32)])
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(blocks, labels=blocks)
    loss, targets = output.loss.item(), blocks[:, 1:]
    texts = corpus.load_tokenizer().batch_decode(targets, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    expected = {
        "eval/loss": loss,
        "eval/perplexity": math.exp(loss),
        "eval/accuracy": (output.logits[:, :-1].argmax(-1) == targets).float().mean().item(),
        "eval/bits_per_byte": loss * targets.numel() / math.log(2) / len("".join(texts).encode()),
        "eval/tokens": blocks.numel(),
        "train/perplexity": math.exp(last["train/loss"]),
        "train/weight_norm": torch.cat([each.flatten() for each in weights(tmp_path).values()]).norm().item(),
        "train/tokens": 6 * 8 * 32,
        "train/epochs": 6 * 8 / 484,
        "perf/eta_s": 0,
    }
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert all(last[f"perf/{key}"] > 0 for key in ("tokens_per_s", "mfu", "peak_memory_gb", "data_share", "eval_share"))


def test_pace_divides_the_time_and_carries_it_over_a_restart(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    first = pace.Pace(peak_rate=100)
    for work, spent in [(50, {}), (3, {"data": 1}), (3, {"data": 1, "eval": 30, "save": 12})]:
        now[0] += work
        for activity, seconds in spent.items():
            with first.timing(activity):
                now[0] += seconds
        first.end_step(tokens=40, flops=200)
    shares = {"data_share": 0.02, "eval_share": 0.3, "save_share": 0.12, "startup_share": 0.5}
    expected = {"tokens_per_s": 10, "mfu": 0.5, "eta_s": 100, "elapsed_s": 100} | shares
    row = first.row(steps_left=4)
    assert row == {f"perf/{key}": value for key, value in expected.items()}
    second = pace.Pace(peak_rate=100)
    second.carry_on(row)
    assert second.seconds == pytest.approx(first.seconds)


def test_a_suspended_process_does_not_expect_the_pause_again(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    timed = pace.Pace(peak_rate=100)
    for work in [2] * 8 + [3600, 2]:
        now[0] += work
        timed.end_step(tokens=40, flops=200)
    row = timed.row(steps_left=10)
    assert (row["perf/eta_s"], row["perf/elapsed_s"]) == (20, 3618)


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5"])
def test_flops_match_torchs_counter(tmp_path, name):
    task = pretraining_task(load(tiny(tmp_path, name, model__attention="eager")))
    model, ids = build_model(task.model)[0], torch.full((2, 32), 9)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    masked_out = 0 if name == "bert" else 12 * 32 * 2 * 2 * 32 * 32 / 2  # eager attention computes what it then masks
    flops = FlopCount.of(model, task.model.family)
    assert flops(2, 64, 64) == pytest.approx(counter.get_total_flops() - masked_out, rel=1e-3)
    if name == "bert":
        head = 6 * (32 * 32 + 32 * 512)
        last_layer = 6 * (2 * 32 * 32 + 2 * 32 * 64)
        assert flops(2, 64, 64) - flops(2, 64, 10) == 54 * (head + last_layer)


def test_idle_experts_and_positions_outside_a_window_do_not_count(tmp_path):
    def count(name, **config):
        settings = tiny(tmp_path, name) | {f"model.config.{key}": value for key, value in config.items()}
        task = pretraining_task(load(settings))
        return FlopCount.of(build_model(task.model)[0], task.model.family)

    assert count("mixtral").per_token - count("mixtral", num_experts_per_tok=1).per_token == 2 * 3 * 32 * 64
    assert count("modernbert", local_attention=64)(1, 32, 5) - count("modernbert")(1, 32, 5) == 12 * 32 * 32 * 24


CARDS = {
    "NVIDIA B200": 2250,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L40": 181,
    "NVIDIA L4": 121,
    "NVIDIA A40": 150,
    "NVIDIA A10": 125,
    "NVIDIA A10G": 70,
    "Tesla V100-SXM2-16GB": 125,
    "Tesla V100-PCIE-32GB": 112,
    "Tesla T4": 65,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA GeForce RTX 3090": 71,
    "AMD Instinct MI300X": 1307,
}


def test_a_card_with_a_like_name_gets_no_listed_peak():
    others = ["NVIDIA GB200", "NVIDIA H20", "NVIDIA RTX A4000", "NVIDIA RTX A1000", "NVIDIA A10M", "NVIDIA T400"]
    variants = ["Tesla V100S-PCIE-32GB", "Tesla V100-FHHL-16GB", "GeForce RTX 4090 Laptop GPU", "GeForce RTX 3090 Ti"]
    shares = ["NVIDIA A10-4Q", "GRID A100-20C", "NVIDIA L40S-12Q", "GRID T4-8Q", "NVIDIA H100-20C"]
    assert [name for name in others + variants + shares if pace.listed_rate(name, "bf16")] == []


@pytest.mark.parametrize(("name", "teraflops"), CARDS.items())
def test_listed_peaks(name, teraflops):
    assert pace.listed_rate(name, "bf16") == teraflops * 1e12
    assert pace.listed_rate(name, "fp32") is pace.listed_rate(f"{name} MIG 1g.10gb", "bf16") is None


def test_only_logged_steps_pay_and_predictions_only_when_asked(tmp_path, monkeypatch):
    calls = []
    for owner, name in [(Engine, "weight_norm"), (Scorer, "target_logits")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real, name=name: calls.append(name) or real(*given))

    def metric(view):
        return {"hits": (view.predictions == view.targets).sum() + 0 * view.losses.sum()} if view.step == 4 else {}

    run(tmp_path, log__every=4, log__metrics=[metric])
    assert column(tmp_path, "step") == [0, 1, 4, 6]
    assert sorted(calls) == ["target_logits", *["weight_norm"] * 3]
    assert len(column(tmp_path, "hits")) == 1


@pytest.mark.slow
def test_user_code_cannot_disturb_training(tmp_path):
    def meddle(view):
        torch.manual_seed(7)
        view.batch["input_ids"].zero_()
        return {"own": view.model(**view.batch).loss}

    class Meddle:
        def on_step(self, view):
            view.model.eval()(torch.randint(9, (1, 5)))

    dropout = {"model__config__hidden_dropout_prob": 0.3, "eval__every": 2}
    run(tmp_path / "plain", **dropout)
    run(tmp_path / "meddled", log__metrics=[meddle], hooks=[Meddle], **dropout)
    assert same_weights(tmp_path / "plain", tmp_path / "meddled")
    assert len(column(tmp_path / "meddled", "own")) == 6


def from_predictions(view):
    assert (view.batch["labels"] != -100).any(dim=1).all(), "a filler row"
    first_ids = view.batch["input_ids"][:, 1]
    return {"eval/mean": view.losses.mean(), "ids": (first_ids.sum(), len(first_ids))}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_evaluation_metrics_do_not_depend_on_the_batch_size(tmp_path, capsys, name):
    found = []
    for size in (5, 8):
        settings = tiny(tmp_path, name, train__micro_batch_size=size, train__batch_size=size)
        assert command("eval", "--json", *flags(settings), f"--eval.metrics={__file__}:from_predictions") == 0
        found.append(json.loads(capsys.readouterr().out))
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert found[0]["eval/mean"] == pytest.approx(found[0]["eval/loss"], rel=1e-5)


def test_each_validation_set_has_its_own_keys(tmp_path):
    metrics = run(tmp_path, eval__sets={"old": str(CORPUS)}, eval__metrics=[from_predictions]).metrics
    for key, own in [("eval/loss", "loss"), ("eval/mean", "mean"), ("ids", "ids")]:
        assert metrics[key] == metrics[f"eval/old/{own}"] == metrics[f"eval/corpus-v1/{own}"]


@pytest.mark.slow
def test_history_is_the_same_after_a_resume(tmp_path):
    settings = {"log__every": 3, "eval__every": 4, "log__metrics": [lambda view: {"own": view.losses.mean()}]}
    run(tmp_path / "whole", "llama", **settings)
    run(tmp_path / "broken", "llama", hooks=[StopAt(4)], **settings)
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/loss": 1}\n7\n{"step": 6, "tra')
    run(tmp_path / "broken", "llama", **settings)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    assert (elapsed := column(tmp_path / "broken", "perf/elapsed_s")) == sorted(elapsed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"own.py:metric failed \(.*own.py, line 2\): ZeroDivisionError"),
        ("3.0", "own.py:metric must return a dict"),
        ("{'x': '3'}", "own.py:metric gives a str for 'x'"),
        ("{'x': view.targets}", r"own.py:metric gives a Tensor of shape \(\d+,\) for 'x'"),
        ("{'train/loss': 1}", "'train/loss', which is taken"),
        ("{'step': 1}", "'step', which is taken"),
    ],
)
def test_a_faulty_metric_is_named_in_the_first_step(tmp_path, body, message):
    (tmp_path / "own.py").write_text(f"def metric(view):\n    return {body}\n")
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", log__every=5, log__metrics=[f"{tmp_path}/own.py:metric"])
    assert column(tmp_path / "run", "step") == [0]


def test_a_metric_added_on_resume_is_tried_at_once(tmp_path):
    run(tmp_path, log__every=5, hooks=[StopAt(2)])
    with pytest.raises(UserError, match="KeyError: 3"):
        run(tmp_path, log__every=5, log__metrics=[lambda view: {}[view.step]])


def test_a_value_that_is_not_finite_is_null(tmp_path):
    run(tmp_path, train__steps=1, log__metrics=[lambda view: {"a": math.inf, "b": (1, 0)}])
    assert column(tmp_path, "a") == column(tmp_path, "b") == [None]
