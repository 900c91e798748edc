"""`prep --near-duplicates` on planted copies, beside datatrove's MinHash, and on ten times the documents.

    python -m benchmarks.near_duplicates corpus.jsonl --datatrove-python ../datatrove/bin/python

datatrove needs an environment of its own: `pip install datatrove orjson regex nltk spacy "xxhash<4" "tokenizers<1"`.
Each side runs in a fresh process. prep's time includes tokenizing and writing the corpus; datatrove writes text.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.prep import median_prep, run
from benchmarks.results import CORES, report

OVERLAPS = {"above": (0.9, 0.92), "below": (0.58, 0.6)}  # the threshold is 0.8
SHORT_WORDS = 30


def runs_of(text):
    """The exact set, by code that shares nothing with prep's."""
    words = re.findall(r"[^\W_]+", text.lower())
    return set(zip(*(words[start:] for start in range(5)), strict=False))


def edited(text, low, high, rng):
    """With random words replaced until its overlap with the original is in the range. None if it jumps past."""
    original = runs_of(text)
    pieces = re.split(r"(\s+)", text)
    overlap = 1
    while overlap > high:
        for _ in range(max(1, int((overlap - high) * len(original) / 20))):
            pieces[rng.randrange(0, len(pieces), 2)] = "".join(rng.choices("etaoinshrdlu", k=6))
        runs = runs_of("".join(pieces))
        overlap = len(runs & original) / len(runs | original)
    return "".join(pieces) if overlap >= low else None


def plant(texts, count, rng):
    """Kind -> copies, each of another text."""
    originals = (text for text in rng.sample(texts, len(texts)) if len(text) < 20_000 and len(runs_of(text)) >= 50)
    copies = {kind: [] for kind in OVERLAPS}
    for text in originals:
        kind = min(copies, key=lambda kind: len(copies[kind]))
        if len(copies[kind]) == count:
            break
        if copy := edited(text, *OVERLAPS[kind], rng):
            copies[kind].append(copy)
    return copies


def write_inputs(folder, texts, count):
    """Returns each text's id. A file for each core, since datatrove gives each worker whole files."""
    folder.mkdir()
    each = -(-count // CORES)
    ids = [f"{number // each:03d}:{number % each + 1}" for number in range(count)]
    texts = iter(texts)
    for start in range(0, count, each):
        with (folder / f"{start // each:03d}.jsonl").open("w", encoding="utf-8") as file:
            for id, text in zip(ids[start : start + each], texts, strict=False):
                print(json.dumps({"id": id, "text": text}, ensure_ascii=False), file=file)
    return ids


def compare(texts, scratch, options):
    copies = plant(texts, options.planted, random.Random(0))
    kinds = ["original"] * len(texts) + [kind for kind, some in copies.items() for _ in some]
    ids = write_inputs(scratch / "planted", texts + copies["above"] + copies["below"], len(kinds))
    print(f"{len(texts):,} documents and {len(kinds) - len(texts):,} planted copies, {CORES} cores")
    results = {"prep": median_prep(options.tokenizer, scratch / "planted", 3, "prep_minhash", "--kept")}
    if options.datatrove_python:
        results["datatrove"] = run(
            options.datatrove_python, "datatrove_minhash", "", CORES, scratch / "planted", "--kept"
        )
    for tool, result in results.items():
        kept = set(result["kept"])
        gone = [kind for kind, id in zip(kinds, ids, strict=True) if id not in kept]
        row = {"Tool": tool, "MB/s": f"{result['mb_per_s']:.1f}"}
        for kind, (low, high) in OVERLAPS.items():
            row[f"Removed at an overlap of {low} to {high}"] = f"{gone.count(kind):,} of {len(copies[kind]):,}"
        report("near-duplicates", [row | {"Of the originals": f"{gone.count('original'):,} of {len(texts):,}"}])


def multiplied(texts, times):
    """Each round has its words in another order, so it holds new documents. One in ten is then nearly copied."""
    for turn in range(times):
        for number, text in enumerate(texts):
            if number % 10 != 9:
                words = text.split()
                random.Random(turn * len(texts) + number).shuffle(words)
            yield " ".join(words) + " again" * (number % 10 == 9)


def scale(label, texts, scratch, tokenizer):
    results = []
    for times in (1, 10):
        write_inputs(scratch / f"{label}-{times}", multiplied(texts, times), len(texts) * times)
        results.append(median_prep(tokenizer, scratch / f"{label}-{times}", 1, "prep_minhash"))
    small, large = results
    row = {
        "Documents": label,
        "Number": f"{len(texts):,} to {10 * len(texts):,}",
        "MB/s": f"{small['mb_per_s']:.1f} to {large['mb_per_s']:.1f}",
        "Time": f"{large['seconds'] / small['seconds']:.1f}x",
        "Peak memory": f"{large['peak_mb'] / small['peak_mb']:.2f}x",
    }
    report("near-duplicates-scale", [row])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field")
    parser.add_argument("--mb", type=float, default=20, help="how much of it to use")
    parser.add_argument("--planted", type=int, default=1000, help="copies above the threshold, and as many below")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--datatrove-python", help="the Python of an environment with datatrove")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with options.corpus.open("rb") as file:
        texts = [json.loads(line)["text"] for line in file.readlines(int(options.mb * 1e6))]
    half = (text.split() for text in texts[::2])
    short = [
        " ".join(words[end - SHORT_WORDS : end])
        for words in half
        for end in range(SHORT_WORDS, len(words), SHORT_WORDS)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        compare(texts, Path(scratch), options)
        scale("whole", texts, Path(scratch), options.tokenizer)
        scale("short", short, Path(scratch), options.tokenizer)


if __name__ == "__main__":
    main()
