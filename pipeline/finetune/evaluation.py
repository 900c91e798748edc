"""Score every validation example once: its loss, and its predicted class or generated text."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from pipeline.data.batches import NO_TARGET, Layout, Tensors
from pipeline.engines import Engine
from pipeline.finetune.batches import ExampleRows, longest_first
from pipeline.finetune.encoding import Encoded, Encoder
from pipeline.finetune.examples import Example
from pipeline.finetune.scores import Scores
from pipeline.monitor.metrics import UserMetrics, joined


class LabelledSet(NamedTuple):
    examples: list[Example]
    encoded: Encoded


@dataclass(frozen=True)
class PredictionsView:
    """What the user's eval.metrics get: a whole set, in the order of its files."""

    step: int
    texts: list[str | tuple[str, ...]]
    targets: list[str]
    predictions: list[str]


@dataclass
class Evaluation:
    encoder: Encoder
    validation: LabelledSet
    others: dict[str, LabelledSet]
    user_metrics: UserMetrics
    out: Path

    def __call__(self, engine: Engine, layout: Layout, step: int) -> dict[str, float]:
        row: dict[str, float] = {}
        for name, labelled in [(None, self.validation), *self.others.items()]:
            scores, predictions = self._score(labelled, engine, layout)
            texts = [example.texts if len(example.texts) > 1 else example.texts[0] for example in labelled.examples]
            self.user_metrics.add(PredictionsView(step, texts, [e.label for e in labelled.examples], predictions), 1)
            built_in = {f"eval/{key}": value for key, value in scores.metrics().items()}
            metrics = joined(built_in, self.user_metrics.means(engine.processes))
            if name is None:
                row |= metrics
                engine.processes.on_main(partial(scores.save, self.out, step))
            else:
                row |= {f"eval/{name}/{key.removeprefix('eval/')}": value for key, value in metrics.items()}
        return row

    def _score(self, labelled: LabelledSet, engine: Engine, layout: Layout) -> tuple[Scores, list[str]]:
        encoded, classes = labelled.encoded, self.encoder.classes
        order = longest_first(encoded.lengths, np.arange(len(encoded)))
        own: list[tuple[Any, ...]] = []
        for micro_batch in layout.micro_batches(ExampleRows(encoded, order)):
            results = engine.call(partial(self._predict, engine, engine.to_device(micro_batch.tensors)))
            own += zip(order[micro_batch.rows].tolist(), *results, strict=False)  # filler rows fall away
        everyones = sorted(result for results in engine.processes.gather(own) for result in results)
        _, losses, predicted = map(list, zip(*everyones, strict=True))
        if classes:
            expected, numbers = np.array(encoded.columns["labels"]), np.array(predicted)
            scores = Scores(np.array(losses), np.ones_like(numbers), expected == numbers, expected, numbers)
            return scores, [classes[number] for number in predicted]
        matches = [text.split() == e.label.split() for text, e in zip(predicted, labelled.examples, strict=True)]
        return Scores(np.array(losses), encoded.lengths[:, 1], np.array(matches)), predicted

    def _predict(self, engine: Engine, batch: Tensors, model: Any) -> tuple[list[float], list[Any]]:
        """Each row's summed loss, and its class number or text."""
        logits = model(**engine.scorer.inputs(batch)).logits
        rows = zip(logits, batch["labels"], strict=True)  # one at a time, since fp32 logits of a batch are large
        losses = [functional.cross_entropy(z.float(), y, ignore_index=NO_TARGET, reduction="sum") for z, y in rows]
        if self.encoder.classes:
            predictions = logits.argmax(dim=-1).tolist()
        else:
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
            generated = model.generate(**inputs, synced_gpus=engine.shards).tolist()
            texts = self.encoder.tokenizer.batch_decode(
                generated, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            predictions = [text.strip() for text in texts]
        return torch.stack(losses).tolist(), predictions
