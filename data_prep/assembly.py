"""The last step: finished shards -> counts, tokenizer and manifest."""

import shutil
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from data_prep import durable, store
from data_prep.counts import MAX_LISTED, Tally, check_bad_share, describe_drops
from data_prep.errors import UserError
from data_prep.settings import Settings
from data_prep.sources.discovery import Found
from data_prep.tokenizing.loading import TokenizerSnapshot
from data_prep.workspace import Workspace


def assemble(
    workspace: Workspace,
    receipts: list[dict[str, Any]],
    found: Found,
    tokenizer: TokenizerSnapshot,
    framing: store.Framing,
    settings: Settings,
) -> None:
    """Completes the corpus inside the workspace, or refuses one that nothing could be trained on."""
    folder = workspace.folder
    splits = {split: [r["splits"][split] for r in receipts if r["splits"][split]] for split in store.SPLITS}
    paths = (workspace.receipt_path(receipt["part"], receipt["number"], ".npy.gz") for receipt in receipts)
    token_counts: Any = sum(map(store.read_array, paths))
    counts = _counts(receipts, splits, found, settings.block_size - framing.added)
    unknown = tokenizer.unknown_id  # GPT-2's is its separator
    counts["unknown_tokens"] = 0 if unknown in (None, framing.separator) else int(np.sum(token_counts[:, unknown]))
    check_bad_share(counts, settings)
    if not counts["train"]["blocks"]:
        workspace.discard()
        raise UserError(_too_small(counts, settings.block_size))

    names = {shard["name"] for shards in splits.values() for shard in shards}
    for path in (folder / store.SHARDS).iterdir():
        if path.stem not in names:  # left by a kill, or by a back end that was then distrusted
            path.unlink()
    shutil.rmtree(folder / store.TOKENIZER, ignore_errors=True)
    files = {folder / store.TOKENIZER / name: data for name, data in tokenizer.files.items()}
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_bytes(path, data)
    store.write_array(folder / store.TOKEN_COUNTS, token_counts)
    content = {split: [shard["xxh3_128"] for shard in shards] for split, shards in splits.items()}
    manifest = {
        "format": store.FORMAT,
        "version": store.VERSION,
        "fingerprint": store.digest([content, asdict(framing), tokenizer.fingerprint]),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "recipe": folder.name,
        "block_size": settings.block_size,
        "vocab_size": tokenizer.vocab_size,
        "dtype": store.ids_dtype(tokenizer.vocab_size),
        "framing": asdict(framing),
        "counts": counts,
        "files": {
            path.relative_to(folder).as_posix(): path.stat().st_size for path in [folder / store.TOKEN_COUNTS, *files]
        },
        "splits": splits,
    }
    durable.write_json(folder / store.MANIFEST, manifest)


def _counts(receipts: list[dict[str, Any]], splits: dict[str, list[Any]], found: Found, stride: int) -> dict[str, Any]:
    tally = Tally()
    for receipt in receipts:
        tally.add(receipt["tally"])
    counts = tally.as_json()
    for split, shards in splits.items():
        tokens = sum(shard["tokens"] for shard in shards)
        documents = sum(shard["documents"] for shard in shards)
        counts[split] = {"documents": documents, "tokens": tokens, "blocks": tokens // stride}
    counts["files"] = dict(Counter(source.format for source in found.sources))
    counts["skipped_files"] = [f"{path}: {why}" for path, why in found.skipped.items()][:MAX_LISTED]
    counts["skipped_file_count"] = len(found.skipped)
    return counts


def _too_small(counts: dict[str, Any], block_size: int) -> str:
    summary = f"{counts['read']:,} documents read, {describe_drops(counts)}"
    if not counts["train"]["tokens"] and not counts["validation"]["tokens"]:
        return f"The corpus is empty: {summary}. Check the inputs, --text-field and any filters."
    return (
        f"The corpus is too small for one block of {block_size}: {summary}, {counts['train']['tokens']:,} tokens for "
        f"training and {counts['validation']['tokens']:,} for validation. Add text, or lower --block-size."
    )
