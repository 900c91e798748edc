import json
import math
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from data_prep import UserError, open_corpus, prepare, train_tokenizer
from pipeline.model.fast.fused_loss import LogitTransform
from pipeline.pretraining.task import pretraining_task
from tests.helpers import CORPUS, ENCODER, MODELS, StopAt, column, command, files, flags, load, run, tiny, weights

TOKENIZER = open_corpus(CORPUS).load_tokenizer()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run(tmp_path_factory.mktemp("base"), "roberta").model


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(f"Note {number}: the thrombosis was treated with heparin." for number in range(300)))
    return path


def continuing(folder, **settings):
    return {"model__type": None, "model__config": {}, "model__name": str(folder)} | settings


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_new_model_takes_its_sizes_from_the_corpus_and_exports_as_stock(tmp_path, model):
    result = run(tmp_path, model, train__steps=2)
    config = AutoConfig.from_pretrained(result.model)
    assert (config.vocab_size, config.pad_token_id) == (len(TOKENIZER), TOKENIZER.pad_token_id)
    assert all(number < len(TOKENIZER) for key, number in config.to_dict().items() if "token_id" in key and number)
    if model != "t5":
        assert config.max_position_embeddings == 32 + (TOKENIZER.pad_token_id + 1 if model == "roberta" else 0)
    assert column(tmp_path, "eval/loss")[0] == pytest.approx(math.log(len(TOKENIZER)), abs=0.25)

    stock, report = getattr(transformers, config.architectures[0]).from_pretrained(
        result.model, output_loading_info=True
    )
    assert not any(report.values())
    assert (stock.get_input_embeddings().weight is stock.get_output_embeddings().weight) == config.tie_word_embeddings
    rows = pretraining_task(load(tiny(tmp_path, model))).validation[0].rows
    batch = {name: torch.from_numpy(array) for name, array in rows.arrays(range(len(rows))).items()}
    assert stock(**batch).loss.item() == pytest.approx(result.metrics["eval/loss"], abs=1e-5)
    assert AutoTokenizer.from_pretrained(result.model).get_vocab() == TOKENIZER.get_vocab()


@pytest.mark.slow
@pytest.mark.parametrize("unscaled", [False, True])
def test_a_full_width_t5_starts_near_the_uniform_loss(tmp_path, unscaled):
    shape = {"num_layers": 1, "dropout_rate": 0.0} | ({"tie_word_embeddings": False} if unscaled else {})
    run(tmp_path, "t5", model__config=shape, train__steps=1)
    assert column(tmp_path, "eval/loss")[0] == pytest.approx(math.log(len(TOKENIZER)), abs=0.5)


def test_a_causal_bert_cannot_see_ahead(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(run(tmp_path, "bert", objective__name="causal").model)
    first, second = model(torch.tensor([[200, 201, 202], [200, 201, 300]])).logits
    assert torch.allclose(first[:2], second[:2], atol=1e-7) and not torch.allclose(first[2], second[2])


@pytest.mark.slow
def test_continuing_starts_from_the_weights_and_from_scratch_does_not(tmp_path, base):
    for name, scratch in (("continued", False), ("scratch", True)):
        run(tmp_path / name, **continuing(base, model__from_scratch=scratch))
    trained = column(base.parent, "eval/loss")[-1]
    assert column(tmp_path / "continued", "eval/loss")[0] == pytest.approx(trained, abs=1e-6)
    assert column(tmp_path / "scratch", "eval/loss")[0] > trained + 0.05


def test_continuing_from_bf16_moves_the_norm_weights(tmp_path, base):
    shutil.copytree(base, tmp_path / "bf16")
    (start := AutoModelForMaskedLM.from_pretrained(base).bfloat16()).save_pretrained(tmp_path / "bf16")
    model = run(tmp_path / "run", **continuing(tmp_path / "bf16", optim__lr=1e-5)).model
    norm = AutoModelForMaskedLM.from_pretrained(model).lm_head.layer_norm.weight
    assert norm.dtype == torch.float32 and (norm != start.lm_head.layer_norm.weight).all()


def test_added_tokens_start_as_the_mean_of_their_pieces(tmp_path, base, text):
    grown = AutoTokenizer.from_pretrained(base)
    grown.add_tokens(["thrombosis"])
    grown.save_pretrained(tmp_path / "tokenizer")
    prepare(text, tokenizer=tmp_path / "tokenizer", out=tmp_path / "corpus", validation=0)
    run(tmp_path / "run", **continuing(base, data__path=str(tmp_path / "corpus"), optim__lr=0))
    old, new = (weights(out)["roberta.embeddings.word_embeddings.weight"] for out in (base.parent, tmp_path / "run"))
    assert len(new) == len(old) + 1 and torch.equal(new[:-1], old)
    assert torch.allclose(new[-1], old[TOKENIZER.encode("thrombosis", add_special_tokens=False)].mean(dim=0))


def test_embeddings_never_shrink(tmp_path):
    roomy = run(tmp_path / "a", model__config=MODELS["bert"] | {"vocab_size": 1000}).model
    assert AutoConfig.from_pretrained(run(tmp_path / "b", **continuing(roomy)).model).vocab_size == 1000


def test_a_missing_head_is_warned_of(tmp_path, base, capsys):
    shutil.copytree(base, tmp_path / "trunk")
    AutoModel.from_pretrained(base).save_pretrained(tmp_path / "trunk")
    run(tmp_path / "run", **continuing(tmp_path / "trunk"))
    assert "has no language-model head" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fast_head_that_disagrees_is_turned_off_or_refused(tmp_path, monkeypatch, capsys):
    run(tmp_path / "right", "gemma2")
    assert "fast head on" in capsys.readouterr().err
    monkeypatch.setattr(LogitTransform, "of", lambda _: LogitTransform())  # as for a head that we know nothing of
    run(tmp_path / "auto", "gemma2")
    assert "train.fast_head is off: its results differ" in capsys.readouterr().err
    assert column(tmp_path / "auto") == pytest.approx(column(tmp_path / "right"), abs=1e-5)
    with pytest.raises(UserError, match=r"train\.fast_head cannot be used"):
        run(
            tmp_path / "asked",
            "gemma2",
            train__fast_head=True,
            model__config=MODELS["gemma2"] | {"final_logit_softcapping": 30.0},
        )


@pytest.mark.slow
def test_compile_auto_skips_short_runs_and_a_missing_compiler_is_named(tmp_path, monkeypatch, capsys):
    run(tmp_path / "short", train__compile="auto")
    assert "compile off" in capsys.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"no C\+\+ compiler"):
        run(tmp_path / "asked", train__compile=True)
    monkeypatch.setattr("pipeline.training.speedups.COMPILE_REPAYS_AFTER_S", 0)
    assert run(tmp_path / "long", train__compile="auto").finished
    assert "train.compile is off: no C++ compiler" in capsys.readouterr().err


@pytest.mark.slow
def test_a_compiler_that_is_there_but_broken_turns_auto_off(tmp_path, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("Python.h: No such file or directory")

    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", broken)
    monkeypatch.setattr("pipeline.training.speedups.COMPILE_REPAYS_AFTER_S", 0)
    assert run(tmp_path, train__compile="auto", train__steps=1).finished
    assert "train.compile is off: it could not be checked" in capsys.readouterr().err


@pytest.mark.slow
def test_compile_loss_leaves_the_blocks_alone_and_cuda_graphs_need_cuda(tmp_path, monkeypatch, capsys):
    graphs = []
    monkeypatch.setattr("pipeline.model.scorer.COMPILE_BACKEND", lambda graph, _: graphs.append(graph.code) or graph)
    run(tmp_path / "loss", train__compile="loss", train__steps=2)
    assert "compile loss" in capsys.readouterr().err
    assert any("amax" in code for code in graphs) and not any("attention" in code for code in graphs)
    run(tmp_path / "eager", train__steps=2)
    assert column(tmp_path / "loss") == pytest.approx(column(tmp_path / "eager"), abs=1e-5)
    with pytest.raises(UserError, match="cuda_graphs needs a CUDA device"):
        run(tmp_path / "graphs", train__compile="cuda_graphs")


@pytest.mark.slow
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, base, text, capsys):
    train_tokenizer(text, out=tmp_path / "other", vocab_size=400)
    foreign = prepare(text, tokenizer=tmp_path / "other", out=tmp_path / "foreign", validation=0).path
    shutil.copytree(CORPUS, tmp_path / "unfinished")
    (tmp_path / "unfinished" / "manifest.json").unlink()
    cases = [
        ({"data__path": str(tmp_path / "nowhere")}, "nowhere"),
        ({"data__path": None}, "Set data.path"),
        ({"data__path": str(tmp_path / "unfinished")}, "unfinished"),
        ({"data__block_size": 10**6}, "under one block"),
        ({"model__type": "modernbret"}, "Did you mean 'modernbert'"),
        ({"model__type": "vit", "model__config": {}}, "no language-model head"),
        ({"model__config": {"num_hiden_layers": 1}}, "Did you mean 'num_hidden_layers'"),
        ({"model__config": {"hidden_size": "wide"}}, "hidden_size"),
        ({"model__config": {"hidden_size": 31}}, "Cannot build"),
        ({"model__config": {"vocab_size": 10}}, "under the corpus's"),
        ({"model__type": "gemma3", "model__config": {}}, "gemma3_text"),
        ({"model__type": "qwen3", "model__config": {"num_attention_heads": 2}}, "num_key_value_heads (32)"),
        ({"model__type": "bert-generation", "model__config": ENCODER}, "sees the tokens"),
        ({"objective__name": "span"}, "cannot learn the span objective"),
        ({"model__attention": "flash_attention_2"}, "Cannot build"),
        (
            {"model__type": "distilbert", "model__config": MODELS["distilbert"] | {"max_position_embeddings": 16}},
            "at most 16",
        ),
        (
            {"model__type": "mixtral", "model__config": MODELS["mixtral"], "data__isolate_documents": True},
            "isolate_documents",
        ),
        ({"data__path": None, "data__sources": [str(CORPUS), str(foreign)]}, "different tokenizers"),
        (continuing(tmp_path / "no" / "model"), "Cannot find model.name"),
        (continuing(base, data__block_size=33), "at most 32"),
        (continuing(base, data__path=str(foreign)), "another tokenizer"),
        (continuing(base, model__config={"intermediate_size": 8}), "another shape"),
        ({"out": str(foreign)}, "is not a run folder"),
        ({"out": str(text)}, "is a file"),
    ]
    before = files(tmp_path)
    capsys.readouterr()
    for settings, cause in cases:
        assert command(*flags(tiny(**{"out": tmp_path / "out"} | settings))) == 2, settings
        *notices, message = capsys.readouterr().err.splitlines()
        assert message.startswith("error: ") and cause in message, message
        assert not any(line.startswith(("error", "step")) for line in notices)
    assert files(tmp_path) == before and not (tmp_path / "out").exists()


def test_evaluation_depends_on_neither_run_nor_batch_and_eval_repeats_it(tmp_path, base, capsys):
    expected, before = column(base.parent, "eval/loss")[-1], files(base.parent)
    other = continuing(base, seed=5, train__batch_size=5, objective__mask_rate=0.4, objective__whole_word=True)
    for config in (tiny(base.parent, "roberta"), tiny(tmp_path / "none", **other)):
        capsys.readouterr()
        assert command("eval", *flags(config), "--json") == 0
        assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert files(base.parent) == before and not (tmp_path / "none").exists()


def test_eval_knows_its_run_however_the_base_model_is_spelt(tmp_path, base, capsys):
    expected = run(tmp_path, **continuing(base)).metrics["eval/loss"]
    capsys.readouterr()
    assert command("eval", *flags(tiny(tmp_path, **continuing(f"{base}/"))), "--json") == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(expected, abs=1e-5)
    assert command("eval", *flags(tiny(tmp_path, **continuing(base, objective__name="causal")))) == 2


def test_end_of_text_is_trained_when_it_is_also_the_padding_token(tmp_path, text):
    tokenizer = AutoTokenizer.from_pretrained(CORPUS / "tokenizer", pad_token=TOKENIZER.eos_token)
    corpus = prepare(text, tokenizer=tokenizer, out=tmp_path / "corpus", validation=0)
    run(tmp_path / "run", "llama", data__path=str(corpus.path))
    assert weights(tmp_path / "run")["model.embed_tokens.weight"][tokenizer.eos_token_id].norm() > 0.05


def test_odd_but_harmless_config_entries_do_not_stop_a_resume(tmp_path, base):
    folder = shutil.copytree(base, tmp_path / "base")
    config = json.loads((folder / "config.json").read_text()) | {"_attn_implementation_autoset": True}
    (folder / "config.json").write_text(json.dumps(config))
    settings = continuing(folder, model__config={"id2label": {0: "a", 1: "b"}})
    run(tmp_path / "run", hooks=[StopAt(2)], **settings)
    assert run(tmp_path / "run", **settings).finished


OWN_CODE = """
from transformers import BertConfig
class OwnConfig(BertConfig):
    model_type = "own"
"""
OWN_MODEL = """
from transformers import BertForMaskedLM
from .configuration_own import OwnConfig
class OwnModel(BertForMaskedLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_model_with_its_own_code_needs_trust_and_then_resumes_and_exports(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = run(tmp_path / "base").model
    (folder / "configuration_own.py").write_text(OWN_CODE)
    (folder / "modeling_own.py").write_text(OWN_MODEL)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForMaskedLM": "modeling_own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="trust_remote_code"):
        run(tmp_path / "run", **continuing(folder))
    run(tmp_path / "run", hooks=[StopAt(2)], **continuing(folder, model__trust_remote_code=True))
    model = run(tmp_path / "run", **continuing(folder, model__trust_remote_code=True)).model
    assert type(AutoModelForMaskedLM.from_pretrained(model, trust_remote_code=True)).__name__ == "OwnModel"
