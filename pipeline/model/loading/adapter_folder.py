"""A `model.name` that is the folder of a peft adapter: where its config, tokenizer and base weights are."""

import json
from pathlib import Path

from data_prep.common.errors import UserError
from pipeline.model.loading.hub import snapshot, split_revision

ADAPTER_CONFIG = "adapter_config.json"
# Under the name config.json, transformers would look for the whole model in the adapter's folder.
MERGED_CONFIG = "merged_config.json"
ADAPTER_PREFIX = "base_model.model."  # of every key in its file
# peft's task types. It has none for a masked model.
TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def is_adapter(name: str | None) -> bool:
    return bool(name) and Path(str(name), ADAPTER_CONFIG).is_file()


def base_names(name: str) -> list[str]:
    """Return `name`, then the base of each adapter. The last is a whole model."""
    names = [name]
    while is_adapter(names[-1]):
        base = _base_of(Path(names[-1]))
        if base in names:
            raise UserError(f"The adapter in {base} is its own base. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
        names.append(base)
    return names


def lineage(name: str) -> list[str]:
    """Return `base_names` as transformers takes them: a pinned model by its folder in the cache."""
    return [snapshot(each) if split_revision(each)[1] else each for each in base_names(name)]


def config_place(name: str) -> str:
    """Return what AutoConfig is to be given."""
    for place in lineage(name):
        if is_adapter(place) and Path(place, MERGED_CONFIG).is_file():
            return str(Path(place, MERGED_CONFIG))
        if Path(place, "config.json").is_file():
            break
    return place


def tokenizer_place(name: str) -> str:
    """Return what AutoTokenizer is to be given."""
    names = lineage(name)
    return next((place for place in names if Path(place, "tokenizer_config.json").is_file()), names[-1])


def _base_of(folder: Path) -> str:
    file = folder / ADAPTER_CONFIG
    if any(any(folder.glob(pattern)) for pattern in WHOLE_WEIGHTS):
        raise UserError(
            f"{folder} holds both a whole model and an adapter. Move the adapter's files to another folder."
        )
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} as JSON: {error}.") from error
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not base or not isinstance(base, str):
        raise UserError(f"{file} names no base model. Set its base_model_name_or_path, or give the merged model.")
    if base.startswith(("/", ".")) and not Path(base).is_dir():
        raise UserError(f"The adapter's base model, {base}, is not there. Set base_model_name_or_path in {file}.")
    if settings.get("revision") and not Path(base).is_dir():
        return f"{base}@{settings['revision']}"
    return base
