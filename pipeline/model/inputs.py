"""Fit a model to the ids that it is to get, and to how many."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pipeline.config import ModelConfig
from pipeline.model.adapting.positions import lengthen
from pipeline.model.adapting.transfer import take_vocabulary, transfer
from pipeline.model.adapting.vocabulary import check_tokenizer, grow_embeddings, own_tokenizer
from pipeline.model.architecture import explained


def fit_inputs(
    model: PreTrainedModel, config: ModelConfig, tokenizer: PreTrainedTokenizerBase, may_be_foreign: bool
) -> PreTrainedTokenizerBase:
    """Changes the model in place, and returns the tokenizer to export with it."""
    kind = model.config.model_type
    exported = tokenizer
    added: dict[int, list[int]] = {}
    if may_be_foreign:
        exported, added = check_tokenizer(config, tokenizer, model.config.vocab_size)
    if config.positions:
        with explained(f"lengthen this {kind} model to model.positions"):
            lengthen(model, config)
        if may_be_foreign:
            exported.model_max_length = config.positions
    with explained(f"fit the embeddings of this {kind} model to the tokenizer"):
        if config.vocabulary == "same":
            grow_embeddings(model, max(tokenizer.get_vocab().values()) + 1, added)
        elif may_be_foreign:
            transfer(model, own_tokenizer(config), tokenizer)
        else:
            take_vocabulary(model, tokenizer, None)
    return exported
