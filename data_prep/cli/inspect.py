"""`prep inspect`"""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np

from data_prep.building.counts import MAX_SHOWN, describe, unknown_share
from data_prep.cli.shared import show
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.corpus import store
from data_prep.corpus.blocks import Stream
from data_prep.corpus.manifest import Counts, verify
from data_prep.corpus.reader import Corpus, open_corpus

SAMPLE_DOCUMENTS = 200
PERCENTILES = {"shortest": 0, "10%": 10, "25%": 25, "median": 50, "75%": 75, "90%": 90, "99%": 99, "longest": 100}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("prep inspect", description="Show what a corpus holds, or one of its documents.")
    parser.add_argument("corpus", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object, without any text")
    parser.add_argument("--verify", action="store_true", help="first read every shard and check it for damage")
    parser.add_argument("--document", type=int, metavar="N", help="show document N (from 0), and where it came from")
    parser.add_argument("--split", choices=store.SPLITS, help="of that document (train)")
    options = parser.parse_args(arguments)
    if options.split and options.document is None:
        raise UserError("--split says where --document N is. Give both.")
    corpus = open_corpus(options.corpus)
    if options.verify:
        verify(corpus.path, corpus.manifest)
        log.info("Every shard matches its checksum.")
    if options.document is not None:
        _show_document(corpus, options.split or "train", options.document, options.json)
    elif options.json:
        names = ("fingerprint", "tokenizer_fingerprint", "block_size", "vocab_size", "document_start", "framing")
        facts = {name: getattr(corpus, name) for name in names}
        print(json.dumps(facts | corpus.counts | _composition(corpus), indent=1, default=asdict))
    else:
        _show_corpus(corpus)


def _composition(corpus: Corpus) -> Counts:
    """Measure how long the documents of both splits are, and how much each input gave."""
    lengths: Counter[int] = Counter()
    documents = np.zeros(len(corpus.inputs), np.int64)
    tokens = np.zeros(len(corpus.inputs), np.int64)
    for sizes, origins in Stream(corpus.path, corpus.manifest.shards, corpus.manifest.dtype).sizes():
        unframed = sizes - len(corpus.document_start) - 1
        lengths.update(dict(np.column_stack(np.unique(unframed, return_counts=True)).tolist()))
        if origins is not None:
            np.add.at(documents, origins["input"], 1)
            np.add.at(tokens, origins["input"], sizes)
    weights = list(lengths.values())
    spread = np.percentile(list(lengths), list(PERCENTILES.values()), weights=weights, method="inverted_cdf")
    fit = corpus.counts["fit"]
    if not fit:  # `prep` did not measure it, as for imported ids
        count = corpus.counts["train"]["documents"]
        numbers = range(0, count, count // SAMPLE_DOCUMENTS + 1)
        sample = [corpus.document("train", number)[:1000].tolist() for number in numbers]
        texts = corpus.load_tokenizer().batch_decode(sample)
        fit = {"tokens": sum(map(len, sample)), "words": sum(len(text.split()) for text in texts)}
    total = sum(shard.tokens for shard in corpus.manifest.shards)
    return {
        "lengths": dict(zip(PERCENTILES, map(int, spread), strict=True)),
        "tokens_per_word": fit.get("tokens", 0) / max(1, fit.get("words", 0)),
        "unknown_share": unknown_share(corpus.counts),
        "inputs": [
            {"name": each.name, "documents": count, "tokens": size, "share": size / total}
            for each, count, size in zip(corpus.inputs, documents.tolist(), tokens.tolist(), strict=True)
        ],
    }


def _show_corpus(corpus: Corpus) -> None:
    show(describe(corpus.counts, corpus.block_size))
    facts = _composition(corpus)
    show("Tokens a document: " + ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items()))
    if not corpus.counts["fit"]:  # otherwise this is among the counts
        show(f"On a sample: {facts['tokens_per_word']:.2f} tokens a word")
    if not facts["unknown_share"]:
        show("Unknown tokens: none")
    inputs = sorted(facts["inputs"], key=lambda each: -each["tokens"])
    if inputs:
        show(f"{'share':>10} {'documents':>14} {'tokens':>18}  input")
    for each in inputs[:MAX_SHOWN]:
        show("{share:>10.1%} {documents:>14,} {tokens:>18,}  {name}".format(**each))
    rest = inputs[MAX_SHOWN:]
    if rest:
        show(f"{sum(each['share'] for each in rest):>10.1%} in {len(rest):,} more: see `prep inspect --json`")
    tokenizer = corpus.load_tokenizer()
    roles = asdict(corpus.framing).items()
    framing = ", ".join(f"{role} {'none' if id is None else tokenizer.convert_ids_to_tokens(id)}" for role, id in roles)
    if corpus.document_start:
        framing += f", document start {' '.join(tokenizer.convert_ids_to_tokens(corpus.document_start))}"
    show(f"Vocabulary: {corpus.vocab_size:,}; {framing}\nFingerprint: {corpus.fingerprint}")
    show("First block:\n" + tokenizer.decode(corpus.blocks("train")[0].tolist()))


def _show_document(corpus: Corpus, split: str, number: int, as_json: bool) -> None:
    count = corpus.counts[split]["documents"]
    if not 0 <= number < count:
        raise UserError(f"There is no --document {number}: the {split} split has {count:,} documents, counted from 0.")
    ids = corpus.document(split, number)
    origin = corpus.origin(split, number)
    if as_json:
        print(json.dumps({"split": split, "document": number, "origin": origin, "tokens": len(ids)}, indent=1))
        return
    show(f"Document {number} of {split}, {len(ids):,} tokens, from {origin or 'an input that was not recorded'}:")
    show(corpus.load_tokenizer().decode(ids.tolist()))
