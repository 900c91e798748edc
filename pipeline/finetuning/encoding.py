"""Examples -> token ids, and token ids -> padded arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from transformers import BatchEncoding, PreTrainedTokenizerBase

from pipeline.batch import NO_TARGET, Arrays
from pipeline.finetuning.examples import Example, refuse

CHUNK = 1024
Column = list[np.ndarray]


@dataclass(frozen=True)
class Encoded:
    """Examples as the stock model's keyword arguments, unpadded. A class is an array without dimensions."""

    columns: dict[str, Column]
    pad_id: int
    pads_left: bool = False
    cut_inputs: int = 0
    cut_targets: int = 0
    owners: Sequence[int] = ()  # where each token has a label: the example that each row is a window of

    def __len__(self) -> int:
        return len(self.columns["labels"])

    @cached_property
    def lengths(self) -> np.ndarray:
        """A row for each example: its input tokens, and the tokens of the text to generate if it has one."""
        first = self.columns["labels"][0]
        is_text = first.ndim and first.dtype.kind == "i" and not self.owners
        pairs = zip(self.columns["input_ids"], self.columns["labels"], strict=True)
        return np.array([(len(ids), len(label) if is_text else 0) for ids, label in pairs])

    def arrays(self, examples: np.ndarray, shape: np.ndarray) -> Arrays:
        """Pad these examples to `shape`, which is like a row of `lengths`."""
        picked = {name: [column[index] for index in examples] for name, column in self.columns.items()}
        picked["attention_mask"] = [np.ones_like(ids) for ids in picked["input_ids"]]
        labels = picked.pop("labels")
        length, target_length = shape
        arrays = {
            name: _padded(rows, length, self.pad_id if name == "input_ids" else 0, self.pads_left)
            for name, rows in picked.items()
        }
        if self.owners:
            return arrays | {"labels": _padded(labels, length, NO_TARGET, self.pads_left)}
        if target_length:
            return arrays | {"labels": _padded(labels, target_length, NO_TARGET)}
        return arrays | {"labels": np.array(labels, np.float32 if labels[0].ndim else np.int64)}


@dataclass(frozen=True)
class ExampleEncoder:
    """Tokenizes inputs just as `transformers.pipeline` will, given the exported tokenizer."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int
    max_target_length: int
    takes_token_types: bool = False
    pads_left: bool = False
    reserved: str = ""
    """A special token's string that the model cannot take within a text."""

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", "token_type_ids"] if self.takes_token_types else ["input_ids"]

    def rows(self, examples: Sequence[Example], labels: Column) -> Encoded:
        """Make one row of each example, truncated if need be."""
        texts = [example.texts for example in examples]
        if self.reserved:
            texts = [tuple(text.replace(self.reserved, " ".join(self.reserved)) for text in own) for own in texts]
        columns, cut = self._tokenized(texts, self.max_length)
        empty = [example for example, ids in zip(examples, columns["input_ids"], strict=True) if not len(ids)]
        refuse(empty, "the tokenizer makes no token of the text", "Mend it")
        return Encoded(columns | {"labels": labels}, self.tokenizer.pad_token_id, self.pads_left, cut)

    def targets(self, texts: Sequence[str]) -> tuple[Column, int]:
        """Tokenize texts to generate. Each ends with EOS, or generation would never learn to stop."""
        end = self.tokenizer.eos_token_id
        lacks_end = end not in self.tokenizer(text_target="a")["input_ids"]
        columns, cut = self._tokenized([(text,) for text in texts], self.max_target_length - lacks_end, True)
        return [np.append(ids, end) if lacks_end else ids for ids in columns["input_ids"]], cut

    def _tokenized(
        self, texts: Sequence[tuple[str, ...]], limit: int, are_targets: bool = False
    ) -> tuple[dict[str, Column], int]:
        """Return the model's columns for these texts or pairs, and how many were truncated."""

        def tokenize(rows: Sequence[tuple[str, ...]], length: int) -> BatchEncoding:
            sides = zip(["text_target" if are_targets else "text", "text_pair"], zip(*rows, strict=True), strict=False)
            return self.tokenizer(**{name: list(side) for name, side in sides}, truncation=True, max_length=length)

        columns: dict[str, Column] = {}
        cut = 0
        for start in range(0, len(texts), CHUNK):
            chunk = texts[start : start + CHUNK]
            # With room for one more token, those that are too long show. Only they are tokenized again.
            tokens = tokenize(chunk, limit + 1)
            too_long = [row for row, ids in enumerate(tokens["input_ids"]) if len(ids) > limit]
            shortened = tokenize([chunk[row] for row in too_long], limit) if too_long else {}
            cut += len(too_long)
            for name in filter(tokens.__contains__, self.input_names):
                for row, ids in zip(too_long, shortened.get(name, []), strict=True):
                    tokens[name][row] = ids
                columns.setdefault(name, []).extend(np.array(ids, np.int32) for ids in tokens[name])
        return columns, cut


def _padded(rows: Column, length: int, filler: int, left: bool = False) -> np.ndarray:
    array = np.full((len(rows), length), filler, np.int64)
    for line, row in zip(array, rows, strict=True):
        line[slice(length - len(row), None) if left else slice(len(row))] = row
    return array
