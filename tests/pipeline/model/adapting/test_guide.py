import random
import re
import shlex
from pathlib import Path

import pytest
import transformers as tf

from data_prep import cli as prep
from data_prep import train_tokenizer
from pipeline import cli as pretrain
from tests.pipeline.model.adapting import TEXTS, logits, stock

PAGE = (Path(__file__).parents[4] / "docs" / "adapting.md").read_text("utf-8")
WORDS = ["kissa", "istuu", "talossa", "järvellä", "ja", "hyvää", "päivää", "metsässä", "on", "paljon", "lunta"]


@pytest.mark.slow
def test_the_documented_commands_give_an_encoder_a_new_language_and_a_longer_context(tmp_path, monkeypatch, capsys):
    """Word for word. A folder with a tiny model has the published one's name."""
    monkeypatch.chdir(tmp_path)
    train_tokenizer(TEXTS, out="english", kind="wordpiece", vocab_size=300)
    english = tf.AutoTokenizer.from_pretrained("english")
    stock("bert", "google-bert/bert-base-cased", english, length=512, num_hidden_layers=1)
    choose = random.Random(0).choices
    Path("finnish").mkdir()
    Path("finnish/notes.txt").write_text("\n\n".join(" ".join(choose(WORDS, k=12)) for _ in range(150)), "utf-8")

    language, context = (block.splitlines() for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    assert len(language) == 3
    for program, *words in map(shlex.split, language + context):
        {"prep": prep, "pretrain": pretrain}[program].main(words)

    assert re.search(r"[1-9]\d* keep their embeddings, [1-9]\d* start from their old pieces", capsys.readouterr().err)
    fill = tf.pipeline("fill-mask", "runs/finnish/model")
    assert fill.tokenizer.tokenize("hyvää päivää") == ["hyvää", "päivää"]
    assert fill("hyvää [MASK]", targets="päivää")[0]["sequence"] == "hyvää päivää"
    ids = tf.AutoTokenizer.from_pretrained("runs/long/model")(
        "ja " * 2000, truncation=True, return_tensors="pt"
    ).input_ids
    assert logits(tf.AutoModelForMaskedLM.from_pretrained("runs/long/model"), ids).shape[1] == 1024
