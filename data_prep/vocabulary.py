"""Train a tokenizer on a bounded sample of the inputs."""

import heapq
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.console import notice, progress
from data_prep.counts import Tally, check_bad_share, describe_drops
from data_prep.documents import Cleaner, read_documents
from data_prep.durable import writing
from data_prep.errors import UserError
from data_prep.settings import TextSettings
from data_prep.sources.discovery import Inputs, discover
from data_prep.sources.record import require_choice
from data_prep.splitting import content_hash
from data_prep.tokenizing.encoder import Encoder
from data_prep.tokenizing.loading import load_tokenizer
from data_prep.tokenizing.training import KINDS, STYLES, train

PIECE_CHARS = 20_000  # long documents are sampled in pieces
PIECE_OVERHEAD = 50  # in characters, so that a sample of tiny documents is bounded too
MEASURED_CHARS = 500_000
_FILES = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}


@dataclass(frozen=True)
class TokenizerReport:
    vocab_size: int
    trained_chars: int
    measured_chars: int
    is_held_out: bool
    tokens_per_word: float
    unknown_rate: float

    def __str__(self) -> str:
        return (
            f"Vocabulary: {self.vocab_size:,} tokens, from {self.trained_chars:,} characters\n"
            f"On {self.measured_chars:,} {'held-out' if self.is_held_out else 'of those'} characters: "
            f"{self.tokens_per_word:.2f} tokens per word, unknown rate {self.unknown_rate:.3%}"
        )


def train_tokenizer(
    inputs: Inputs,
    *,
    out: str | os.PathLike[str],
    vocab_size: int = 32_000,
    kind: str = "bpe",
    style: str | None = None,
    sample_mb: float = 100,
    overwrite: bool = False,
    **options: Any,
) -> TokenizerReport:
    """Trains a tokenizer and saves it at `out` for `AutoTokenizer`, as `prep tokenizer` does.

    `options` are the flags that say how to read and clean the text, such as `text_field="body"`.
    """
    require_choice("--kind", kind, KINDS)
    require_choice("--style", style, STYLES)
    if not sample_mb > 0:
        raise UserError("--sample-mb must be above 0.")
    folder = Path(out)
    _check_out_folder(folder, overwrite)
    texts = _sample(inputs, TextSettings(**options), folder, sample_mb * 1e6)
    held_count, held_chars = 0, 0
    while held_count < len(texts) // 50 and held_chars < MEASURED_CHARS:
        held_chars += len(texts[held_count])
        held_count += 1
    held, texts = texts[:held_count], texts[held_count:]
    notice(f"Training a {kind} tokenizer on {sum(map(len, texts)) / 1e6:,.1f} million characters.")
    _save(train(texts, vocab_size, kind, style or ("t5" if kind == "unigram" else "encoder")), folder)

    tokenizer = load_tokenizer(folder)  # measure what users will load
    if len(tokenizer) < vocab_size:
        notice(f"The text has only enough variety for {len(tokenizer):,} of the {vocab_size:,} tokens asked for.")
    measured = held or texts
    ids, _ = Encoder(tokenizer, parse_special=False).encode(measured)
    return TokenizerReport(
        vocab_size=len(tokenizer),
        trained_chars=sum(map(len, texts)),
        measured_chars=sum(map(len, measured)),
        is_held_out=bool(held),
        tokens_per_word=len(ids) / sum(len(text.split()) for text in measured),
        unknown_rate=int((ids == tokenizer.unk_token_id).sum()) / max(1, len(ids)),
    )


def _sample(inputs: Inputs, settings: TextSettings, out: Path, limit: float) -> list[str]:
    """The distinct texts with the largest hashes: an even sample of all inputs, whatever their order."""
    found, cleaner, tally = discover(inputs, settings.read_options, out), Cleaner(settings), Tally()
    for path, why in found.skipped.items():
        notice(f"Skipped {path}: {why}.")
    heap: list[bytes] = []
    kept: dict[bytes, str] = {}
    size, floor = 0, b""
    with progress("Sampling", sum(source.size or 0 for source in found.sources) or None) as advance:
        for document in (each for source in found.sources for each in read_documents(source, settings, advance)):
            cleaner.clean(document)
            tally.count(document)
            for start in range(0, 0 if document.dropped else len(document.text), PIECE_CHARS):
                piece = document.text[start : start + PIECE_CHARS]
                if (key := content_hash(piece)) > floor and key not in kept and not piece.isspace():
                    heapq.heappush(heap, key)
                    kept[key] = piece
                    size += len(piece) + PIECE_OVERHEAD
                    while size > limit and len(heap) > 1:
                        floor = heapq.heappop(heap)
                        size -= len(kept.pop(floor)) + PIECE_OVERHEAD
            if document.error and tally.dropped["bad record"] <= 10:
                notice(f"Skipped {document.error}")
    check_bad_share(tally.as_json(), settings)
    summary = f"{tally.read:,} documents read, {describe_drops(tally.as_json())}"
    if not kept:
        raise UserError(f"There is no text to train on: {summary}. Check the inputs, --text-field and any filters.")
    notice(f"{summary}.")
    return [kept[key] for key in sorted(kept)]


def _check_out_folder(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or (names := {path.name for path in folder.iterdir()} - {".partial"}) - _FILES:
        raise UserError(f"--out {folder} holds something other than a tokenizer. Name a new or empty folder.")
    if names and not overwrite:
        raise UserError(f"{folder} already holds a tokenizer. Pass --overwrite to replace it, or choose another --out.")


def _save(tokenizer: Any, folder: Path) -> None:
    partial = folder / ".partial"
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            tokenizer.save_pretrained(partial)
            for name in _FILES:
                (folder / name).unlink(missing_ok=True)
            for path in sorted(partial.iterdir(), reverse=True):  # tokenizer.json last: without it nothing loads
                path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
