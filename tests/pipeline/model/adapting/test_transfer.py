"""model.vocabulary=transfer"""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers as tf

from blocktrain import pretrain
from data_prep import UserError, train_tokenizer
from pipeline.model.adapting.spelling import spelling_of
from pipeline.model.adapting.transfer import RARER, Matching
from tests.helpers import StopAt, column, command, flags, run, same_weights, tiny
from tests.pipeline.model.adapting import TEXTS, TOKENIZER, built, continuing, corpus_of, logits, shuffled, stock

pytestmark = pytest.mark.slow

TRANSFER = {"model__vocabulary": "transfer"}
STILL = {"optim__lr": 0, "train__steps": 1}
PUBLISHED = {
    "uncased": "distilbert/distilbert-base-uncased",
    "cased": "google-bert/bert-base-cased",
    "bytes": "FacebookAI/roberta-base",
    "pieces": "google-t5/t5-small",
}


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    """The same texts with the model's tokenizer and with its ids shuffled, and the new id of each old one."""
    folder = tmp_path_factory.mktemp("reordered")
    tokenizer, order = shuffled()
    return corpus_of(TOKENIZER, folder / "same"), corpus_of(tokenizer, folder / "other"), torch.tensor(order)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A tokenizer with a smaller WordPiece vocabulary."""
    folder = tmp_path_factory.mktemp("foreign")
    train_tokenizer(TEXTS, out=folder / "tokenizer", kind="wordpiece", vocab_size=300)
    return tf.AutoTokenizer.from_pretrained(folder / "tokenizer")


@cache
def published(kind):
    return tf.AutoTokenizer.from_pretrained(PUBLISHED[kind])


def unchanged(model):
    return model


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "modernbert", "gpt2", "llama", "t5", "bart"])
def test_the_same_vocabulary_in_another_order_changes_nothing(tmp_path, kind, capsys):
    tokenizer, order = shuffled()
    order = torch.tensor(order)
    before = stock(kind, tmp_path)
    after, origin = built(tmp_path, tokenizer, vocabulary="transfer")
    assert f"{len(order)} keep their embeddings, 0 start from their old pieces" in capsys.readouterr().err
    ids = torch.tensor([[*TOKENIZER.encode(TEXTS[0])[:30], TOKENIZER.mask_token_id, TOKENIZER.pad_token_id]])
    assert torch.allclose(logits(after, order[ids])[..., order], logits(before, ids), atol=1e-4)
    for part in ["config", "generation_config"] if before.can_generate() else ["config"]:
        old, new = getattr(before, part), getattr(after, part)
        numbered = {key: value for key, value in vars(old).items() if key.endswith("_token_id") and value is not None}
        assert numbered and {key: getattr(new, key) for key in numbered} == {k: order[v] for k, v in numbered.items()}
    assert origin.tokenizer.encode(TEXTS[1]) == order[TOKENIZER.encode(TEXTS[1])].tolist()


def test_a_model_learns_the_same_with_its_ids_in_another_order(tmp_path, reordered):
    same, other, order = reordered
    stock("t5", tmp_path / "start")
    settings = continuing(tmp_path / "start", train__steps=2)
    before = run(tmp_path / "same", data__path=same, **settings).load_model()
    result = run(tmp_path / "other", data__path=other, **settings, **TRANSFER)
    assert column(tmp_path / "other", "eval/loss")[0] == pytest.approx(column(tmp_path / "same", "eval/loss")[0])
    ids = torch.tensor([TOKENIZER.encode(TEXTS[0])[:30]])
    assert torch.allclose(logits(result.load_model(), order[ids])[..., order], logits(before, ids), atol=1e-4)
    assert tf.AutoTokenizer.from_pretrained(result.model).encode(TEXTS[1]) == order[TOKENIZER.encode(TEXTS[1])].tolist()


def test_isolated_documents_count_from_robertas_new_padding_id(tmp_path, reordered):
    same, other, _ = reordered
    stock("roberta", tmp_path / "start", is_decoder=True)
    settings = continuing(tmp_path / "start", data__isolate_documents=True, objective__name="causal", **STILL)
    expected = run(tmp_path / "same", data__path=same, **settings).metrics["eval/loss"]
    assert run(tmp_path / "other", data__path=other, **settings, **TRANSFER).metrics["eval/loss"] == pytest.approx(
        expected
    )


def test_a_new_token_starts_from_its_pieces_in_embeddings_head_and_bias(tmp_path, foreign):
    before = stock("bert", tmp_path / "start", tie_word_embeddings=False)
    tokenizer = foreign
    after, _ = built(tmp_path / "start", tokenizer, vocabulary="transfer")
    assert after.config.vocab_size == len(tokenizer) < len(TOKENIZER)

    counts = set()
    for token, number in tokenizer.get_vocab().items():
        if token.isalpha() or (token.startswith("##") and token[2:].isalpha()):
            pieces = TOKENIZER.encode(token[2:] if "#" in token else f" {token}", add_special_tokens=False)
            counts.add(len(pieces))
            for part in ("get_input_embeddings", "get_output_embeddings"):
                expected = getattr(before, part)().weight[pieces].mean(dim=0)
                assert torch.allclose(getattr(after, part)().weight[number], expected, atol=1e-6), token
            bias = before.get_output_embeddings().bias[pieces].mean() - RARER * (len(pieces) > 1)
            assert torch.allclose(after.get_output_embeddings().bias[number], bias, atol=1e-6)
    assert counts >= {1, 2, 3}
    for role in ("cls", "sep", "mask", "pad", "unk"):
        old, new = (getattr(each, f"{role}_token_id") for each in (TOKENIZER, tokenizer))
        assert torch.equal(after.get_input_embeddings().weight[new], before.get_input_embeddings().weight[old])


@pytest.mark.parametrize("way", ["stock", "transformed object"])
def test_a_run_with_a_new_vocabulary_and_length_resumes_exactly(tmp_path, reordered, way):
    start = tmp_path / "start"
    stock("roberta", start)
    settings = continuing(start, data__path=reordered[1], model__positions=48, data__block_size=48, **TRANSFER)
    settings |= {"train__steps": 3, "model__transform": None if way == "stock" else unchanged}
    given = {}
    if way != "stock":
        settings["model__name"] = None
        given = {"model": tf.AutoModelForMaskedLM.from_pretrained(start)}
    pretrain(tiny(tmp_path / "whole", **settings), **given)
    pretrain(tiny(tmp_path / "parts", hooks=[StopAt(2)], **settings), **given)
    shutil.rmtree(start)
    result = pretrain(tiny(tmp_path / "parts", **settings), **given)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    ids = tf.AutoTokenizer.from_pretrained(result.model)(TEXTS[0], truncation=True, return_tensors="pt").input_ids
    exported = tf.AutoModelForMaskedLM.from_pretrained(result.model)
    assert ids.shape[1] == 48 and torch.equal(logits(exported, ids), logits(result.load_model(), ids))


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_the_tokens_of_an_extended_tokenizer_start_from_the_right_pieces(tmp_path, kind):
    train_tokenizer(TEXTS, out=tmp_path / "own", kind=kind, style="encoder", vocab_size=400)
    own = tf.AutoTokenizer.from_pretrained(tmp_path / "own")
    before = stock("bert", tmp_path / "start", own).get_input_embeddings().weight
    texts = [f"{text} heparin and preheparin" for text in TEXTS]
    train_tokenizer(texts, out=tmp_path / "extended", extend=tmp_path / "start", add=40)
    extended = tf.AutoTokenizer.from_pretrained(tmp_path / "extended")
    after, transferred = (
        built(tmp_path / "start", extended, vocabulary=vocabulary)[0].get_input_embeddings().weight
        for vocabulary in ("same", "transfer")
    )
    assert torch.equal(after[: len(own)], before)
    torch.testing.assert_close(transferred, after)
    added = extended.convert_ids_to_tokens(range(len(own), len(extended)))
    assert len(added) > 3
    for number, token in enumerate(added, len(own)):
        # The old model cuts the new token as it is spelt. WordPiece takes a word's later pieces only after a first.
        pieces = [piece.id for piece in own.backend_tokenizer.model.tokenize(token.replace("##", "."))]
        expected = before[pieces[token.startswith("##") :]].mean(dim=0)
        assert torch.allclose(after[number], expected, atol=1e-6), token


def test_generation_settings_and_the_chat_template_follow_or_are_named(tmp_path, reordered, foreign, capsys):
    _, other, order = reordered
    start = tmp_path / "start"
    stock("llama", start)
    eos = TOKENIZER.eos_token_id
    generation = {"eos_token_id": [eos, 7], "suppress_tokens": [200], "bad_words_ids": [[201]], "max_new_tokens": 9}
    (start / "generation_config.json").write_text(json.dumps(generation))
    (start / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    export = run(tmp_path / "other", **continuing(start, data__path=other, **TRANSFER, **STILL)).model
    after = tf.GenerationConfig.from_pretrained(export)
    assert (after.eos_token_id, after.suppress_tokens) == (order[[eos, 7]].tolist(), [order[200]])
    assert (after.bad_words_ids, after.max_new_tokens) == (None, 9)
    assert "bad_words_ids is spelt in the old tokens" in capsys.readouterr().err
    assert tf.AutoTokenizer.from_pretrained(export).chat_template.startswith("<s>")

    assert built(start, foreign, vocabulary="transfer")[1].tokenizer.chat_template is None
    assert "lacks <s>, so the export is without the chat template" in capsys.readouterr().err


def test_what_cannot_be_transferred_is_refused(tmp_path, reordered):
    other = reordered[1]
    stock("bert", tmp_path / "bert")
    stock("bert").save_pretrained(tmp_path / "bare")
    stock("mpnet", tmp_path / "mpnet")
    cases = [
        (continuing(tmp_path / "bert"), "set model.vocabulary=transfer"),
        (TRANSFER, "is for a continued model"),
        (continuing(tmp_path / "bert", model__from_scratch=True, **TRANSFER), "is for a continued model"),
        (continuing(tmp_path / "bare", **TRANSFER), "needs the model's own tokenizer"),
        (
            continuing(tmp_path / "bert", model__config={"pad_token_id": 3}, **TRANSFER),
            "pad_token_id follows the corpus",
        ),
        (continuing(tmp_path / "mpnet", **TRANSFER), "takes the id 1 for padding"),
    ]
    for settings, cause in cases:
        with pytest.raises(UserError, match=cause):
            run(tmp_path / "run", data__path=other, **settings)
        assert not (tmp_path / "run" / "run.json").exists()


def test_eval_takes_the_setting_too(tmp_path, reordered, capsys):
    stock("gpt2", tmp_path / "start")
    losses = []
    for corpus, vocabulary in zip(reordered, ("same", "transfer"), strict=False):
        capsys.readouterr()
        settings = continuing(tmp_path / "start", data__path=corpus, model__vocabulary=vocabulary)
        assert command("eval", *flags(tiny(tmp_path / "none", **settings)), "--json") == 0
        losses.append(json.loads(capsys.readouterr().out)["eval/loss"])
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("cased", "bytes", {"Ġthe": "the", "ing": "##ing", ",": ",", "Ġ,": ",", "<s>": "[CLS]", "Ã©": "##é", "Ċ": ""}),
        ("uncased", "pieces", {"▁The": "the", "▁für": "fur", "</s>": "[SEP]", "<extra_id_0>": "", "ungen": "##ungen"}),
        (
            "bytes",
            "cased",
            {"the": "Ġthe", "##ing": "ing", ",": ",", "[MASK]": "<mask>", "##ג": "× Ĵ", "[PAD]": "<pad>"},
        ),
        ("pieces", "bytes", {"Ġthe": "▁the", "ing": "ing", "</s>": "</s>", "<mask>": "", "ĠHelsinki": "▁Helsinki"}),
    ],
)
def test_published_tokenizers_are_matched_across_their_spellings(old, new, expected):
    old, new = published(old), published(new)
    matching = Matching.of(old, new, len(old))
    ids = new.get_vocab()
    assert {token: " ".join(old.convert_ids_to_tokens(matching.pieces[ids[token]])) for token in expected} == expected
    # A word is cut as the old tokenizer itself cuts it.
    spelling = spelling_of(new)
    words = {token: spelling.text(token).decode(errors="replace") for token in sorted(ids)[::25]}
    words = {token: text for token, text in words.items() if text[0] == " " and text[1:].isalpha() and text.isascii()}
    assert len(words) > 500
    for token, text in words.items():
        assert matching.pieces[ids[token]] == old.encode(text, add_special_tokens=False) or ids[token] in matching.kept


def test_bytes_of_a_sentencepiece_vocabulary_and_a_tokenizer_without_a_backend():
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "▁t", "he"]
    llama = tf.LlamaTokenizer(
        vocab={token: number for number, token in enumerate(vocabulary)}, merges=[("▁", "t"), ("h", "e")]
    )
    ids = TOKENIZER.get_vocab()
    pieces = Matching.of(llama, TOKENIZER, len(llama)).pieces
    found = {token: llama.convert_ids_to_tokens(pieces[ids[token]]) for token in ("Ġthe", "t", "Ã", "Ċ")}
    assert found == {"Ġthe": ["▁t", "he"], "t": ["t"], "Ã": ["<0xC3>"], "Ċ": ["<0x0A>"]}
    byt5 = tf.ByT5Tokenizer()
    pieces = Matching.of(byt5, TOKENIZER, len(byt5)).pieces
    assert byt5.decode(pieces[ids["Ġthe"]]).strip() == "the"
