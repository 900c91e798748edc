import pytest
from transformers import BertTokenizer

from data_prep import UserError, prepare

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "banana", *"0123456789"]
PIECES += [f"##{digit}" for digit in range(10)]


@pytest.mark.parametrize(("affected", "is_refused"), [(3, False), (100, True)])
def test_a_loss_is_refused_if_it_is_widespread_and_not_for_a_few_odd_texts(tmp_path, affected, is_refused):
    tokenizer = BertTokenizer(vocab={piece: number for number, piece in enumerate(PIECES)})
    texts = [{"text": ("bänänä " if number < affected else "banana ") * 20 + str(number)} for number in range(100)]
    options = {"tokenizer": tokenizer, "out": tmp_path / "corpus", "block_size": 16, "validation": 0}
    if is_refused:
        with pytest.raises(UserError, match="loses or changes"):
            prepare(texts, **options)
    else:
        assert prepare(texts, **options).counts["train"]["documents"] == 100


def test_a_banner_at_each_start_is_not_taken_for_the_whole_text(tmp_path):
    tokenizer = BertTokenizer(vocab={piece: number for number, piece in enumerate(PIECES)})
    texts = [{"text": "bänänä " * 4 + "banana " * 400 + str(number)} for number in range(100)]
    corpus = prepare(texts, tokenizer=tokenizer, out=tmp_path / "corpus", block_size=16, validation=0)
    assert corpus.counts["train"]["documents"] == 100
