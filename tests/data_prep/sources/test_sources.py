"""Files as people save them give the same documents as clean ones, or a message with the cause and place."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_prep import UserError
from data_prep.building.documents import read_documents
from data_prep.building.settings import TextSettings
from data_prep.sources import decoding, json_files, plain_text
from data_prep.sources.discovery import discover
from data_prep.sources.fields import text_of, value_of
from data_prep.sources.record import MAX_RECORD_CHARS, ReadOptions
from tests.data_prep.samples import write_jsonl

TEXTS = ["The café opened, as usual.", 'She said "no"; he left.', "Two lines\nin one cell", "NA", "007", "It’s 5 €"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
ANY_CHARACTER = st.integers(0, 0x10FFFF).filter(lambda code: not 0xD800 <= code < 0xE000).map(chr)
ANY_CHARACTER |= st.sampled_from('\0\t\n\r "\\{}[],:a\x1a\x85\xa0\u2028\ufeff')
quick = settings(
    max_examples=40, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def table(rows, delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in rows)])
    return buffer.getvalue()


def columnar(kind, data):
    sink = io.BytesIO()
    if kind == "parquet":
        pq.write_table(data, sink, row_group_size=2)
    else:
        with getattr(pa.ipc, kind)(sink, data.schema) as writer:
            writer.write_table(data, max_chunksize=2)
    return sink.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": JSONL,
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
    "a.txt": "\n\n".join(TEXTS) + "\n",
}
BINARY = {
    "a.parquet": columnar("parquet", pa.Table.from_pylist(ROWS)),
    "a.arrow": columnar("new_stream", pa.Table.from_pylist(ROWS)),
    "a.feather": columnar("new_file", pa.Table.from_pylist(ROWS)),
}
CONLLU = """# newdoc

# text = Hei, maailma
1 Hei hei INTJ _ _ 0 root _ SpaceAfter=No

1 Vamos ir VERB _ _ 0 root _ _
2-3 al _ _ _ _ _ _ _ _
2 a a ADP _ _ 4 case _ _
3 el el DET _ _ 4 det _ _
4 mar mar NOUN _ _ 1 obl _ SpaceAfter=No
5 . . PUNCT _ _ 1 punct _ _
"""
CONLLU = "\n".join(line if line.startswith("#") else line.replace(" ", "\t") for line in CONLLU.split("\n"))
FILES = {name: text.encode() for name, text in CLEAN.items()} | BINARY


def documents(inputs, **options):
    options = TextSettings(**{"document": "paragraph", **options})
    sources = discover(inputs, options.read_options).sources
    return [document for source in sources for document in read_documents(source, options, lambda _: None)]


def read_records(path, options=None):
    options = options or ReadOptions()
    return (each for source in discover(path, options).sources for each in source.records(options, lambda _: None))


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [str(each.error) if each.error else each.text for each in documents(tmp_path / name, **options)]

    return write_and_read


@pytest.mark.parametrize("name", FILES)
def test_every_format_compressed_or_without_extension(read, name):
    assert read(name, FILES[name]) == read("export.dat", FILES[name]) == TEXTS
    for suffix, compress in COMPRESSORS.items():
        two_streams = compress(FILES[name][:40]) + compress(FILES[name][40:])
        assert read(name + suffix, two_streams) == read("download", two_streams) == TEXTS


@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends(read, name):
    text = CLEAN[name]
    saved = [text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    saved += [codecs.BOM_UTF16_BE + text.encode("utf-16-be"), text.replace("\n", "\r\n"), text.replace("\n", "\r")]
    for data in [*saved, f"\n \n{text}\n\n", text.rstrip(), text + "\x1a"]:
        assert read(name, data) == TEXTS
    assert read(name, text.encode("cp1252"), encoding="cp1252") == read(name, text, encoding="cp1252") == TEXTS
    with pytest.raises(UserError, match=rf"{name}, line \d: .*--encoding cp1252"):
        read(name, text.encode("cp1252"))


@pytest.mark.parametrize("column", ["text", " TEXT ", "Note"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_untidy_tables(read, delimiter, column):
    text = table(ROWS, delimiter, ("id", column))
    titles = ["", "Export of notes\n\n", f"Notes{delimiter}\n{delimiter}\n", f"sep={delimiter}\n", "# Made in May\n"]
    for title in titles:
        assert read("a.csv", title + text) == TEXTS
    assert read("a.csv", f"{text}{delimiter}\n\n{text}") == TEXTS * 2


@pytest.mark.parametrize(
    ("name", "data", "options", "expected"),
    [
        ("a.csv", "My notes\ntext\nOne; two\nThree; four\n", {}, ["One; two", "Three; four"]),
        ("a.csv", "note\nOne; two\nThree four\nFive six\n", {}, ["One; two", "Three four", "Five six"]),
        ("a.csv", f"id,text\n1,{'long ' * 300_000}\n", {}, ["long " * 300_000]),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"Bye\n', {}, ['"Hi" she said', '"Bye']),
        ("a.csv", 'id, note\n1, "One, two"\n2, Three four\n', {}, ["One, two", "Three four"]),
        ("a.tsv", 'id\ttext\n1\t"Hi"\n', {"format": "unquoted-tsv"}, ['"Hi"']),
        ("a.txt", table(ROWS, "\t"), {"text_field": "text"}, TEXTS),
        ("a.txt", JSONL, {}, TEXTS),
        ("a.txt", table(ROWS, "\t"), {}, TEXTS),
        ("a.txt", '{"text": "a"}', {"format": "text"}, ['{"text": "a"}']),
        ("a.md", '["Hi", she said] and {left}', {}, ['["Hi", she said] and {left}']),
        ("a.csv", ",type,message\n0,text,See you\n1,link,Call me\n2,text,Bye\n", {}, ["See you", "Call me", "Bye"]),
        (
            "a.csv",
            "Name,Way,Tell us.\nAnn,Email,See you\nCy,Text,Bye\n",
            {"text_field": "tell us."},
            ["See you", "Bye"],
        ),
        ("a.csv", "Kommentar;Preis, netto\nSehr gut;1,5\n", {"format": "semicolon-csv"}, ["Sehr gut"]),
        ("a.csv", "Kommentar;Preis, netto\nSehr gut;1,5\n", {"text_field": "kommentar"}, ["Sehr gut"]),
        ("a.csv", "review\nHello, world\nGood stuff, thanks\n", {}, ["Hello, world", "Good stuff, thanks"]),
        ("a.csv", "text\nHello,world\nGood,thanks\n", {}, ["Hello,world", "Good,thanks"]),
        ("a.json", JSONL, {}, TEXTS),
        ("a.jsonl", json.dumps(ROWS), {}, TEXTS),
        ("a.json", json.dumps(TEXTS), {}, TEXTS),
        ("a.json", json.dumps({"version": 1, "data": ROWS}), {}, TEXTS),
        ("a.json", json.dumps({"data": ROWS}, indent=1), {}, TEXTS),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS), {}, TEXTS),
        ("a.jsonl", f"\ufeff{JSONL}\ufeff{JSONL}", {}, TEXTS * 2),
        ("a.jsonl", b'{"text": "a", "x": [NaN, 1e999, "\\ud800", "\xff", ' + b"9" * 5000 + b"]}", {}, ["a"]),
        ("a.jsonl", '{"Text": "a\u2028b"}\n{"text": null}', {}, ["a\u2028b", ""]),
        (
            "a.jsonl",
            '{"url": "http://a.b/c", "at": "2024-01-01 10:00", "doc": {"body": "Two words"}}',
            {},
            ["Two words"],
        ),
        ("a.jsonl", '{"T": "a", "m": {"B": "b"}, "e": ""}', {"text_field": ["t", "e", "m.b"]}, ["a\n\nb"]),
        (
            "a.jsonl",
            '{"turns": [{"say": "a"}, {"say": "b"}]}',
            {"text_field": ["turns.say", "turns.0.say"]},
            ["a\nb\n\na"],
        ),
        ("a.jsonl", '{"text": null, "by": "Some One"}\n' * 60 + '{"text": "a"}', {}, [""] * 60 + ["a"]),
        ("a.tsv", 'text\tlabel\n"\tO\nhi\tO\n"\tO\n', {"format": "unquoted-tsv"}, ['"', "hi", '"']),
        ("a.tsv", 'text\tlabel\n"\tO\nhi\tO\n"\tO\n', {"format": "quoted-tsv"}, ["\tO\nhi\tO\n"]),
        ("a.tsv", "review\nHi there, world\nGood, thanks\n", {}, ["Hi there, world", "Good, thanks"]),
        ("a.csv", "kind,message\nphoto,At the sea\ntext,Hello\n", {}, ["At the sea", "Hello"]),
        ("a.csv", "note\nOne two\ntext\nThree\n", {}, ["One two", "text", "Three"]),
        ("a.csv", "review,label\nGood film,label\nBad film,x\n", {}, ["Good film", "Bad film"]),
        ("a.csv", "Made by,Ann Lee\n\nid,text\n1,a\n2,b\n", {}, ["a", "b"]),
        ("a.tsv", "Notes of May\n\nnote\nOne two\nThree\n", {"text_field": "note"}, ["One two", "Three"]),
        ("a.csv", "Note\nOne two\n\nThree\nFour\n", {}, ["One two", "Three", "Four"]),
        ("a.csv", "Reviews, May 2024\ntext,label\nGood,pos\n", {}, ["Good"]),
        ("a.csv", "Reviews, May\n,text,label\n0,a,x\n1,b,y\n", {}, ["a", "b"]),
        ("a.csv", "Notes\nname,note\nAnn,One two\n", {}, ["One two"]),
        ("a.csv", ",note\n0,One two\n1,Three\n", {}, ["One two", "Three"]),
        (
            "a.csv",
            "review\nIt is long, as you can see.\nSo is, I think, this.\n",
            {},
            ["It is long, as you can see.", "So is, I think, this."],
        ),
        ("a.tsv", "# Source: here\nnote\nOne two\nThree\n", {}, ["One two", "Three"]),
        ("a.csv", "Review Text,Mood\nGood film,pos\nBad film,neg\n", {}, ["Good film", "Bad film"]),
        ("a.csv", "my note,tag\ngood film,pos\n", {"text_field": "my note"}, ["good film"]),
        ("a.csv", "id,What did you like most about the course this year?\n1,The labs\n", {}, ["The labs"]),
        ("a.csv", "Name,What did you like most about it?\nAnn,The labs\n", {}, ["The labs"]),
        ("a.csv", "uuid,body\n3f2a9c1e-77aa-4b1d-9c3e-aa12bc34de56,Two words\n", {}, ["Two words"]),
        ("a.json", '{"articles": [{"text": "hello there"}, {"text": "good day"}]}', {}, ["hello there", "good day"]),
        ("a.json", '{"n": 2, "hits": {"docs": [{"body": "a b"}, {"body": "c d"}]}}', {}, ["a b", "c d"]),
        (
            "a.json",
            '{"body": "One article", "authors": [{"name": "Lee"}, {"name": "Kim"}]}',
            {"text_field": "body"},
            ["One article"],
        ),
        (
            "a.json",
            '{"chat": [{"role": "a", "says": "b c"}, {"role": "d", "says": "e"}]}',
            {"text_field": "chat.says"},
            ["b c\ne"],
        ),
        ("a.json", '{"lines": ["a b", "c d"]}', {"text_field": "lines"}, ["a b\nc d"]),
        ("a.conllu", CONLLU, {}, ["Hei, maailma", "Vamos al mar."]),
        ("a.md", "\n  # A\nb\n \nc\n", {"document": "file"}, ["  # A\nb\n \nc"]),
        ("a.md", "\n  # A\nb\n \nc\n", {"document": "paragraph"}, ["  # A\nb", "c"]),
        ("a.md", "\n  # A\nb\n \nc\n", {"document": "line"}, ["  # A", "b", "c"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_shapes(read, name, data, options, expected):
    assert read(name, data, **options) == expected


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "SECRET\n', {}, "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "SECRET"}', {}, r"line 2: .*no field 'text' \(it has: other\)"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', {}, "line 2: .*holds a number"),
        ("a.jsonl", '{"text": "SECRET \\ud800"}', {}, "line 1: .*surrogate"),
        ("a.jsonl", '{"title": "A SECRET", "body": "My SECRET"}', {}, "title, body. Choose with --text-field"),
        ("a.jsonl", '{"a": {"b": "SECRET"}}', {"text_field": "c"}, "no field 'c'. Give --text-field one of: a.b"),
        ("a.csv", "id\n1\n2\n", {}, "no field that holds text"),
        ("a.jsonl", '{"a": 1}', {}, "no field that holds text"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 300 + "]" * 300 + "}", {}, "line 1: .*200 levels"),
        ("a.json", "[" * 100_000, {}, "line 1: .*200 levels"),
        ("a.json", '[\n{"text": "a"},\n{"text": SECRET}]', {}, "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "SECRET"}', {"on_error": "skip"}, "line 2: the JSON array is cut off"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,SECRET, unquoted\n', {}, "line 4: the row has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"SECRET\n3,b\n', {"on_error": "skip"}, "line 3: a quote opens"),
        ("a.csv", "1,This SECRET is a sentence.\n2,And so is this.\n", {}, "no header row"),
        ("a.tsv", 'text\tlabel\n"\tO\nSECRET\tO\n\n"\tO\n', {}, "line 2: either .*quoted-tsv.*unquoted-tsv"),
        ("a.tsv", "n\ttext\n" + "1\ta\n" * 1500 + '2\t"SECRET\n3\tb"\n', {}, "line 1502: either"),
        ("a.csv", "SECRET film,pos\nbad film,neg\nok film,pos\n", {}, "may have no header row"),
        ("a.csv", "a SECRET,1\nbad film,2\nok film,3\n", {}, "may have no header row"),
        ("a.csv", "review\nA SECRET,world\nGood stuff,thanks\n", {}, "quote the cells"),
        ("a.csv", "About,About,Content\nid,year,text\n1,2024,SECRET\n", {}, "line 1 could be data"),
        ("a.csv", "Details,,Values\nid,note,score\n1,A SECRET,4\n", {}, "line 1 could be data"),
        ("a.csv", "0,Great\n1,A SECRET came late.\n2,It works.\n", {}, "line 1 could be data"),
        ("a.csv", "spam,Thanks\nham,A SECRET came late.\nham,It works.\n", {}, "line 1 could be data"),
        ("a.csv", "Kommentar;Preis, netto\nA SECRET;1,5\n", {}, "--format comma-csv or --format semicolon-csv"),
        ("a.csv", "id,text,,\n1,Good,,\n2,Nice, but a SECRET, too\n", {}, "line 3: the row has 4 cells"),
        ("a.json", '{"body": "A SECRET", "by": [{"name": "Lee"}]}', {}, "either one document in parts"),
        ("a.json", '{"chat": [{"role": "a", "says": "SECRET"}]}', {}, "either one document in parts"),
        ("a.csv", "Is it a SECRET?,card\nWhere is it?,cash\n", {}, "no header row"),
        ("a.csv", '"id" "text"\n"1" 7 "SECRET"\n', {}, "write.csv"),
        ("a.tsv", '"id"\t"text"\n7\t"Say \\"SECRET\\" now"\n', {}, "line 2: .*write.csv"),
        ("a.tsv", "id\ttext\n1\t7\tSECRET\n", {}, "line 2: .*write.csv"),
        ("a.json", '{"text": ["a SECRET", "c d"], "by": [{"name": "Lee"}]}', {}, r"either one document.*\(text, by\)"),
        ("a.json", '{"columns": ["text"], "data": [["SECRET"]]}', {}, "orient='records'"),
        ("a.csv", "Made by,A SECRET\nid,text\nx,a\n", {}, "line 1 could be data"),
        ("a.csv", "organism,sequence\nHomo SECRET,MKTAYIAKQRQ\nMus musculus,MSDNGPQNQRN\n", {}, "organism, sequence"),
        ("a.json", '{"posts": ["A SECRET", "b c"]}', {}, "either one document in parts"),
        ("a.jsonl", '{"input_ids": [5, 6], "source": "a SECRET"}\n' * 2, {}, r"token ids \(input_ids\)"),
        ("a.conll", "@me\tO\nSECRET\tB-thing\n\nIt\tO\n", {}, "columns of annotation"),
        ("a.csv", "text,text\nA SECRET,My SECRET\n", {}, "text#1, text#2"),
        ("a.txt", b"a\nb\n\nc\nSECRET \xff\n", {"document": "passage"}, "a.txt, line 5: a byte is not valid"),
        ("a.txt", bytes(range(256)) * 9, {}, "binary data"),
        ("a.zip", b"PK\3\4SECRET", {}, "Unpack"),
        ("a.parquet", b"SECRET", {}, "not a parquet file"),
        ("a.txt", "a", {"encoding": "klingon"}, "--encoding klingon is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_faults_name_the_place_and_never_the_text(read, name, data, options, message):
    with pytest.raises(UserError, match=message) as caught:
        read(name, data, **options)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("bad", ["not json", '{"text": "cut', "[1, 2]", "7"])
@pytest.mark.parametrize("line", [1, 2, 3])
def test_a_bad_line_anywhere_is_skipped_alone(read, bad, line):
    lines = ['{"text": "a"}', '{"text": "b"}']
    lines.insert(line - 1, bad)
    found = read("a.jsonl", "\n".join(lines), on_error="skip")
    assert f"a.jsonl, line {line}: " in found.pop(line - 1)
    assert found == ["a", "b"]


def test_unused_columns_may_hold_anything(read):
    not_utf8 = pa.array([b"\xff", b"ok"]).view(pa.string())
    data = pa.table({"at": pa.array([2**62, 0], pa.timestamp("ms")), "raw": not_utf8, "text": ["a", "b"]})
    assert read("a.arrow", columnar("new_file", data)) == ["a", "b"]
    with pytest.raises(UserError, match="row 1: a byte is not valid"):
        read("a.arrow", columnar("new_file", data), text_field="raw")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(f"a.jsonl{suffix}" for suffix in COMPRESSORS), *BINARY])
def test_a_file_cut_anywhere_is_an_error(read, name):
    data = BINARY.get(name) or COMPRESSORS[name.removeprefix("a.jsonl")](JSONL.encode())
    for size in range(0, len(data), 24 if name in BINARY else 1):
        with pytest.raises(UserError, match=r"cut.off"):
            read(name, data[:size], on_error="skip")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_second_stream_is_an_error(read, suffix):
    stream = COMPRESSORS[suffix](JSONL.encode())
    with pytest.raises(UserError, match="damaged"):
        read(f"a.jsonl{suffix}", stream + b"?" + stream[1:])


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", "text\n"), ("a.txt", "")]
)
def test_a_huge_record_is_refused_before_its_end(read, name, start):
    megabyte = gzip.compress(b"x" * 1_000_000)
    never_reached = b"damage"
    with pytest.raises(UserError, match=f"over the limit of {MAX_RECORD_CHARS:,}"):
        read(f"{name}.gz", gzip.compress(start.encode()) + megabyte * 80 + never_reached)


def test_a_cell_of_many_lines_is_measured_to_the_character(read, monkeypatch, request):
    cell = 'say "hi"\n' * 1100 + "x" * 200
    data = table([{"id": 1, "text": "a"}] * 1200 + [{"id": 2, "text": cell}, {"id": 3, "text": "b"}])
    monkeypatch.setattr("data_prep.sources.tables.MAX_RECORD_CHARS", 0)
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit(len(cell))))
    assert read("a.csv", data) == ["a"] * 1200 + [cell, "b"]
    csv.field_size_limit(len(cell) - 1)
    with pytest.raises(UserError, match="line 1202: the record is over the limit"):
        read("a.csv", data)
    with pytest.raises(UserError, match="line 1202: a quote opens"):
        read("a.csv", data[: data.index("xxx")] + "y\n" * 20, on_error="skip")


@pytest.mark.parametrize(
    ("name", "unit"), [("a.txt.gz", "word "), ("a.json.gz", f'"{"word " * 999}",')], ids=["txt", "json"]
)
def test_one_long_line_takes_bounded_memory(tmp_path, name, unit):
    start, end = (b"[", b'""]') if "json" in name else (b"", b"")
    body = gzip.compress(unit.encode() * (1_000_000 // len(unit)))
    (tmp_path / name).write_bytes(gzip.compress(start) + body * 20 + gzip.compress(end))
    tracemalloc.start()
    words = sum(record.fields["text"].count("word") for record in read_records(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words == 20 * (1_000_000 // len(unit)) * unit.count("word")
    assert peak < 5_000_000


@quick
@given(
    st.lists(st.lists(ANY_CHARACTER).map("".join), min_size=1, max_size=6),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 40),
)
def test_json_keeps_any_text_at_any_chunk_size(read, monkeypatch, texts, indent, escape, chunk):
    rows = [{"text": text, "n": 12345.5} for text in texts]
    assert read("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=escape) for row in rows)) == texts
    array = json.dumps(rows, indent=indent, ensure_ascii=escape)
    records = json_files._values("a", iter([array[start : start + chunk] for start in range(0, len(array), chunk)]))
    assert [record.fields for record in records] == rows


@quick
@given(st.lists(st.text(' ab,;|\t"\né漢'), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_tables_keep_any_text(read, texts, delimiter):
    assert read("a.csv", table([{"id": id, "text": text} for id, text in enumerate(texts)], delimiter)) == texts


@quick
@given(st.text("ab é\n\n", max_size=200), st.integers(1, 30))
def test_passages_are_bounded_lose_nothing_and_ignore_chunking(read, monkeypatch, text, chunk):
    monkeypatch.setattr(plain_text, "PASSAGE_CHARS", 5)
    monkeypatch.setattr(plain_text, "MAX_PASSAGE_CHARS", 20)
    text = "a " * 2100 + text  # past what is read at once to find the encoding
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 1 << 16)
    passages = read("a.txt", text, document="passage")
    assert max(map(len, passages)) <= 20
    assert "".join("".join(passages).split()) == "".join(text.split())
    monkeypatch.setattr(decoding, "CHUNK_BYTES", chunk)
    assert read("a.txt", text.replace("\n", "\r\n"), document="passage") == passages


def test_passages_end_at_blank_lines(read):
    paragraph = "A line of text.\n" * 99 + "The end."
    assert read("a.txt", "\n \n".join([paragraph] * 7), document="passage") == [
        "\n \n".join([paragraph] * count) for count in (3, 3, 1)
    ]


def test_strays_in_a_folder_are_skipped_and_listed(tmp_path):
    (tmp_path / "sub").mkdir()
    wanted = [
        write_jsonl(tmp_path / name, [name]) for name in ("a[1].jsonl", "lorem_ipsum.txt", "part-00000", "sub/b.JSONL")
    ]
    strays = {
        "SHA256SUMS.txt": b"0",
        "README.md": b"# Data",
        ".DS_Store": b"x",
        "logo.png": bytes(range(99)),
        "get.py": b"x = 1",
        "a.txt~": b"x",
    }
    for name, data in strays.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    found = discover([tmp_path, wanted[0]], ReadOptions())
    assert [source.path for source in found.sources] == wanted
    assert sorted(found.skipped) == sorted(str(tmp_path / name) for name in strays)
    assert [each.text for each in documents([f"{tmp_path}/*.py", tmp_path / "README.md"])] == ["x = 1", "# Data"]


def test_missing_inputs(tmp_path):
    for inputs, message in [("owner/name", "write hf:owner/name"), (tmp_path, "holds no text"), ([], "No input")]:
        with pytest.raises(UserError, match=message):
            documents(inputs)


def test_records_keep_their_other_fields_and_place(tmp_path):
    (tmp_path / "a.csv").write_text('Survey\nReview Text;Label\n"a\nb";007\nc;NA\n')
    records = list(read_records(tmp_path / "a.csv", ReadOptions(columns=("label",))))
    found = [(text_of(record, "review_text"), value_of(record, "label"), record.place) for record in records]
    assert found == [("a\nb", "007", f"{tmp_path}/a.csv, line 3"), ("c", "NA", f"{tmp_path}/a.csv, line 5")]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "table"])
@pytest.mark.parametrize("index", [None, list("uvwxyz")])
def test_every_way_that_pandas_saves_json(read, orient, index):
    import pandas

    assert read("a.json", pandas.DataFrame(ROWS, index=index).to_json(orient=orient)) == TEXTS


@quick
@given(st.lists(st.text('ab ",', min_size=1).filter(str.strip), min_size=1, max_size=6))
def test_a_tsv_that_never_quotes_keeps_every_row_or_is_refused(read, texts):
    data = "text\tlabel\n" + "".join(f"{text}\tO\n" for text in texts)
    assert read("a.tsv", data, format="unquoted-tsv") == texts
    try:
        assert len(read("a.tsv", data)) == len(texts)
    except UserError as error:
        assert "--format unquoted-tsv" in str(error)


@quick
@given(st.lists(st.sampled_from(["text", "label", "Text", "photo", "two words"]), min_size=1, max_size=6))
def test_no_cell_displaces_the_header(tmp_path, cells):
    (tmp_path / "a.csv").write_text("kind,label\n" + "".join(f"{cell},{cell}\n" for cell in cells))
    for columns in [(), ("label",), ("text", "label")]:
        records = read_records(tmp_path / "a.csv", ReadOptions(columns=columns))
        assert [record.fields["kind"] for record in records] == cells


def test_a_file_cut_short_while_it_is_read_is_an_error(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("A line of text.\n" * 100_000)
    records = read_records(path)
    next(records)
    path.write_text("A line of text.\n")
    with pytest.raises(UserError, match="changed while it was being read"):
        list(records)


def test_utf16_without_a_mark_or_a_latin_start_can_be_named(read):
    assert read("a.txt", "“Hi,” she said.".encode("utf-16-le"), encoding="utf-16-le") == ["“Hi,” she said."]


NAMES = ["text", "Review", "id", "label", "Preis, netto", "Wer", "a;b", "2024", "Tell us what you thought.", "my note"]
COLUMNS = [
    ["0", "1", "7", "42", "2024"],
    ["1,5", "20,75", "3,0"],
    ["text", "Text", "image", "label", "spam", "ham", ""],
    [
        "Thanks",
        "Great product",
        "Hello,world",
        "Good, but late",
        "One; two",
        'Say "hi"',
        "a|b",
        "It came late.\nAgain.",
    ],
]


def test_a_generated_table_is_read_right_or_refused():
    pick = random.Random(0)
    right = ordinary = 0
    for _ in range(600):
        delimiter = pick.choice(",;\t|")
        columns = pick.sample([COLUMNS[3], *pick.choices(COLUMNS, k=3)][: (width := pick.randint(1, 4))], width)
        rows = [[pick.choice(column) for column in columns] for _ in range(pick.randint(3, 12))]
        header = pick.sample(NAMES, width) if pick.random() < 0.8 else None
        if not header and {"text", "Text", "label"} & set(rows[0]):
            continue  # no reader could tell that row from a header
        titles = pick.choice([[], [], [["Export of May"], []], [["Notes", *[""] * (width - 1)], []]][: 3 + (width > 1)])
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([*titles, *[header] * bool(header), *rows, []])
        is_ordinary = header and "text" in header and not any("text" in row for row in rows)
        ordinary += bool(is_ordinary)
        try:
            records = list(read_records("a.csv"))
        except UserError:
            assert not is_ordinary, Path("a.csv").read_text()
            continue
        if not any(record.problem for record in records):
            found = [list(records[0].fields), *(list(record.fields.values()) for record in records)]
            assert found == [header, *rows], Path("a.csv").read_text()
            right += 1
    assert right > 2 * ordinary > 120


def files_read(names, inputs="in", **options):
    for name in names.split():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(b"\5\0" * 50 if name.endswith((".bin", ".ds", ".index", ".npy")) else b'"Hi you"')
    return " ".join(source.name.removeprefix("in/") for source in discover(inputs, ReadOptions(**options)).sources)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("data/train-00000-of-00001.jsonl data/test-00000-of-00001.jsonl", {}, "data/train-00000-of-00001.jsonl"),
        ("train.bin val.bin", {}, "train.bin"),
        ("web_train_01.bin web_val_00.bin", {"inputs": "in/*.bin"}, "web_train_01.bin"),
        ("train/a.txt test/a.txt dev/b.txt", {}, "train/a.txt"),
        ("notes.txt test.txt", {}, "notes.txt"),
        ("blood_test.txt contest.txt dev/a.txt", {}, "blood_test.txt contest.txt dev/a.txt"),
        ("test-0.txt test-1.txt", {}, "test-0.txt test-1.txt"),
        ("test/a.txt test/b.txt train/a.txt", {"inputs": "in/test"}, "test/a.txt test/b.txt"),
        ("test.txt train.txt", {"all_splits": True}, "test.txt train.txt"),
        ("0.ds 0.ds.index 0.ds.metadata", {}, "0.ds"),
        ("0.ds 0.ds.index 0.ds.metadata", {"format": "uint16"}, "0.ds"),
        ("a.jsonl a.jsonl.sha a.meta.json vocab.txt", {}, "a.jsonl"),
        ("a.bin notes.txt", {"format": "bin"}, "a.bin"),
        ("a.bin notes.txt", {"format": "text"}, "notes.txt"),
    ],
)
def test_other_splits_and_side_files_in_a_folder_are_left_out(names, options, expected):
    assert files_read(names, **options) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [("a.bin notes.txt", "--format bin"), ("a.npy get.py", "--format bin"), ("dev.txt test.txt", "no train split")],
)
def test_a_folder_with_two_readings_is_refused(names, message):
    with pytest.raises(UserError, match=message):
        files_read(names)
