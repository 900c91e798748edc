"""What a corpus is made of: how long its documents are, and how much each input gave."""

from collections import Counter
from typing import Any

import numpy as np

from data_prep.building.counts import MAX_SHOWN, unknown_share
from data_prep.corpus import store
from data_prep.corpus.blocks import Stream
from data_prep.corpus.history import read_inputs
from data_prep.corpus.reader import Corpus

SAMPLE = 200  # documents
PERCENTILES = {"shortest": 0, "10%": 10, "25%": 25, "median": 50, "75%": 75, "90%": 90, "99%": 99, "longest": 100}


def composition(corpus: Corpus) -> dict[str, Any]:
    """Over both splits, from where the documents end and came from."""
    folder = corpus.path
    manifest = store.read_manifest(folder)
    inputs = read_inputs(folder, manifest.get("inputs", []))
    added = len(manifest.get("document_start", [])) + 1
    lengths: Counter[int] = Counter()
    documents = np.zeros(len(inputs), np.int64)
    tokens = np.zeros(len(inputs), np.int64)
    for split in store.SPLITS:
        for sizes, origins in Stream(folder, manifest["splits"][split], manifest["dtype"]).sizes():
            lengths.update(dict(np.column_stack(np.unique(sizes - added, return_counts=True)).tolist()))
            if origins is not None:
                np.add.at(documents, origins["input"], 1)
                np.add.at(tokens, origins["input"], sizes)
    counts = manifest["counts"]
    total = sum(counts[split]["tokens"] for split in store.SPLITS)
    fit = counts.get("fit", {})
    return {
        "lengths": _spread(lengths),
        "tokens_per_word": fit["tokens"] / fit["words"] if fit.get("words") else _tokens_per_word(corpus),
        "unknown_share": unknown_share(counts),
        "inputs": [
            {"name": each.name, "documents": count, "tokens": size, "share": size / total}
            for each, count, size in zip(inputs, documents.tolist(), tokens.tolist(), strict=True)
        ],
    }


def describe_composition(facts: dict[str, Any], counts: dict[str, Any]) -> str:
    lines = ["Tokens a document: " + ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items())]
    if not counts.get("fit"):  # otherwise these two are among the counts
        lines.append(f"On a sample: {facts['tokens_per_word']:.2f} tokens a word")
    if not facts["unknown_share"]:
        lines.append("Unknown tokens: none")
    if inputs := sorted(facts["inputs"], key=lambda each: -each["tokens"]):
        lines.append(f"{'share':>10} {'documents':>14} {'tokens':>18}  input")
        lines += ["{share:>10.1%} {documents:>14,} {tokens:>18,}  {name}".format(**each) for each in inputs[:MAX_SHOWN]]
    if rest := inputs[MAX_SHOWN:]:
        lines.append(f"{sum(each['share'] for each in rest):>10.1%} in {len(rest):,} more: see `prep inspect --json`")
    return "\n".join(lines)


def _tokens_per_word(corpus: Corpus) -> float:
    """For a corpus that was imported or is from an earlier release, where `prep` did not measure it."""
    count = corpus.counts["train"]["documents"]
    sample = [corpus.document("train", number)[:1000].tolist() for number in range(0, count, count // SAMPLE + 1)]
    words = sum(len(text.split()) for text in corpus.load_tokenizer().batch_decode(sample))
    return sum(map(len, sample)) / max(1, words)


def _spread(lengths: Counter[int]) -> dict[str, int]:
    found = np.percentile(
        list(lengths), list(PERCENTILES.values()), weights=list(lengths.values()), method="inverted_cdf"
    )
    return dict(zip(PERCENTILES, map(int, found), strict=True))
