"""eval.prompts: what the model makes of the user's own texts. It draws no random number and changes no state."""

import re
from itertools import count

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from data_prep.common.errors import UserError
from data_prep.sources.decoding import find_bad_character
from pipeline.config.families import DENOISE
from pipeline.model.build import ModelSpec
from pipeline.model.likelihood import DEFAULT_WINDOW, causal_opening, logits_at, longest_row

GAP = "[MASK]"
GUESSES = 5
NEW_TOKENS = 32


class Prompts:
    def __init__(self, texts: list[str], spec: ModelSpec) -> None:
        self.texts = texts
        self.spec = spec
        self.tokenizer = spec.tokenizer
        if texts and not spec.family.is_language_model:
            raise UserError("eval.prompts needs a model that predicts text, which this task's does not. Drop it.")
        self.longest = longest_row(spec, DEFAULT_WINDOW) if texts else 0
        self.ids = [self._encoded(text, f"eval.prompts: prompt {number}") for number, text in enumerate(texts, 1)]

    def completions(self, model: PreTrainedModel) -> dict[str, str]:
        """By prompt. The number of passes does not depend on what comes out, since each may be a collective."""
        rows = [torch.tensor(ids, device=model.device) for ids in self.ids]
        if self.spec.family.is_framed:
            found = [self._guesses(model, row) for row in rows]
        else:
            generate = self._decoded if self.spec.family.is_encoder_decoder else self._continued
            found = [self._as_text(ids) for ids in generate(model, rows).tolist()]
        return dict(zip(self.texts, found, strict=True))

    def _encoded(self, text: str, place: str) -> list[int]:
        family = self.spec.family
        tokenizer = self.tokenizer
        bad = find_bad_character(text)
        if bad:
            raise UserError(f"{place}: {bad[1]}.")
        if family.shifts_labels:
            if GAP in text:
                raise UserError(f"{place} has a {GAP}, which a causal model cannot fill. End the prompt before it.")
            opening = causal_opening(tokenizer)
            ids = opening + tokenizer.encode(text, add_special_tokens=False, verbose=False)
        else:
            ids = tokenizer.encode(self._with_gaps(text), verbose=False)
        if family.is_framed and tokenizer.mask_token_id not in ids:
            raise UserError(f"{place} has no {GAP} for the model to fill. Write one, as in 'Paris is in {GAP}.'")
        most = self.longest - family.shifts_labels  # a continuation needs room
        if not 0 < len(ids) <= most:
            raise UserError(f"{place} has {len(ids)} tokens, and this model takes from 1 to {most}.")
        return ids

    def _with_gaps(self, text: str) -> str:
        """In the model's own spelling. A hidden token holds the space before it."""
        family = self.spec.family
        mask = self.tokenizer.mask_token if family.is_framed or family is DENOISE else None
        numbers = count()
        return re.sub(r" ?" + re.escape(GAP), lambda _: mask or f"<extra_id_{next(numbers)}>", text)

    def _guesses(self, model: PreTrainedModel, ids: Tensor) -> str:
        """A line for each gap."""
        gaps = (ids == self.tokenizer.mask_token_id).nonzero().flatten().tolist()
        logits = logits_at(model, {"input_ids": ids[None]}, [0] * len(gaps), gaps)
        best = self._known(logits.float().softmax(dim=-1)).topk(GUESSES)
        lines = []
        for tokens, shares in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            words = [self.tokenizer.decode([token]) for token in tokens]
            guesses = [f"{word.strip() or repr(word)} ({share:.1%})" for word, share in zip(words, shares, strict=True)]
            lines.append(", ".join(guesses))
        return "\n".join(lines)

    def _continued(self, model: PreTrainedModel, prompts: list[Tensor]) -> Tensor:
        """Greedily, and without a cache, which not every model has. No position sees the filler to its right."""
        rows = list(range(len(prompts)))
        new = prompts[0].new_empty(len(prompts), 0)
        for _ in range(min(NEW_TOKENS, self.longest - max(map(len, prompts)))):
            texts = [torch.cat(parts) for parts in zip(prompts, new, strict=True)]
            inputs = {"input_ids": pad_sequence(texts, batch_first=True)}
            logits = logits_at(model, inputs, rows, [len(text) - 1 for text in texts])
            new = torch.cat([new, self._known(logits).argmax(dim=-1, keepdim=True)], dim=1)
        return new

    def _decoded(self, model: PreTrainedModel, prompts: list[Tensor]) -> Tensor:
        """Greedily, by an encoder-decoder."""
        rows = list(range(len(prompts)))
        inputs = {
            "input_ids": pad_sequence(prompts, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True),
        }
        # The model knows what its decoder starts from. mBART's takes it from the end of the labels.
        ending = torch.stack([prompt[-1:] for prompt in prompts])
        new = model.prepare_decoder_input_ids_from_labels(labels=ending)
        copied = max(map(len, prompts)) if self.spec.family is DENOISE else 0  # it writes out the whole text
        for last in range(min(NEW_TOKENS + copied, self.longest)):
            logits = logits_at(model, inputs | {"decoder_input_ids": new}, rows, [last] * len(rows))
            new = torch.cat([new, self._known(logits).argmax(dim=-1, keepdim=True)], dim=1)
        return new[:, 1:]

    def _known(self, scores: Tensor) -> Tensor:
        """An output layer is often padded with ids that stand for no token."""
        return scores[:, : len(self.tokenizer)]

    def _as_text(self, ids: list[int]) -> str:
        """Up to and with the end of the text."""
        end = ids.index(self.tokenizer.eos_token_id) + 1 if self.tokenizer.eos_token_id in ids else len(ids)
        return self.tokenizer.decode(ids[:end])
