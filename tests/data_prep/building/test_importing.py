"""Input that is already tokenized gives the corpus that its text would."""

import json
import random
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer

from data_prep import UserError, prepare, train_tokenizer
from data_prep.cli import main
from data_prep.sources import token_files
from data_prep.sources.discovery import discover
from data_prep.sources.record import ReadOptions
from tests.data_prep.samples import TOKENIZER, stories, write_jsonl

TEXTS = stories(30)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TOKENIZER)


@pytest.fixture(scope="module")
def plain(tokenizer):
    return tokenizer(TEXTS, add_special_tokens=False)["input_ids"]


@pytest.fixture
def imported(tmp_path):
    def documents(inputs, tokenizer=TOKENIZER, **options):
        corpus = prepare(inputs, tokenizer=tokenizer, out=tmp_path / "out", validation=0, overwrite=True, **options)
        return [ids.tolist() for ids in corpus.documents("train")]

    return documents


def write_megatron(prefix, documents, code=8, dtype="<u2"):
    """Each document is a list of sentences."""
    sentences = [np.array(ids, dtype) for document in documents for ids in document]
    boundaries = np.cumsum([0, *map(len, documents)])
    offsets = np.cumsum([0, *(ids.nbytes for ids in sentences)])[:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sentences), len(boundaries))
    tables = [np.array(list(map(len, sentences)), "<i4"), offsets.astype("<i8"), boundaries.astype("<i8")]
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    prefix.with_suffix(".bin").write_bytes(b"".join(ids.tobytes() for ids in sentences))


def write_flat(path, documents, end, dtype="<u2"):
    np.array([id for ids in documents for id in [*ids, end]], dtype).tofile(path)
    return path


def test_our_own_documents_give_the_same_blocks(tmp_path):
    options = {"tokenizer": TOKENIZER, "block_size": 32}
    first = prepare([{"text": text} for text in TEXTS], out=tmp_path / "a", validation=0.2, **options)
    train, held = ([{"ids": ids} for ids in first.documents(split)] for split in ("train", "validation"))
    second = prepare(train, validation_files=held, ids_field="ids", out=tmp_path / "b", **options)
    for split in ("train", "validation"):
        blocks = [[each.blocks(split)[n].tolist() for n in range(len(each.blocks(split)))] for each in (first, second)]
        assert blocks[0] == blocks[1] != []


@pytest.mark.slow
@pytest.mark.parametrize(("pad", "has_mask"), [("<pad>", False), ("</s>", True), ("</s>", False)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_framing_are_not_stored(tmp_path, imported, plain, side, pad, has_mask):
    padder = AutoTokenizer.from_pretrained(TOKENIZER, pad_token=pad, padding_side=side)
    columns = dict(padder(TEXTS, padding=True, return_attention_mask=has_mask))
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert imported(tmp_path / "a.parquet", ids_field="input_ids") == plain


@pytest.mark.slow
def test_every_container_of_rows_gives_the_same_documents(tmp_path, imported, tokenizer, plain):
    import datasets

    rows = [{"input_ids": [*tokenizer.encode(text), 77, -100]} for text in TEXTS]
    rows = [row | {"attention_mask": [1] * (len(row["input_ids"]) - 2) + [0, 0]} for row in rows]
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "a.csv").write_text("id,input_ids\n" + "".join(f'{n},"{ids}"\n' for n, ids in enumerate(plain)))
    batches_of_one = [{name: np.array([values]) for name, values in row.items()} for row in rows]
    files = [write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "saved", tmp_path / "a.csv"]
    for inputs in [*files, rows, batches_of_one, dataset, dataset.with_format("torch")]:
        assert imported(inputs, ids_field="input_ids") == plain


@pytest.mark.slow
@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatrons_sentences_are_joined_into_documents(tmp_path, imported, tokenizer, plain, code, dtype):
    (tmp_path / "in").mkdir()
    documents = [[ids[:5], [*ids[5:], tokenizer.eos_token_id]] for ids in plain]
    write_megatron(tmp_path / "in/a", [*documents[:3], [], *documents[3:]], code, dtype)
    for name in ("in", "in/a", "in/a.bin", "in/a.idx", "in/a.*"):
        assert imported(tmp_path / name) == plain
    for name in ("a.bin", "a.idx"):
        whole = (tmp_path / "in" / name).read_bytes()
        (tmp_path / "in" / name).write_bytes(whole[:-8])
        with pytest.raises(UserError, match="cut off"):
            imported(tmp_path / "in")
        (tmp_path / "in" / name).write_bytes(whole)


@pytest.mark.parametrize("seed", range(20))
def test_a_flat_file_is_split_at_its_end_tokens_whatever_its_width(tmp_path, monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.setattr(token_files, "CHUNK_IDS", pick.randint(16, 40))
    monkeypatch.setattr(token_files, "MAX_IDS", 50)
    vocab_size = pick.choice([65, 50257, 128256])
    dtype = pick.choice(["<u4", "<i8"] + ["<u2"] * 2 * (vocab_size < 1 << 16))
    end = pick.choice([0, vocab_size - 1])
    documents = [[pick.randrange(1, vocab_size - 1) for _ in range(pick.choice([0, 1, 50, 120]))] for _ in range(20)]
    [source] = discover(write_flat(tmp_path / "a.bin", documents, end, dtype), ReadOptions()).sources
    records = source.records(ReadOptions(vocab_size=vocab_size, boundaries=(end,), document="file"), lambda _: None)
    expected = [ids[start : start + 50] for ids in documents for start in range(0, len(ids), 50)]
    assert [record.fields["input_ids"].tolist() for record in records] == expected


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_the_header_of_llm_c_is_not_taken_for_tokens(tmp_path, imported, tokenizer, plain, magic, dtype):
    ids = np.array([id for each in plain for id in [tokenizer.eos_token_id, *each]], dtype)
    data = np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()
    (tmp_path / "a.bin").write_bytes(data)
    assert imported(tmp_path / "a.bin") == plain
    (tmp_path / "a.bin").write_bytes(data[:-4])
    with pytest.raises(UserError, match="that its header gives"):
        imported(tmp_path / "a.bin")


def test_another_formats_header_is_never_taken_for_ids(imported, tokenizer, plain):
    data = write_flat(Path("a.bin"), plain, tokenizer.eos_token_id).read_bytes()
    np.save("a.npy", np.frombuffer(data, "<u2").astype("<i4"))
    Path("lit.bin").write_bytes(b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(data) // 2) + data)
    assert imported("a.npy", format="uint16") == plain
    np.save("rows.npy", np.ones((2, 40), int))
    for name, message in {"lit.bin": "another format's header", "rows.npy": "as one row of integers"}.items():
        with pytest.raises(UserError, match=message):
            imported(name, format="uint16")


def test_a_flat_file_without_the_separator_needs_its_own_named(imported, tokenizer, plain):
    write_flat(Path("a.bin"), plain, tokenizer.pad_token_id)
    with pytest.raises(UserError, match="--separator"):
        imported("a.bin")
    assert imported("a.bin", separator="<pad>") == plain


def test_a_width_that_cannot_be_known_must_be_named(tmp_path, imported):
    np.array([200, 201], "<u4").tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match="--format uint16 or uint32"):
        imported(tmp_path / "a.bin", block_size=3)
    assert imported(tmp_path / "a.bin", format="uint32", block_size=3, document="file") == [[200, 201]]


@pytest.mark.slow
def test_a_bin_file_beside_text_is_left_alone(tmp_path, imported, tokenizer, plain):
    (tmp_path / "in").mkdir()
    write_flat(tmp_path / "in/a.bin", plain[::-1], tokenizer.eos_token_id)
    for name in ("notes", "notes.txt", "notes.bin"):
        (tmp_path / "in" / name).write_text("\n".join(TEXTS))  # larger than the ids
        assert imported(tmp_path / "in", document="line") == plain
        if name != "notes.bin":
            assert imported(tmp_path / "in", format="bin") == plain[::-1]
        (tmp_path / "in" / name).unlink()
    with pytest.raises(UserError, match="is not text"):
        train_tokenizer(tmp_path / "in", out=tmp_path / "tok")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"input_ids": [200, 70000]}, {}, "line 2: token 2 has the id 70000"),
        ({"input_ids": [-100]}, {}, "line 2: token 1 has the id -100"),
        ({"input_ids": [200, None]}, {}, "line 2: the field 'input_ids' is not one list of integers"),
        ({"input_ids": [1.5]}, {}, "not one list of integers"),
        ({"input_ids": [[5, 6], [7]]}, {}, "not one list of integers"),
        ({"input_ids": "[5 6 ... 7]"}, {}, "not one list of integers"),
        ({"input_ids": [200], "attention_mask": [1, 1]}, {}, "2 values for the 1 ids"),
        ({}, {"ids_field": "tokens"}, "Give --ids-field one of: input_ids"),
        ({}, {"ids_field": None}, "--ids-field input_ids"),
        ({}, {"normalize": "NFC"}, "--normalize is for text"),
    ],
)
def test_what_is_not_this_tokenizers_ids_is_refused(tmp_path, imported, row, options, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [200]}, row])
    with pytest.raises(UserError, match=message):
        imported(path, **{"ids_field": "input_ids", **options})


def test_filters_work_on_imported_documents(tmp_path, imported, plain):
    rows = [{"ids": ids} for ids in plain + plain]
    assert imported(rows, ids_field="ids", deduplicate=True) == plain
    long = [ids for ids, text in zip(plain, TEXTS, strict=True) if len(text) >= 200]
    assert imported(rows, ids_field="ids", min_chars=200) == long + long != plain + plain
    (tmp_path / "test.txt").write_text(TEXTS[0])
    assert plain[0] not in imported(rows, ids_field="ids", exclude=tmp_path / "test.txt", block_size=16)


def test_a_change_inside_a_long_array_is_noticed(tmp_path):
    ids = np.full(5000, 200)
    options = {"ids_field": "ids", "tokenizer": TOKENIZER, "out": tmp_path / "out", "validation": 0}
    prepare([{"ids": ids}], **options)
    ids[2500] = 201
    with pytest.raises(UserError, match="other inputs"):
        prepare([{"ids": ids}], **options)


def test_the_command_shows_a_decoded_sample(tmp_path, capsys, plain):
    (tmp_path / "a.json").write_text(json.dumps([{"input_ids": ids} for ids in plain]))
    line = f"{tmp_path}/a.json --ids-field input_ids --tokenizer {TOKENIZER} --out {tmp_path}/out --validation 0"
    main(line.split())
    assert TEXTS[0][:40] in capsys.readouterr().out
