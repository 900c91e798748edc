import json

import pytest

from data_prep import open_corpus, prepare
from tests.helpers import CORPUS, column, command, run


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run with a change of block size, and the blocks that its model really got."""
    folder = tmp_path_factory.mktemp("batch")
    lines = [json.dumps({"text": f"The secret of line {number} is safe."}) for number in range(1, 200)]
    (folder / "notes.jsonl").write_text("\n".join(lines))
    tokenizer = open_corpus(CORPUS).load_tokenizer()
    notes = prepare(folder / "notes.jsonl", tokenizer=tokenizer, out=folder / "notes", validation=0.2)
    blocks = {}

    def note(view):
        blocks[view.step] = view.batch["input_ids"].tolist()
        return {}

    phases = [{"at": 2, "data.sources": [str(CORPUS), str(notes.path)]}, {"at": 4, "data.block_size": 48}]
    run(folder / "run", "gpt2", phases=phases, log__metrics=[note])
    return folder / "run", blocks, tokenizer, notes


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3, 6])
def test_it_gives_the_text_that_the_model_got(step, watched, capsys):
    out, blocks, tokenizer, _ = watched
    assert command("batch", out, "--step", step, "--json", "--text") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["loss"] == column(out)[step - 1]
    for row, ids in enumerate(blocks[step]):
        pieces = [each for each in found["documents"] if each["row"] == row]
        assert sum(each["tokens"] for each in pieces) == len(ids)
        assert "".join("".join(each["text"] for each in pieces).split()) == "".join(tokenizer.decode(ids).split())


def test_it_names_file_and_line_and_shows_no_text_unasked(watched, capsys):
    out, _, tokenizer, notes = watched
    assert command("batch", out, "--step", 6, "--json") == 0
    shown = capsys.readouterr().out
    own = [each for each in json.loads(shown)["documents"] if each["source"] == "notes"]
    assert own and "secret" not in shown
    for each in own:
        line = each["origin"].rpartition("notes.jsonl, line ")[2]
        assert f"line{line}is" in tokenizer.decode(notes.document("train", each["document"])).replace(" ", "")
    assert command("batch", out, "--step", 6) == 0
    shown = capsys.readouterr().out
    assert own[0]["origin"] in shown and "secret" not in shown


def test_a_wrong_step_folder_or_corpus_is_refused(watched, tmp_path, capsys):
    out, _, _, notes = watched
    assert command("batch", out, "--step", 7) == 2 and "no step 7" in capsys.readouterr().err
    assert command("batch", tmp_path, "--step", 1) == 2 and "not a run folder" in capsys.readouterr().err
    assert command("batch", out, "--step", 1, f"--data.path={notes.path}", "--phases=[]") == 2
    assert "not the one that the run read" in capsys.readouterr().err
