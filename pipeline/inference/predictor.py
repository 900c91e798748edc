"""A fine-tuned model outside its run: for `finetune predict`, and for a set that `finetune compare` gets later."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedConfig

from data_prep.common.errors import OutOfMemoryError, UserError, lacks_memory
from pipeline.config import ModelConfig
from pipeline.config.settled import Precision
from pipeline.data.batches import Layout
from pipeline.finetuning.batches import ExampleRows, longest_first
from pipeline.finetuning.examples import Example
from pipeline.finetuning.kinds.kind import Answer
from pipeline.finetuning.kinds.text_to_text import TextToText
from pipeline.finetuning.model import KINDS, classes_of, encoder_for, load_tokenizer
from pipeline.finetuning.settings import (
    CLASSIFICATION,
    DEFAULT_MAX_LENGTH,
    MULTI_LABEL,
    REGRESSION,
    TEXT_TO_TEXT,
    TOKENS,
    FinetuneConfig,
)
from pipeline.model.architecture import explained, load_architecture
from pipeline.model.loading.adapter_folder import is_adapter
from pipeline.model.scorer import Scorer, Scoring
from pipeline.runs.checkpoint import UNTRANSFORMED_CONFIG
from pipeline.runs.export import load_export
from pipeline.system.hardware import autocast, choose_precision, tune
from pipeline.system.notices import quieten_libraries

NO_LIMIT = 1_000_000  # a tokenizer's model_max_length above this is a placeholder


class Predictor:
    def __init__(self, config: FinetuneConfig, batch_size: int, precision: Precision | None = None) -> None:
        """`config` names the exported model, and has its task if that is known. By default a CPU computes in fp32."""
        quieten_libraries()
        name = str(config.model.name)
        if is_adapter(name):
            raise UserError(f"{name} is an adapter. Give its run's folder, or the merged model.")
        if Path(name, UNTRANSFORMED_CONFIG).exists() and not config.model.transform:
            raise UserError(f"{name} was trained with a model.transform. Give the same.")
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        architecture = load_architecture(ModelConfig(name, trust_remote_code=config.model.trust_remote_code))
        kind = KINDS[_task_of_head(architecture, name) if config.task == "auto" else config.task]
        with explained(f"load '{name}'"):
            model = load_export(Path(name), kind.family.name, config.model).float().eval()
        tokenizer = load_tokenizer(name, model.config, config.model.trust_remote_code)
        usual = tokenizer.model_max_length if tokenizer.model_max_length < NO_LIMIT else DEFAULT_MAX_LENGTH
        self.encoder = encoder_for(model, tokenizer, config.data, usual)
        self.kind = kind([] if kind.name in (TEXT_TO_TEXT, REGRESSION) else classes_of(model.config))
        if isinstance(self.kind, TextToText):
            self.kind.gives_scores = True
            limits = model.generation_config
            if not (limits.max_new_tokens or limits.max_length):  # or transformers would stop after 20 tokens
                limits.max_new_tokens = self.encoder.max_target_length
        tune(self.device)
        asked = precision or ("fp32" if self.device.type == "cpu" else None)
        precision = choose_precision(asked, self.device, kind.family.overflows_fp16)
        self.scorer = Scorer(model, Scoring(kind.family), precision=precision).to(self.device).eval()
        self.layout = Layout(batch_size, 0, 1, shifts_labels=False)
        self.truncated = 0

    @torch.no_grad()
    def __call__(self, examples: Sequence[Example]) -> list[Answer]:
        """In the order of the examples, though they are batched by length."""
        if not examples:
            return []
        encoded = self.kind.encode(self.encoder, examples)
        self.truncated += 0 if encoded.owners else encoded.cut_inputs
        order = longest_first(encoded.lengths, np.arange(len(encoded)))
        layout = replace(self.layout, micro_batch_size=min(self.layout.micro_batch_size, len(order)))
        answers: dict[int, Answer] = {}
        try:
            for batch in layout.micro_batches(ExampleRows(encoded, order)):
                with autocast(self.device, self.scorer.precision):
                    own = self.kind.answer(self.encoder, self.scorer, batch.to(self.device))
                answers.update(zip(order[batch.rows].tolist(), own, strict=False))  # filler rows fall away
        except (RuntimeError, MemoryError) as error:
            if lacks_memory(error):
                raise OutOfMemoryError(f"{layout.micro_batch_size} rows do not fit in memory. Take fewer.") from error
            raise
        return self.kind.by_example(encoded, [answers[row] for row in range(len(encoded))])


def _task_of_head(architecture: PreTrainedConfig, name: str) -> str:
    """As transformers' pipelines tell."""
    classes = " ".join(architecture.architectures or [])
    problem = getattr(architecture, "problem_type", None)
    if "ForTokenClassification" in classes:
        return TOKENS
    if "ForSequenceClassification" in classes or problem:
        if problem == KINDS[MULTI_LABEL].problem_type:
            return MULTI_LABEL
        if architecture.num_labels == 1:
            return REGRESSION
        if problem != KINDS[REGRESSION].problem_type:
            return CLASSIFICATION
        raise UserError(f"{name} predicts {architecture.num_labels} numbers at once, and predict takes one at most.")
    if architecture.is_encoder_decoder:
        return TEXT_TO_TEXT
    raise UserError(f"{name} has no head for a task, so it would predict at random. Run `finetune` on it first.")
