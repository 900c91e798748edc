"""From a checkpoint to a stock model."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from data_prep import durable
from data_prep.errors import UserError
from pipeline.checkpoints.card import model_card
from pipeline.checkpoints.store import Checkpoint, checkpoints_in
from pipeline.checkpoints.tensors import TensorReader
from pipeline.config import ModelConfig
from pipeline.hardware import DTYPES
from pipeline.model.architecture import auto_class, explained, key_that_loads_code
from pipeline.model.build import loading_options


def saved_architecture(run: Path, config: ModelConfig) -> Any:
    """The transformers config of the run's checkpoints, if it has any."""
    for checkpoint in reversed(checkpoints_in(run)):
        if not checkpoint.damage(tensors=False):
            return _architecture(checkpoint, config)
    return None


def _architecture(checkpoint: Checkpoint, config: ModelConfig) -> Any:
    with explained(f"load {checkpoint.path}"):
        if named := key_that_loads_code(json.loads((checkpoint.path / "config.json").read_bytes())):
            raise UserError(f"{checkpoint.path} asks for code to be loaded ({named}), so it is refused.")
        return AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=config.trust_remote_code)


def load_model(checkpoint: Checkpoint, config: ModelConfig) -> Any:
    """`config` is the caller's, never the checkpoint's: nothing stored decides which code runs."""
    family, options = checkpoint.state["family"], loading_options(config)
    architecture = _architecture(checkpoint, config)
    with explained(f"load {checkpoint.path}"):
        if type(architecture) in auto_class(family)._model_mapping:
            model_class = auto_class(family)._model_mapping[type(architecture)]
        else:
            model_class = type(auto_class(family).from_config(architecture, **options))
        weights = TensorReader(checkpoint.tensor_files).weights()
        model, report = model_class.from_pretrained(
            None, config=architecture, state_dict=weights, output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise UserError(f"{checkpoint.path} lacks {min(report['missing_keys'])}, which this model needs.")
    if (checkpoint.path / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.path)
    return model


def export(checkpoint: Checkpoint, to: Path, dtype: str = "fp32", trust_remote_code: bool = False) -> None:
    model = load_model(checkpoint, ModelConfig(attention="eager", trust_remote_code=trust_remote_code))
    with explained(f"load the tokenizer of {checkpoint.path}"):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=trust_remote_code)
    if not all(weight.isfinite().all() for weight in model.to(DTYPES[dtype]).parameters()):
        raise UserError(f"Some weights of {checkpoint.path} do not fit in {dtype}. Export as bf16 or fp32.")
    draft = durable.unfinished(to)
    shutil.rmtree(draft, ignore_errors=True)
    with durable.writing(to):
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(model_card(checkpoint.state), "utf-8")
        durable.commit(to)
