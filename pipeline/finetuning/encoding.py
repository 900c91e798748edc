"""Examples -> token ids, and token ids -> padded arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.batch import NO_TARGET, Arrays
from pipeline.finetuning.examples import Example, refuse

CHUNK = 1024
Column = list[np.ndarray]


@dataclass(frozen=True)
class Encoded:
    """The columns are the stock model's keyword arguments, unpadded. A class is an array without dimensions."""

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
        """These examples, padded to `shape`, which is like a row of `lengths`."""
        picked = {name: [column[index] for index in examples] for name, column in self.columns.items()}
        picked["attention_mask"] = [np.ones_like(ids) for ids in picked["input_ids"]]
        labels = picked.pop("labels")
        (length, target_length) = shape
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
class Encoder:
    """Tokenizes inputs just as `transformers.pipeline` will, given the exported tokenizer."""

    tokenizer: Any
    max_length: int
    max_target_length: int
    takes_token_types: bool = False
    pads_left: bool = False

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", "token_type_ids"] if self.takes_token_types else ["input_ids"]

    def rows(self, examples: Sequence[Example], labels: Column) -> Encoded:
        """One for each example, truncated if need be."""
        columns, cut = _tokenized([e.texts for e in examples], self._inputs, self.input_names, self.max_length)
        empty = [example for example, ids in zip(examples, columns["input_ids"], strict=True) if not len(ids)]
        refuse(empty, "the tokenizer makes no token of the text", "Mend it")
        return Encoded(columns | {"labels": labels}, self.tokenizer.pad_token_id, self.pads_left, cut)

    def targets(self, texts: Sequence[str]) -> tuple[Column, int]:
        """A target must end with EOS, or generation would never learn to stop. Not every tokenizer adds it."""
        end = self.tokenizer.eos_token_id
        lacks_end = end not in self._targets(["a"])["input_ids"][0]
        columns, cut = _tokenized(texts, self._targets, ["input_ids"], self.max_target_length - lacks_end)
        return [np.append(ids, end) if lacks_end else ids for ids in columns["input_ids"]], cut

    def _inputs(self, texts: Sequence[tuple[str, ...]], **options: Any) -> Any:
        return self.tokenizer(*map(list, zip(*texts, strict=True)), **options)

    def _targets(self, texts: Sequence[str], **options: Any) -> Any:
        return self.tokenizer(text_target=list(texts), **options)


def _tokenized(
    texts: Sequence[Any], tokenize: Callable[..., Any], names: list[str], limit: int
) -> tuple[dict[str, Column], int]:
    """The named columns, and how many texts were truncated."""
    columns: dict[str, Column] = {}
    cut = 0
    for start in range(0, len(texts), CHUNK):
        chunk = texts[start : start + CHUNK]
        # With room for one more token, those that are too long show. Only they are tokenized again.
        tokens = dict(tokenize(chunk, truncation=True, max_length=limit + 1))
        too_long = [row for row, ids in enumerate(tokens["input_ids"]) if len(ids) > limit]
        shortened = tokenize([chunk[row] for row in too_long], truncation=True, max_length=limit) if too_long else {}
        cut += len(too_long)
        for name in (name for name in names if name in tokens):
            for row, ids in zip(too_long, shortened.get(name, []), strict=True):
                tokens[name][row] = ids
            columns.setdefault(name, []).extend(np.array(ids, np.int32) for ids in tokens[name])
    return columns, cut


def _padded(rows: Column, length: int, filler: int, left: bool = False) -> np.ndarray:
    array = np.full((len(rows), length), filler, np.int64)
    for line, row in zip(array, rows, strict=True):
        line[slice(length - len(row), None) if left else slice(len(row))] = row
    return array
