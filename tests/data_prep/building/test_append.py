"""A corpus that grows, and what it knows of where its documents came from."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from data_prep import UserError, open_corpus, prepare
from data_prep.building import preparing
from data_prep.building.job import PrepJob
from data_prep.building.settings import Settings
from data_prep.cli import main
from data_prep.corpus.store import SPLITS
from tests.data_prep.samples import (
    FIXTURE,
    TOKENIZER,
    contents,
    copies_at_each_rename,
    decoded,
    nonsense,
    stories,
    with_copies,
    write_jsonl,
)

TEXTS = with_copies(150)
NAMES = ["a.jsonl", "b.jsonl", "c.jsonl"]
prep = partial(prepare, tokenizer=TOKENIZER, out="out", block_size=16, validation=0.2)


@pytest.fixture(autouse=True)
def input_files(in_scratch_folder):
    for index, name in enumerate(NAMES):
        write_jsonl(Path(name), [{"text": TEXTS[n], "by": n % 17} for n in range(50 * index, 50 * index + 50)])


def everything(corpus):
    """What a reader can see of it."""
    seen = [corpus.counts[key] for key in ("read", "dropped", "files", *SPLITS)]
    for split in SPLITS:
        seen += [
            corpus.blocks(split).stacked(range(corpus.counts[split]["blocks"])).tolist(),
            corpus.token_counts(split).tolist(),
        ]
        numbers = range(corpus.counts[split]["documents"])
        seen += [(corpus.origin(split, n), corpus.document(split, n).tolist()) for n in numbers]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"near_duplicates": True, "exclude": "test.jsonl"}])
def test_appending_gives_one_prep_of_everything_and_keeps_every_earlier_state(options):
    write_jsonl(Path("test.jsonl"), TEXTS[::40])
    states = []
    for name in NAMES:
        corpus = prep(name, append=True, shard_mb=0.015, **options)
        states.append((corpus, everything(open_corpus("out"))))
    whole = prep(NAMES, out="whole", **options)
    assert everything(corpus) == everything(whole)
    assert bool(whole.counts["dropped"]) == bool(options)
    for opened_before, seen in states:
        earlier = corpus.as_of(opened_before.fingerprint)
        assert everything(earlier) == everything(opened_before) == seen
        assert (earlier.fingerprint, earlier.counts) == (opened_before.fingerprint, opened_before.counts)
    assert corpus.as_of(corpus.fingerprint) is corpus and corpus.as_of(whole.fingerprint) is None
    main(["inspect", "out", "--verify"])


@pytest.mark.slow
def test_only_new_inputs_are_read_and_every_command_can_be_repeated(capsys, monkeypatch):
    Path("log.py").write_text("def log(text):\n    print('reading')\n    return text")
    run = partial(prep, transform="log.py:log")
    run("a.jsonl")
    capsys.readouterr()
    assert run("*.jsonl", append=True, text_field="text").counts["read"] == 150
    out, err = capsys.readouterr()
    assert out.count("reading") == 100 and "1 of the 3 inputs are in out already" in err
    before = contents(Path("out"))
    run("*.jsonl", append=True), run("b.jsonl", append=True), run("a.jsonl")
    assert capsys.readouterr().err.count("out is up to date") == 3
    with monkeypatch.context() as patch:
        patch.chdir(shutil.copytree(".", "moved"))
        assert run("*.jsonl", append=True).counts["read"] == 150
    write_jsonl(Path("b.jsonl"), TEXTS)
    with pytest.raises(UserError, match=r"b\.jsonl is in out already, and has changed"):
        run("*.jsonl", append=True)
    assert contents(Path("out")) == before
    run("a.jsonl", overwrite=True), run("a.jsonl", out="fresh")
    assert contents(Path("out")) == contents(Path("fresh"))


def test_other_settings_and_bad_input_are_refused_and_change_nothing():
    tokenizer = prep("a.jsonl", near_duplicates=True).load_tokenizer()
    tokenizer.add_tokens(["nrab"])
    Path("bad.jsonl").write_text(Path("b.jsonl").read_text() + "{oops\n")
    before = contents(Path("out"))
    for change, message in [
        ({"tokenizer": tokenizer}, "another tokenizer"),
        ({"block_size": 32}, "--block-size 16"),
        ({"validation": 0}, "--validation 0.2"),
        ({"validation_group": "by"}, "no --validation-group"),
        ({"near_duplicates": None}, "--near-duplicates 0.8"),
        ({"normalize": "NFC"}, "no --normalize"),
        ({"transform": str.lower}, "another --transform"),
        ({"exclude": "c.jsonl"}, "other texts to --exclude"),
        ({"closing": "none"}, "--closing"),
    ]:
        with pytest.raises(UserError, match=f"was made with.*{message}"):
            prep("b.jsonl", append=True, **{"near_duplicates": True, **change})
    with pytest.raises(UserError, match="line 51"):
        prep("bad.jsonl", append=True, near_duplicates=True)
    assert contents(Path("out")) == before
    next(Path("out/shards").glob("*.hashes")).write_bytes(b"")
    with pytest.raises(UserError, match=r"damaged: shards/hashes"):
        prep("b.jsonl", append=True, near_duplicates=True)


def test_format_2_opens_with_the_same_values_and_its_hashes_still_find_copies():
    """Never remade. It is lines 1 to 20 of with_copies(40) as a.jsonl, with the rest appended as b.jsonl."""
    corpus = open_corpus(shutil.copytree(FIXTURE.with_name("corpus-v2"), "old"))
    assert corpus.fingerprint == "1e79ea641682be4acf0c1ede3d655232"
    earlier = corpus.as_of("3eeab9b996adb871b77f84825a16f589")
    assert (len(earlier.blocks()), len(corpus.blocks()), corpus.counts["read"]) == (46, 187, 40)
    for state in (earlier, corpus):
        assert state.token_counts().sum() == sum(len(ids) + 1 for ids in state.documents())
    assert corpus.origin("train", 7) == "b.jsonl, line 14" and decoded(corpus)[7] == with_copies(40)[33]
    grown = prep([f"{text} once more" for text in decoded(corpus)], out="old", near_duplicates=True, append=True)
    assert grown.fingerprint == corpus.fingerprint and grown.counts["read"] > 40
    main(["inspect", "old", "--verify"])


def test_a_corpus_of_the_first_release_is_refused_by_name_and_knows_no_origins():
    corpus = open_corpus(shutil.copytree(FIXTURE, "old"))
    with pytest.raises(UserError, match="cannot add to old: an earlier release"):
        prep("a.jsonl", out="old", append=True)
    assert corpus.origin("train", 0) is None and corpus.as_of(corpus.fingerprint) is corpus
    assert corpus.document("train", 292).tolist() == list(corpus.documents())[-1].tolist()
    main(["inspect", "old"])


def test_an_append_keeps_identical_documents_on_one_side():
    texts = nonsense(30)
    for name, some in {"a": texts[:10], "dev": texts[10:15], "b": texts[12:25], "dev2": texts[:2] + texts[25:]}.items():
        write_jsonl(Path(f"{name}.jsonl"), some)
    prep("a.jsonl", validation_files="dev.jsonl")
    corpus = prep("b.jsonl", validation_files=["dev.jsonl", "dev2.jsonl"], append=True)
    assert decoded(corpus) == texts[:10] + texts[15:25]
    assert decoded(corpus, "validation") == texts[10:15] + texts[25:]
    assert corpus.counts["dropped"] == {"also in training": 2, "also in validation": 3}
    with pytest.raises(UserError, match="cannot be held out"):
        prep("c.jsonl", validation_files="a.jsonl", append=True)


def test_ids_are_appended_to_ids_and_not_to_text(capsys):
    text = prep("a.jsonl", out="text", validation=0)
    rows = [{"input_ids": ids.tolist()} for ids in text.documents()]
    run = partial(prep, ids_field="input_ids", validation=0, append=True)
    run(rows[:20])
    assert np.array_equal(run(rows[20:]).blocks()[:], text.blocks()[:])
    assert "Appended: 30 documents read = 30 stored + 0 dropped." in capsys.readouterr().err
    with pytest.raises(UserError, match="other kind of input"):
        run(rows, out="text")
    main(["inspect", "out", "--json"])
    words = sum(len(each.split()) for each in TEXTS[:50])
    assert json.loads(capsys.readouterr().out)["tokens_per_word"] == (text.counts["train"]["tokens"] - 50) / words


def test_an_append_of_nothing_but_copies_is_counted():
    before = prep("a.jsonl", deduplicate=True)
    after = prep(TEXTS[:50], deduplicate=True, append=True)
    assert after.fingerprint == before.fingerprint and after.counts["read"] == 100
    assert prep([{"text": " "}], deduplicate=True, append=True).counts["dropped"]["empty"] == 1


def test_an_append_that_was_overtaken_loses_nothing():
    prep("a.jsonl")
    late = PrepJob("c.jsonl", TOKENIZER, Path("out"), Settings(block_size=16, validation=0.2, append=True))
    prep("b.jsonl", append=True)
    with pytest.raises(UserError, match="changed out meanwhile"):
        preparing.run(late)
    assert open_corpus("out").counts["read"] == 100


def test_a_kill_at_any_rename_leaves_the_old_or_the_new_corpus_and_is_continued():
    run = partial(prep, near_duplicates=True)
    states = [everything(run("a.jsonl"))]
    with copies_at_each_rename("out") as killed:
        states.append(everything(run("b.jsonl", append=True)))
    assert len(killed) > 15
    assert {states.index(everything(open_corpus(folder))) for folder in killed} == {0, 1}
    for folder in killed:
        run("b.jsonl", out=folder, append=True)
        assert contents(folder) == contents(Path("out"))


def test_origins_lead_back_to_each_kind_of_input(capsys):
    texts = stories(9)
    Path("a.csv").write_text(f'id,text\n1,"{texts[0]}\nmore"\n2,\n3,{texts[1]}\n')
    Path("b.json").write_text(json.dumps([{"text": text} for text in texts[2:4]]))
    Path("c.txt").write_text(f"\n{texts[4]}\n\n\n{texts[5]}")
    prep(["a.csv", "b.json", "c.txt"], document="paragraph", validation=0)
    corpus = prep(texts[6:8], document="paragraph", validation=0, append=True)
    places = ["a.csv, line 2", "a.csv, line 5", "b.json, line 1", "b.json, line 1, record 2"]
    places += ["c.txt, line 2", "c.txt, line 5"]
    assert [corpus.origin("train", n) for n in range(8)] == [*places, "the list, item 1", "the list, item 2"]
    with pytest.raises(IndexError):
        corpus.origin("train", 8)
    main(["inspect", "out", "--document", "3"])
    assert capsys.readouterr().out.endswith(f"from {places[3]}:\n{texts[3]}\n")
    main(["inspect", "out", "--document", "3", "--json"])
    tokens = len(corpus.document("train", 3))
    assert json.loads(capsys.readouterr().out) == {
        "split": "train",
        "document": 3,
        "origin": places[3],
        "tokens": tokens,
    }
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "out", "--document", "0", "--split", "validation"])
    assert "the validation split has 0 documents" in capsys.readouterr().err


def test_inspect_gives_the_spread_of_lengths_and_each_inputs_share(capsys):
    inputs = {"a.jsonl": stories(91), "b.jsonl": nonsense(10)}
    corpus = prep([write_jsonl(Path(name), texts) for name, texts in inputs.items()], shard_mb=0.005)
    encode = partial(corpus.load_tokenizer(), add_special_tokens=False)
    first, second = ([len(ids) for ids in encode(texts).input_ids] for texts in inputs.values())
    lengths = sorted(first + second)
    main(["inspect", "out", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert list(facts["lengths"].values()) == [lengths[share] for share in (0, 10, 25, 50, 75, 90, 99, 100)]
    share = (sum(second) + 10) / (sum(lengths) + 101)
    assert facts["inputs"][1] == {"name": "b.jsonl", "documents": 10, "tokens": sum(second) + 10, "share": share}
    assert facts["unknown_share"] == 0 and 1 < facts["tokens_per_word"] < 6
    main(["inspect", "out"])
    shown = capsys.readouterr().out
    assert f"median {lengths[50]}," in shown and f"{share:.1%}" in shown and "tokens a word" in shown


def test_an_input_is_known_again_after_a_move_or_copy():
    Path("raw").mkdir()
    prep(shutil.move("a.jsonl", "raw"))
    shutil.copy2("raw/a.jsonl", "copy.jsonl")
    assert prep("copy.jsonl", append=True).counts["read"] == 50
    assert prep(Path("raw").rename("raw-2024"), append=True).counts["read"] == 50
    with pytest.raises(UserError, match=r"may be raw/a\.jsonl under a new name"):
        prep("copy.jsonl", append=True)


def test_the_history_of_an_append_does_not_grow_with_those_before_it():
    sizes = []
    for seed in range(6):
        corpus = prep(nonsense(5, 10, seed), append=True, deduplicate=True)
        sizes += [Path("out", name).stat().st_size for name in list(corpus.manifest.earlier.values())[-1:]]
    assert sizes[-1] < 1.25 * sizes[0]


@pytest.mark.parametrize("name", ["corpus-v2", "corpus-v3"])
def test_every_earlier_state_of_a_stored_corpus_opens_after_a_further_append(name):
    """corpus-v3 is corpus-v2 with nonsense(10, seed=3) appended as c.jsonl. Neither is ever remade."""
    old = open_corpus(FIXTURE.with_name(name))
    grown = prep(nonsense(9, seed=4), out=shutil.copytree(old, "out"), near_duplicates=True, append=True)
    assert everything(grown.as_of(old.fingerprint)) == everything(old) != everything(grown)
    second = grown.as_of("1e79ea641682be4acf0c1ede3d655232")
    assert (len(second.as_of("3eeab9b996adb871b77f84825a16f589").blocks()), len(second.blocks())) == (46, 187)
    assert second.as_of(grown.fingerprint) is None and old.counts["read"] == {"corpus-v2": 40, "corpus-v3": 50}[name]
