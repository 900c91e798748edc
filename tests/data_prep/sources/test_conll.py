"""Columns of words and tags, as `finetune` reads them."""

from pathlib import Path

import pytest

from data_prep import UserError
from pipeline.finetuning.conll import read_conll
from pipeline.finetuning.settings import LabelledData


def read(text, **options):
    Path("a.conll").write_text("\n".join([text] * 3))
    records = read_conll(Path("a.conll"), LabelledData(**options), lambda _: None)
    return {(*record.fields["words"], *record.fields["tags"]) for record in records}


@pytest.mark.parametrize(
    "text",
    [
        "# id s1\tdomain=en\nAnna _ _ B-PER\nleft _ _ O\n",
        "# from the news\nAnna _ _ B-PER\nleft _ _ O\n",
        "# sent_id = 1\n1\tAnna\tB-PER\t-\tmaria\n2\tleft\tO\t-\t-\n",
        "Anna NNP B-NP B-PER\nleft VBD B-VP O\n",
    ],
)
def test_comments_are_no_words_and_the_entities_are_the_tags(text):
    assert read(text) == {("Anna", "left", "B-PER", "O")}


def test_several_columns_of_entities_need_a_choice():
    text = "1\tOslo\tB-ORG\tB-LOC\n2\tBank\tI-ORG\tO\n"
    with pytest.raises(UserError, match=r"--data\.label_field 3 or 4"):
        read(text)
    assert read(text, label_field="3") == {("Oslo", "Bank", "B-ORG", "I-ORG")}
