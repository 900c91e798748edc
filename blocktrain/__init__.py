"""Pretrain Hugging Face models: raw text in, a stock model out. These are the public names."""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from blocktrain import _shadowing  # noqa: F401  (first, or the imports below would fail obscurely)
from data_prep import Corpus, UserError, open_corpus, prepare, train_tokenizer
from pipeline.config import GivenModel, ModelConfig, PretrainConfig
from pipeline.config.loader import ConfigSource
from pipeline.finetuning.settings import FinetuneConfig, check
from pipeline.runs.settings import config_for_run
from pipeline.tasks import train as _train
from pipeline.training.result import Result

if TYPE_CHECKING:
    from pipeline.data.blocks import BlockDataset
    from pipeline.interface import Run
    from pipeline.model.fast.speed_up import speed_up
    from pipeline.objectives import Collator
    from pipeline.optim.optimizers import make_optimizer

__all__ = [
    "BlockDataset",
    "Collator",
    "Corpus",
    "Run",
    "UserError",
    "finetune",
    "make_optimizer",
    "open_corpus",
    "prepare",
    "pretrain",
    "speed_up",
    "train_tokenizer",
]
# These modules import torch, so they wait until their name is used.
_LAZY = {
    "BlockDataset": "pipeline.data.blocks",
    "Collator": "pipeline.objectives",
    "Run": "pipeline.interface",
    "make_optimizer": "pipeline.optim.optimizers",
    "speed_up": "pipeline.model.fast.speed_up",
}


def pretrain(config: ConfigSource = None, *, model: Any = None, **settings: Any) -> Result:
    """Start or resume a run. `config` is a YAML file, a preset's name, or a dict of the same shape.

    Keywords act like flags, as in `out="runs/a", train={"steps": 100}`. `model` is that section or a transformers
    model, of which a copy is trained. It starts the workers that train.processes asks for, or joins a launcher's.
    """
    if model is None or isinstance(model, dict):
        return _train(config_for_run(PretrainConfig, config, settings | {"model": model}))
    loaded = config_for_run(PretrainConfig, config, settings)
    return _train(replace(loaded, model=_given(model, loaded.model)))


def finetune(config: ConfigSource = None, **settings: Any) -> Result:
    """Start or resume fine-tuning: as `pretrain`, with the settings of the `finetune` command."""
    loaded = config_for_run(FinetuneConfig, config, settings)
    check(loaded)
    return _train(loaded)


def _given(model: object, asked: ModelConfig) -> GivenModel:
    """Put the object in place of model.name, or of model.type and its model.config."""
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise UserError(f"model= takes a transformers model or a dict of settings, not a {type(model).__name__}.")
    if asked.from_scratch or asked.attention != "auto" or (asked.config and not asked.type):
        raise UserError("model.config, model.attention and model.from_scratch cannot change a model object. Drop them.")
    return GivenModel(**vars(replace(asked, name=None, type=None, config={})), module=model)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'blocktrain' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)
