"""Made-up text, and small helpers that the tests of `data_prep` share."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

FIXTURE = Path(__file__).parent.parent / "fixtures" / "corpus-v1"
TOKENIZER = FIXTURE / "tokenizer"

ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "cow": "moos", "frog": "croaks", "bee": "buzzes"}
COLOURS = ["black", "white", "brown", "grey", "golden", "spotted"]
PLACES = ["in the barn", "by the river", "on the hill", "under the bridge", "near the mill", "behind the school"]
TIMES = ["at dawn", "at noon", "all night", "in winter", "every day", "after the rain"]

AWKWARD = [
    "Plain English, isn't it? I'LL say 3.14159 and 1,000,000.",
    "   indented\n\n\tcode():  return  x\r\n\r\n  ",
    "हिन्दी में लिखा हुआ वाक्य। ภาษาไทยไม่มีช่องว่าง Ọjọ́ àìkú ẹ̀kọ́",
    "漢字とかな、한국어. Ελληνικά ΣΟΦΟΣ, русский, العَرَبِيَّة, עִבְרִית",
    "e\u0301 vs é, \u0301 alone, ﬃ Ⅻ ㎏ İı ß ẞ \u00a0\u2009\u3000 gaps\u2028here\x85and\x0bthere\x0cand\x1cso",
    "🧑🏿‍🚀🏳️‍🌈 \u200b\u00ad\ufeff\ufffd \0\x07\x1b[31m \U0010fffd end",
    'NA null 007 1e5 2024-01-02 TRUE =SUM(A1) "quoted" \\n {}',
    "w" * 500 + " " * 100 + "!" * 200 + "\n" * 30 + "0" * 64,
    "|||EMAIL_ADDRESS||| [unused1] ##ing ▁word Ġword",
]


def stories(count, seed=0):
    """Distinct short documents in which each animal makes its own sound."""
    pick = random.Random(seed).choice

    def sentence():
        animal = pick(list(ANIMALS))
        return f"The {pick(COLOURS)} {animal} {ANIMALS[animal]} {pick(PLACES)} {pick(TIMES)}."

    return [" ".join([f"Day {day}.", *(sentence() for _ in range(pick([2, 3, 5, 8])))]) for day in range(count)]


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def copies_at_each_rename(folder):
    """Collect copies of the folder as a kill would leave it. A shard's four files count as one."""
    copies, replace = [], os.replace

    def replace_and_copy(source, target):
        replace(source, target)
        if Path(target).suffix not in (".ends", ".sums", ".origins"):
            copies.append(Path(shutil.copytree(folder, f"killed-{len(copies)}")))

    with patch("os.replace", replace_and_copy):
        yield copies


def without_torch():
    """Return variables that hide torch from a new process: `prep` needs none, and importing it takes seconds."""
    Path("site").mkdir(exist_ok=True)
    Path("site/sitecustomize.py").write_text(
        "from importlib import util\n"
        "find = util.find_spec\n"
        "util.find_spec = lambda name, package=None: None if name == 'torch' else find(name, package)\n"
    )
    return {"PYTHONPATH": str(Path("site").resolve())}


def as_first_release(folder, **counts):
    """Take out of a manifest what the first release did not write."""
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    for key in ("release", "document_start", "settings", "hashes"):
        del manifest[key]
    manifest["counts"] |= counts
    Path(folder, "manifest.json").write_text(json.dumps(manifest))


def decoded(corpus, split="train"):
    tokenizer = corpus.load_tokenizer()
    return [tokenizer.decode(ids.tolist()) for ids in corpus.documents(split)]


SCRIPTS = {  # letters, how many make a word, and what stands between words
    "latin": ("abcdefghijklmnopqrstuvwxyz", 5, " "),
    "chinese": ([chr(code) for code in range(0x4E00, 0x5600)], 2, ""),
    "thai": ([chr(code) for code in range(0x0E01, 0x0E2F)], 4, ""),
    "dna": ("ACGT", 4, ""),
}


def nonsense(count, words=60, seed=0, script="latin"):
    """Texts that share no run of words."""
    letters, length, space = SCRIPTS[script]
    choices = random.Random(seed).choices
    return [space.join("".join(choices(letters, k=length)) for _ in range(words)) for _ in range(count)]


def with_copies(count, seed=0):
    """Texts, and among them exact copies, near-copies, and near-copies of those."""
    pick = random.Random(seed).choice
    texts = []
    for text in nonsense(count, seed=seed):
        earlier = pick(texts or [text])
        texts.append(pick([text, text, earlier, f"{earlier} {text[:5]}", f"{text[:17]} {earlier[18:]}"]))
    return texts
