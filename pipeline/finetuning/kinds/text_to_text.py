"""A text to generate for each text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.batch import NO_TARGET, Tensors
from pipeline.config.families import SPAN
from pipeline.finetuning.encoding import Encoded, ExampleEncoder
from pipeline.finetuning.example_scores import Scores
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.classification import OneLabel
from pipeline.finetuning.kinds.kind import Answer, Kind, losses_of
from pipeline.finetuning.settings import TEXT_TO_TEXT
from pipeline.model.scorer import Scorer


class TextToText(Kind):
    name = TEXT_TO_TEXT
    family = SPAN
    reader = OneLabel
    headline = "eval/exact_match"
    is_synced = False  # sharded processes must generate equally many tokens
    gives_scores = False  # they take another forward pass

    def encode(self, encoder: ExampleEncoder, examples: Sequence[Example]) -> Encoded:
        targets, cut = encoder.targets([example.label or "" for example in examples])
        return replace(encoder.rows(examples, targets), cut_targets=cut)

    def answer(self, encoder: ExampleEncoder, scorer: Scorer, batch: Tensors) -> list[Answer]:
        losses = _losses(scorer, batch)
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        generated = scorer.model.generate(**inputs, synced_gpus=self.is_synced)[:, 1:]  # without the start token
        tokenizer = encoder.tokenizer
        texts = tokenizer.batch_decode(generated.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        scores = [None] * len(texts)
        if self.gives_scores:
            is_end = generated == tokenizer.eos_token_id
            own = generated.masked_fill(is_end.cumsum(dim=1) > is_end, NO_TARGET)
            scores = _losses(scorer, inputs | {"labels": own}).double().neg().exp().tolist()
        targets = (batch["labels"] != NO_TARGET).sum(dim=1)
        return list(map(Answer, map(str.strip, texts), scores, losses.tolist(), targets.tolist()))

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> Scores:
        pairs = zip(examples, answers, strict=True)
        return Scores(*losses_of(answers), np.array([ours.label.split() == e.label.split() for e, ours in pairs]))


def _losses(scorer: Scorer, batch: Tensors) -> Tensor:
    logits = scorer.model(**scorer.inputs(batch)).logits
    rows = zip(logits, batch["labels"], strict=True)  # one at a time, since fp32 logits of a batch are large
    return torch.stack([functional.cross_entropy(row.float(), labels, reduction="sum") for row, labels in rows])
