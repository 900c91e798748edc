"""`prep inspect`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from data_prep.building.counts import describe
from data_prep.cli.composition import composition, describe_composition
from data_prep.cli.shared import show
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.corpus import store
from data_prep.corpus.reader import Corpus, open_corpus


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
        store.verify(corpus.path)
        log.info("Every shard matches its checksum.")
    if options.document is not None:
        _show_document(corpus, options.split or "train", options.document, options.json)
        return
    if options.json:
        names = ("fingerprint", "tokenizer_fingerprint", "block_size", "vocab_size", "document_start")
        facts = {name: getattr(corpus, name) for name in names}
        print(
            json.dumps({**facts, "framing": asdict(corpus.framing), **corpus.counts, **composition(corpus)}, indent=1)
        )
        return
    show(describe(corpus.counts, corpus.block_size))
    show(describe_composition(composition(corpus), corpus.counts))
    tokenizer = corpus.load_tokenizer()
    roles = asdict(corpus.framing).items()
    framing = ", ".join(f"{role} {'none' if id is None else tokenizer.convert_ids_to_tokens(id)}" for role, id in roles)
    if corpus.document_start:
        framing += f", document start {' '.join(tokenizer.convert_ids_to_tokens(corpus.document_start))}"
    show(f"Vocabulary: {corpus.vocab_size:,}; {framing}\nFingerprint: {corpus.fingerprint}")
    show("First block:\n" + tokenizer.decode(corpus.blocks("train")[0].tolist()))


def _show_document(corpus: Corpus, split: str, number: int, as_json: bool) -> None:
    if not 0 <= number < (count := corpus.counts[split]["documents"]):
        raise UserError(f"There is no --document {number}: the {split} split has {count:,} documents, counted from 0.")
    ids = corpus.document(split, number)
    origin = corpus.origin(split, number)
    if as_json:
        print(json.dumps({"split": split, "document": number, "origin": origin, "tokens": len(ids)}, indent=1))
        return
    show(f"Document {number} of {split}, {len(ids):,} tokens, from {origin or 'an input that was not recorded'}:")
    show(corpus.load_tokenizer().decode(ids.tolist()))
