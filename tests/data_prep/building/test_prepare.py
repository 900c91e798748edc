"""`prep` from inputs to corpus: counts, splits, cleaning, reruns and refusals."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from data_prep import UserError, open_corpus, prepare
from data_prep.building.workspace import Workspace
from data_prep.cli import main
from data_prep.corpus import store
from data_prep.corpus.store import Framing
from tests.data_prep.samples import (
    FIXTURE,
    TOKENIZER,
    as_first_release,
    contents,
    copies_at_each_rename,
    decoded,
    nonsense,
    stories,
    without_torch,
    write_jsonl,
)

TEXTS = stories(120)
prep = partial(prepare, tokenizer=TOKENIZER, out="out", block_size=16)


@pytest.fixture(autouse=True)
def input_files(in_scratch_folder):
    write_jsonl(Path("a.jsonl"), TEXTS)


def command(line):
    main(["--tokenizer", str(TOKENIZER), "--out", "out", "--block-size", "16", *line.split()])


def test_the_same_text_still_gives_the_fixture():
    write_jsonl(Path("a.jsonl"), stories(330))
    assert (
        prep("a.jsonl", validation=0.1, shard_mb=0.05, split_near_copies=True).fingerprint
        == open_corpus(FIXTURE).fingerprint
    )


def test_counts_add_up_and_inspect_repeats_them(capsys):
    Path("clean.py").write_text("def keep(text):\n    return None if 'spam' in text else text.replace('Day', 'Night')")
    extra = [
        TEXTS[0],
        " ",
        {"text": None},
        "tiny",
        "long " * 200,
        "some spam here",
        {"text": 7},
        "The cafe\u0301 opens",
    ]
    write_jsonl(Path("b.jsonl"), extra)
    command(
        "a.jsonl b.jsonl --deduplicate --min-chars 5 --max-chars 900 --transform clean.py:keep --normalize nfc "
        "--on-error skip --validation 0.2"
    )
    printed = capsys.readouterr().out
    corpus = open_corpus("out")
    expected = [text.replace("Day", "Night") for text in TEXTS] + ["The café opens"]
    assert sorted(decoded(corpus) + decoded(corpus, "validation")) == sorted(expected)
    dropped = {"bad record": 1, "duplicate": 1, "empty": 2, "too long": 1, "too short": 1, "transform": 1}
    assert corpus.counts["dropped"] == dropped
    assert "128 read = 121 stored + 7 dropped" in printed and "b.jsonl, line 7" in printed
    tokens = sum(len(ids) + 1 for ids in corpus.load_tokenizer()(expected, add_special_tokens=False).input_ids)
    assert corpus.counts["train"]["tokens"] + corpus.counts["validation"]["tokens"] == tokens

    main(["inspect", "out"])
    shown = capsys.readouterr().out
    assert shown.startswith(printed) and "First block:\n<s>Night" in shown
    main(["inspect", "out", "--json"])
    assert json.loads(capsys.readouterr().out)["train"]["blocks"] == len(corpus.blocks("train"))


def test_the_split_follows_the_content_alone():
    write_jsonl(Path("a.jsonl"), nonsense(400, 20))
    write_jsonl(Path("b.jsonl"), nonsense(400, 20)[::-1] * 2)
    once, twice = prep("a.jsonl", validation=0.25), prep("b.jsonl", out="twice", validation=0.25, shard_mb=0.05)
    held = decoded(once, "validation")
    assert 75 <= len(held) <= 125
    assert sorted(decoded(twice, "validation")) == sorted(held * 2)


def test_validation_files_are_kept_out_of_training():
    write_jsonl(Path("held.jsonl"), TEXTS[100:] + stories(5, seed=1))
    corpus = prep("*.jsonl", validation_files="held.jsonl")
    assert (decoded(corpus), decoded(corpus, "validation")) == (TEXTS[:100], TEXTS[100:] + stories(5, seed=1))
    assert corpus.counts["dropped"] == {"also in validation": 20}


def test_a_group_stays_on_one_side_and_so_does_a_text_that_groups_share():
    spellings = [int, str, float]
    rows = [{"text": text, "Patient": spellings[n // 40](n % 40)} for n, text in enumerate(TEXTS)]
    write_jsonl(Path("a.jsonl"), rows + [{"text": "No findings.", "patient": n} for n in range(40)])
    corpus = prep("a.jsonl", validation=0.3, validation_group="patient")
    train, held = decoded(corpus), decoded(corpus, "validation")
    groups = [{TEXTS.index(text) % 40 for text in texts if text in TEXTS} for texts in (train, held)]
    assert not groups[0] & groups[1] and 5 < len(groups[1]) < 20
    assert "No findings." in held and "No findings." not in train
    assert corpus.counts["dropped"] == {"also in validation": len(groups[0])}


def test_a_validation_split_under_one_block_is_reported(capsys):
    prep("a.jsonl", validation=1e-9)
    assert "too few for one block" in capsys.readouterr().err


def test_framing_can_be_overridden():
    corpus = prep("a.jsonl", opening="none", separator="bos", closing="<pad>")
    assert corpus.framing == Framing(None, 2, 0)
    assert corpus.token_counts("train")[2] == corpus.counts["train"]["documents"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.jsonl", "'missing.jsonl' does not exist"),
        ("a.jsonl --text-field body", "no field 'body'"),
        ("a.jsonl --validation-group patient", "no field 'patient'"),
        ("empty.txt", "The corpus is empty: 0 documents read"),
        ("a.jsonl --min-chars 9999", "120 dropped (120 too short)"),
        ("a.jsonl --block-size 99999", "too small for one block of 99999: 120 documents read"),
        ("a.jsonl --block-size 0", "--block-size must be"),
        ("a.jsonl --validation 5", "--validation is a share"),
        ("a.jsonl --tokenizer ./nowhere", "does not exist"),
        ("a.jsonl --tokenizer mine", "'mine' cannot be loaded"),
        ("a.jsonl --tokenizer model", "no tokenizer vocabulary"),
        ("a.jsonl --separator <eod>", "no token '<eod>'"),
        ("a.jsonl --out mine --overwrite", "holds something other than a corpus"),
        ("a.jsonl --out a.jsonl", "is a file"),
        ("a.jsonl --out a.jsonl/out", "Cannot write"),
        ("a.jsonl --task 2/2", "0/4"),
        ("a.jsonl --near-duplicates 80", "from 0.5 to 1"),
        ("a.jsonl --near-duplicates 0", "from 0.5 to 1"),
        ("a.jsonl --exclude missing.txt", "'missing.txt' does not exist"),
        ("a.jsonl --exclude empty.txt", "--exclude empty.txt holds no words"),
        ("a.jsonl --append --overwrite", "Give one"),
        ("a.jsonl --finish", "lack shards"),
        ("a.jsonl --transform code.py:fails", "raised ValueError ({folder}/code.py, line 2) on a.jsonl, line 1"),
        ("a.jsonl --transform code.py:judges", "returned a bool"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(tmp_path, capsys, monkeypatch, line, message):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"mine/manifest.json": "{}", "model/config.json": '{"model_type": "bert"}', "empty.txt": "\n"}
    files["code.py"] = "def fails(text):\n    return int(text)\ndef judges(text):\n    return True"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        command(line)
    out, err = capsys.readouterr()
    assert message.format(folder=tmp_path) in err and err.count("\n") == 1 and not out and "Day" not in err
    assert contents(tmp_path) == before and not Path("out").exists()


def test_too_many_bad_records_stop_it_and_a_higher_share_continues(capsys):
    write_jsonl(Path("b.jsonl"), [*TEXTS[:94], *[{"other": 1}] * 6])
    with pytest.raises(UserError, match=r"6 of 100 records are bad.*b.jsonl, line 95"):
        prep("b.jsonl", on_error="skip", max_bad_share=0.05)
    assert len(prep("b.jsonl", on_error="skip", max_bad_share=0.06).counts["bad_records"]) == 6
    assert "Continuing" in capsys.readouterr().err
    with pytest.raises(UserError, match="line 95"):
        prep("b.jsonl")


@pytest.mark.slow
def test_a_rerun_does_nothing_and_a_change_takes_overwrite():
    Path("f.py").write_text("def f(text): return text")
    run = partial(prep, transform="f.py:f")
    run("a.jsonl")
    stamps = {path: path.stat().st_mtime_ns for path in [Path("out"), *Path("out").rglob("*")]}
    tokenizer = open_corpus("out").load_tokenizer()
    run(Path("a.jsonl").resolve(), tokenizer=tokenizer)
    tokenizer.add_tokens(["barn"[::-1]])
    for change in ({"tokenizer": tokenizer}, {"validation": 0.5}, {"deduplicate": True}):
        with pytest.raises(UserError, match="--overwrite"):
            run("a.jsonl", **change)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    for path, text in [("f.py", "def f(text): return text[1:]"), ("a.jsonl", Path("a.jsonl").read_text().upper())]:
        Path(path).write_text(text)
        with pytest.raises(UserError, match="--overwrite"):
            run("a.jsonl")
        run("a.jsonl", overwrite=True)
    run("a.jsonl", out="fresh")
    assert contents(Path("out")) == contents(Path("fresh"))


def test_a_corpus_inside_its_input_folder_is_not_read_again(capsys):
    assert prep(".").fingerprint == prep(".").fingerprint == prep(".", out="second").fingerprint
    assert "out is up to date" in capsys.readouterr().err


def test_a_failed_replacement_leaves_the_old_corpus_and_a_finished_one_stops_its_readers():
    old = prep("a.jsonl")
    write_jsonl(Path("b.jsonl"), [*TEXTS[1:], {"text": 1}])
    with pytest.raises(UserError, match="line 120"):
        prep("b.jsonl", overwrite=True, shard_mb=0.01)
    assert open_corpus("out").fingerprint == old.fingerprint
    prep("b.jsonl", overwrite=True, on_error="skip", shard_mb=0.01)
    with pytest.raises(UserError, match="replaced while in use"):
        old.blocks("train")[0]


@pytest.mark.slow
def test_a_full_disk_at_any_rename_is_continued_to_the_same_bytes(monkeypatch):
    write_jsonl(Path("a.jsonl"), TEXTS[:8] + TEXTS[:9:4])
    run = partial(prep, "a.jsonl", deduplicate=True, shard_mb=0.0022, validation=0.2)
    replace, allowed = os.replace, [10**6]

    def failing_replace(source, target):
        allowed[0] -= Path(target).suffix not in (".ends", ".sums", ".origins")  # a shard's files count as one
        if allowed[0] == -1:
            allowed[0] -= 1
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing_replace)
    run(out="unbroken")
    renames = 10**6 - allowed[0]
    assert renames > 15
    for step in range(renames):
        allowed[0] = step
        with pytest.raises(UserError, match="No space left"):
            run()
        with pytest.raises(UserError, match=r"unfinished|does not exist"):
            open_corpus("out")
        run()
        assert contents(Path("out")) == contents(Path("unbroken"))
        shutil.rmtree("out")


KILLER = """
import os, signal
def log(text):
    with open("seen.log", "a") as file:
        print(text.split()[1], file=file)
    if "KILL" in os.environ and text.startswith("Day 100."):
        os.kill(os.getpid(), signal.SIGKILL)
    return text
"""


@pytest.mark.slow
def test_a_killed_run_on_one_thread_is_continued_to_the_same_bytes():
    Path("killer.py").write_text(KILLER)
    line = "a.jsonl --transform killer.py:log --shard-mb 0.005 --validation 0.2"
    arguments = [*line.split(), "--tokenizer", TOKENIZER, "--out", "out", "--block-size", "16"]
    env = os.environ | without_torch() | {"KILL": "1", "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
    assert subprocess.run([Path(sys.executable).with_name("prep"), *arguments], env=env).returncode == -9
    with pytest.raises(UserError, match="unfinished"):
        open_corpus("out")
    Path("seen.log").unlink()
    command(line)
    assert 20 <= len(Path("seen.log").read_text().split()) < 45  # only from the unfinished shard on
    command(f"{line} --out unbroken")
    assert contents(Path("out")) == contents(Path("unbroken"))


def test_two_runs_cannot_write_to_one_folder():
    with Workspace(Path("out"), "other", "<u2").opened(shared=True), pytest.raises(UserError, match="Another `prep`"):
        prep("a.jsonl")
    assert (Path("out") / store.UNFINISHED).exists()


def test_help_imports_nothing_heavy():
    code = "import sys, data_prep.cli; print({'torch', 'transformers', 'pyarrow', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_repeated_validation_files_flag_adds_to_the_first():
    write_jsonl(Path("b.jsonl"), TEXTS[100:110])
    write_jsonl(Path("c.jsonl"), TEXTS[110:])
    command("a.jsonl --validation-files b.jsonl --validation-files c.jsonl")
    assert (decoded(open_corpus("out")), decoded(open_corpus("out"), "validation")) == (TEXTS[:100], TEXTS[100:])


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch, capsys):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    write_jsonl(home / "b.jsonl", TEXTS)
    write_jsonl(home / "c.jsonl", TEXTS[:9])
    (home / "f.py").write_text("def f(text): return text")
    main(["tokenizer", "~/b.jsonl", "--out=~/tok", "--vocab-size=300"])
    command("~/b.jsonl --tokenizer=~/tok --out=~/x --validation-files=~/c.jsonl --transform=~/f.py:f")
    main(["inspect", "~/x"])
    assert "129 read" in capsys.readouterr().out
    assert Path(open_corpus("~/x")) == Path(prep("~/b.jsonl", out="~/y")).with_name("x") == home / "x"
    assert not Path("~").exists()


def test_a_list_of_texts_or_dicts_is_read_and_recognised_again(capsys):
    assert decoded(prep(TEXTS, validation=0)) == decoded(prep(iter(TEXTS), validation=0)) == TEXTS
    said = capsys.readouterr().err
    assert "each is read as a document" in said and "up to date" in said
    with pytest.raises(UserError, match="--overwrite"):
        prep(TEXTS[1:], validation=0)
    assert decoded(prep([{"story": text} for text in TEXTS], out="dicts", validation=0)) == TEXTS


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["my old notes.txt", "my new notes/"], "'my old notes.txt' does not exist"),
        ([*TEXTS, "a.jsonl"], "Item 121 of the inputs is a file"),
        (["SECRET", "MKTAYIAK"], "Item 1 of the inputs does not exist"),
        ([*TEXTS, None], "item 121: it is a NoneType"),
    ],
)
def test_paths_and_texts_are_never_taken_for_each_other(inputs, message):
    with pytest.raises(UserError, match=message) as caught:
        prep(inputs)
    assert "SECRET" not in str(caught.value)


def test_the_command_never_takes_its_words_for_texts(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["my old notes", "--tokenizer", str(TOKENIZER), "--out", "out"])
    assert "'my old notes' does not exist" in capsys.readouterr().err


def test_one_sentence_a_line_gets_the_right_advice(capsys):
    Path("a.txt").write_text("\n".join(TEXTS))
    prep("a.txt", validation=1e-9)
    assert "pass --document line" in capsys.readouterr().err


def test_a_damaged_corpus_is_not_up_to_date_and_can_be_remade(capsys):
    expected = prep("a.jsonl").blocks("train")[0].tolist()
    main(["inspect", "out", "--verify"])
    assert "matches its checksum" in capsys.readouterr().err
    (shard,) = Path("out/shards").glob("train*.ids")
    shard.write_bytes(bytes(shard.stat().st_size))
    for run in (lambda: command("a.jsonl"), lambda: main(["inspect", "out", "--verify", "--json"])):
        with pytest.raises(SystemExit, match="2"):
            run()
        assert f"damaged: shards/{shard.name}" in capsys.readouterr().err
    assert prep("a.jsonl", overwrite=True).blocks("train")[0].tolist() == expected


TRANSFORM = """
import functools, html
from data_prep.building.documents import Cleaner
from data_prep.building.settings import TextSettings
class Rules:
    words = None
    def __init__(self): self.words = {"a", "b", "c", "d"}
    def keep(self, text): return text
rules, unescape = Rules(), html.unescape
def squeeze(text, joiner): return joiner.join(text.split()) if text not in {"x", "y", "z"} else squeeze("", "")
def clean(text): return squeeze(rules.keep(unescape(text)), " ")
for code in clean, functools.partial(squeeze, joiner=" "):
    print(hash(tuple(map(ord, str(Cleaner(TextSettings(transform=code)).fingerprint)))))
"""


def test_a_function_is_recognised_in_another_process_until_its_helper_changes():
    def fingerprints(script):
        Path("script.py").write_text(script)
        return subprocess.check_output([sys.executable, "script.py"]).split()

    first = fingerprints(TRANSFORM)
    assert len(first) == 2 and first == fingerprints(TRANSFORM)
    assert not set(first) & set(fingerprints(TRANSFORM.replace("split()", "split('-')")))


def test_a_corpus_that_the_first_release_misread_is_not_up_to_date():
    prep("a.jsonl", split_near_copies=True)
    shutil.copytree("out", "misread")
    as_first_release("out")
    assert prep("a.jsonl").counts["read"] == 120
    as_first_release("misread", read=1)
    with pytest.raises(UserError, match="an earlier release misread them"):
        prep("a.jsonl", out="misread")


def test_a_flag_is_never_taken_for_a_longer_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        command("a.jsonl --shard 1")
    assert "unrecognized arguments: --shard" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["append", "overwrite"])
def test_files_that_prep_did_not_write_stay(way):
    prep("a.jsonl", deduplicate=True)
    shutil.copytree("out", "tidy")
    Path("out/prep-unfinished").mkdir()
    mine = {f"{folder}NOTES.md": b"mine" for folder in ("", "tokenizer/", "shards/", "history/", "prep-unfinished/")}
    mine["shards/train-00000-0000-00000000.ids"] = b"mine"
    for name, data in mine.items():
        Path("out", name).write_bytes(data)
    write_jsonl(Path("b.jsonl"), stories(20, seed=1))
    for out in ("out", "tidy"):
        prep("b.jsonl", out=out, deduplicate=True, **{way: True})
    assert contents(Path("out")) == contents(Path("tidy")) | mine


def test_a_kill_at_any_rename_of_a_replacement_is_continued_and_leaves_nothing_old():
    tokenizer = open_corpus(FIXTURE).load_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    prep("a.jsonl", tokenizer=tokenizer)
    run = partial(prep, write_jsonl(Path("b.jsonl"), TEXTS[:5]), overwrite=True)
    with copies_at_each_rename("out") as killed:
        run()
    for folder in killed[-9:]:
        assert contents(run(out=folder).path) == contents(Path("out"))
    assert contents(run(out="fresh").path) == contents(Path("out"))


@pytest.mark.parametrize("on_another_disk", [False, True])
def test_a_linked_folder_is_written_to_and_never_emptied(monkeypatch, capsys, on_another_disk):
    old = decoded(prep("a.jsonl", out="first"))
    shutil.copytree("first", "out", ignore=shutil.ignore_patterns("shards"))
    Path("out/shards").symlink_to("../first/shards")
    replace = os.replace

    def replace_on_one_disk(source, target):
        if on_another_disk and ("first" in Path(source).resolve().parts) != ("first" in Path(target).resolve().parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_on_one_disk)
    prep(TEXTS[:9], validation=0, overwrite=True)
    assert decoded(prep(TEXTS[9:20], validation=0, append=True)) == TEXTS[:20]
    assert decoded(open_corpus("first")) == old and "is a link" in capsys.readouterr().err


def test_a_file_in_the_way_is_named_and_the_old_corpus_stays():
    old = prep("a.jsonl")
    tokenizer = old.load_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    Path("out/tokenizer/chat_template.jinja").write_text("mine")
    with pytest.raises(UserError, match=r"chat_template\.jinja is in the way"):
        prep(TEXTS[:9], tokenizer=tokenizer, overwrite=True)
    assert decoded(open_corpus("out")) == decoded(old)
    Path("out/manifest.json").write_text("{")
    assert prep("a.jsonl", overwrite=True).fingerprint == old.fingerprint
