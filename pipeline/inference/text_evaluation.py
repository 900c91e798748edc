"""`pretrain eval --text`: a run's evaluation over whole files, which are cut into blocks as they are read."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from data_prep.building.settings import Settings
from data_prep.common.errors import UserError
from data_prep.common.notices import log, progress
from data_prep.tokenizing.loading import find_document_start, find_framing
from pipeline.config import EvalConfig, ModelConfig, ObjectiveConfig
from pipeline.data.hashing import mix
from pipeline.inference.trained_model import load_trained
from pipeline.model.build import ModelSpec
from pipeline.model.likelihood import MOST_LOGITS, causal_opening, check_ids, longest_row, plain_encoder
from pipeline.model.scorer import Scorer, Scoring
from pipeline.monitor.evaluation import loss_metrics
from pipeline.objectives import BUILT_IN, CheckedObjective
from pipeline.pretraining.texts import Texts


@torch.no_grad()
def evaluate_text(
    config: ModelConfig, texts: Texts, size: int, block_size: int | None = None, mask_rate: float | None = None
) -> dict[str, float]:
    """`size` is the bytes of text. What is not given is as in the model's run, or else has its default."""
    trained = load_trained(config)
    spec = trained.spec
    recorded = trained.settings
    longest = longest_row(spec, block_size or recorded.get("data.block_size") or Settings.block_size)
    if block_size and longest < block_size:
        raise UserError(f"--data.block_size {block_size} is more than the model has positions for: {longest}.")
    name = recorded.get("objective.name", "auto")
    if name not in ("auto", *BUILT_IN):
        log.info(f"The run has an objective of its own. This evaluation uses the built-in one, {spec.family.name}.")
        name = "auto"
    rate = mask_rate or recorded.get("eval.mask_rate") or EvalConfig.mask_rate
    objective = CheckedObjective(ObjectiveConfig(name, rate), spec.family, spec.tokenizer)
    scorer = Scorer(trained.model, Scoring(spec.family)).eval()
    log.info(f"Blocks of {longest} tokens" + ("." if spec.family.shifts_labels else f", with a mask rate of {rate:g}."))

    rows = max(1, min(trained.batch_tokens, MOST_LOGITS // spec.architecture.vocab_size) // longest)
    totals: Counter[str] = Counter()
    for blocks in _batches(texts, size, spec, longest, rows):
        check_ids(blocks, spec)
        keys = np.array([mix(totals["blocks"] + row) for row in range(len(blocks))], np.uint64)
        arrays = objective.collate(blocks, keys)
        score = scorer(**{key: torch.tensor(array, device=trained.model.device) for key, array in arrays.items()})
        totals.update({key: getattr(score, key).item() for key in ("loss_sum", "correct", "targets")})
        totals.update(blocks=len(blocks), tokens=blocks.size)
    if not (targets := totals["targets"]):
        raise UserError("The text is too short to hold a target. Give more text.")

    metrics = loss_metrics("eval", totals["loss_sum"] / targets, totals["correct"] / targets, scorer.scoring)
    if spec.family.shifts_labels:  # its blocks overlap, and each token is a target once
        return metrics | {"eval/bits_per_byte": totals["loss_sum"] / math.log(2) / size, "eval/tokens": targets}
    return metrics | {"eval/tokens": totals["tokens"]}


def _batches(texts: Texts, size: int, spec: ModelSpec, block_size: int, rows: int) -> Iterator[np.ndarray]:
    """Documents are joined and framed as by prep. Unlike there, what is left at the end makes a shorter block."""
    tokenizer = spec.tokenizer
    is_causal = spec.family.shifts_labels
    unframed = "none" if is_causal else None
    framing = find_framing(tokenizer, unframed, None, unframed)
    start = find_document_start(tokenizer, framing)
    encoder = plain_encoder(tokenizer)
    width = block_size - framing.added
    # A causal block begins with the last token of the one before, since its own first is never predicted.
    overlap = int(is_causal)
    stride = width - overlap

    def framed(blocks: np.ndarray) -> np.ndarray:
        for side, token in (((1, 0), framing.opening), ((0, 1), framing.closing)):
            blocks = blocks if token is None else np.pad(blocks, ((0, 0), side), constant_values=token)
        return blocks

    def whole_blocks(stream: np.ndarray, count: int) -> np.ndarray:
        return framed(stream[stride * np.arange(count)[:, None] + np.arange(width)])

    stream = np.array(causal_opening(tokenizer) if is_causal and not start else [], np.int64)
    with progress("Evaluating", size) as advance:
        for entry in texts:
            if entry.texts[0].strip():
                ids = encoder.encode([*entry.texts])[0]
                stream = np.concatenate([stream, start, ids, [framing.separator]], dtype=np.int64, casting="unsafe")
            while len(stream) >= rows * stride + overlap:
                yield whole_blocks(stream, rows)
                stream = stream[rows * stride :]
            advance(entry.size)
    if count := max(0, len(stream) - overlap) // stride:
        yield whole_blocks(stream, count)
    if len(rest := stream[count * stride :]) > 1:  # else it is only the last separator
        yield framed(rest[None])
