"""`prep tokenizer --like` and `--extend`."""

import json
import random
import string

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, BertTokenizer, ByT5Tokenizer, LlamaTokenizer, RobertaTokenizer, T5Tokenizer

from data_prep import UserError, train_tokenizer
from data_prep.cli import main
from tests.data_prep.samples import contents, write_jsonl

pytestmark = pytest.mark.slow

LETTERS = string.ascii_letters + string.digits + ".,"


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


def bert():
    letters = LETTERS.lower()[26:]
    special = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return BertTokenizer(vocab=numbered([*special, *letters, *(f"##{letter}" for letter in letters), "the"]))


def roberta():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "th", "the", "<mask>"]
    return RobertaTokenizer(vocab=numbered(tokens), merges=[("t", "h"), ("th", "e")])


def t5():
    pieces = [(piece, -5.0) for piece in ["▁", *LETTERS, "ä", "ö", "▁the"]]
    sentinels = [(f"<extra_id_{number}>", 0.0) for number in (2, 1, 0)]
    return T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces, *sentinels], extra_ids=3)


def llama():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS, "th", "the"]
    return LlamaTokenizer(vocab=numbered(tokens), merges=[("t", "h"), ("th", "e")], add_bos_token=True)


@pytest.fixture
def inputs(tmp_path):
    pick = random.Random(0).choice
    stems = [a + b + c for a in ("jä", "ta", "kö", "mi", "su") for b in ("rv", "ll", "nt", "ks") for c in "aeiou"]
    word = lambda: pick(stems) + pick(["", "ssa", "lla", "sta,", "ksi", "n."])  # noqa: E731
    return write_jsonl(tmp_path / "a.jsonl", [" ".join(word() for _ in range(20)) + " 1984 </s>" for _ in range(100)])


@pytest.fixture(params=[bert, roberta, t5, llama])
def model(request, tmp_path):
    tokenizer = request.param()
    tokenizer.add_tokens(["C++"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>"]}, replace_extra_special_tokens=False)
    tokenizer.chat_template = "<|user|>{{ messages[0].content }}"
    tokenizer.model_max_length = 77
    tokenizer.save_pretrained(tmp_path / "model")
    return AutoTokenizer.from_pretrained(tmp_path / "model")


def assert_same_kind(new, old):
    first, second = (json.loads(each.backend_tokenizer.to_str()) for each in (new, old))
    assert all(first[part] == second[part] for part in ("normalizer", "pre_tokenizer", "decoder"))
    assert type(new) is type(old) and first["model"]["type"] == second["model"]["type"]
    assert new.special_tokens_map == old.special_tokens_map
    assert list(new.get_added_vocab()) == list(old.get_added_vocab())  # nothing is learnt as an added token
    assert (new.chat_template, new.model_max_length) == (old.chat_template, old.model_max_length)
    assert new.convert_ids_to_tokens(new.encode("C++<|user|>")) == old.convert_ids_to_tokens(old.encode("C++<|user|>"))
    assert sorted(new.get_vocab().values()) == list(range(len(new)))


def test_like_gives_a_new_vocabulary_of_the_models_kind(tmp_path, inputs, model):
    size = 150 if len(model) < 256 else 400
    report = train_tokenizer(inputs, out=tmp_path / "tok", like=tmp_path / "model", vocab_size=size, allow_lossy=True)
    new = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert_same_kind(new, model)
    assert len(new) == size and "the" not in new.get_vocab()
    assert (new.pad_token_id, new.unk_token_id) == (model.pad_token_id, model.unk_token_id)
    assert report.tokens_per_word < report.tokens_per_word_before / 2
    assert new.decode(new.encode("tallassa minte"), skip_special_tokens=True) == "tallassa minte"
    if len(model) > 256:  # bytes cover what the text lacks
        assert new.decode(new.encode("Zo 語"), skip_special_tokens=True) == "Zo 語"
    train_tokenizer(inputs, out=tmp_path / "again", like=model, vocab_size=size, allow_lossy=True)
    assert contents(tmp_path / "again") == contents(tmp_path / "tok")


def test_extend_keeps_every_id_and_shortens_the_text(tmp_path, inputs, model):
    report = train_tokenizer(inputs, out=tmp_path / "tok", extend=tmp_path / "model", add=60, allow_lossy=True)
    new = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert_same_kind(new, model)
    assert len(new) == len(model) + 60 and model.get_vocab().items() < new.get_vocab().items()
    assert report.tokens_per_word < report.tokens_per_word_before / 2
    assert new.encode("the C++ why") == model.encode("the C++ why")
    text = "järvessa tallalla 1984"
    assert len(new.encode(text)) < len(model.encode(text))
    assert new.decode(new.encode(text)) == model.decode(model.encode(text))
    new.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(text) == new.encode(text)
    train_tokenizer(inputs, out=tmp_path / "again", extend=model, add=60, allow_lossy=True)
    assert contents(tmp_path / "again") == contents(tmp_path / "tok")


@pytest.mark.parametrize("make", [bert, t5, llama])
def test_extend_adds_a_script_that_the_model_lacks(tmp_path, make):
    inputs = write_jsonl(tmp_path / "a.jsonl", [f"გამარჯობა მსოფლიო {number}" for number in range(60)])
    train_tokenizer(inputs, out=tmp_path / "tok", extend=make(), add=50)
    new = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert [token.lstrip("▁") for token in new.tokenize("გამარჯობა მსოფლიო")] == ["გამარჯობა", "მსოფლიო"]


def test_the_command_compares_and_refuses_to_lose_letters_unasked(inputs, capsys):
    bert().save_pretrained("model")
    line = ["tokenizer", str(inputs), "--out", "tok", "--extend", "model", "--add", "9"]
    with pytest.raises(SystemExit, match="2"):
        main(line)
    assert "of this text's letters" in capsys.readouterr().err
    main([*line, "--allow-lossy"])
    assert capsys.readouterr().out.count("tokens per word") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": "a", "extend": "a", "add": 1}, "--like does not go with --extend"),
        ({"like": "a", "kind": "bpe"}, "--kind does not go with --like"),
        ({"extend": "a", "add": 1, "vocab_size": 9}, "--vocab-size does not go with --extend"),
        ({"extend": "a"}, "go together"),
        ({"add": 5}, "go together"),
        ({"extend": "a", "add": 0}, "above 0"),
        ({"like": roberta(), "vocab_size": 280}, "at least 301"),
        ({"like": ByT5Tokenizer()}, "not a WordPiece, BPE or Unigram"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, inputs, options, message):
    with pytest.raises(UserError, match=message):
        train_tokenizer(inputs, out=tmp_path / "tok", **options)
    assert not (tmp_path / "tok").exists()


def test_added_tokens_keep_their_ids_within_the_vocabulary_and_past_it(tmp_path, inputs):
    """ModernBERT has both, and runs of spaces among them."""
    old = roberta()
    old.add_tokens(["th", "    ", "  ", "|||EMAIL_ADDRESS|||", "[unused0]"])
    report = train_tokenizer(inputs, out=tmp_path / "tok", extend=old, add=50)
    new = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert_same_kind(new, old)
    assert old.get_vocab().items() < new.get_vocab().items() and report.tokens_per_word < report.tokens_per_word_before
