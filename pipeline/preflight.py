"""Find on the login node, without loading any weights, what would stop a job after hours in the queue."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from data_prep.errors import UserError
from data_prep.user_code import load_user_code
from pipeline.checkpoints.export import saved_architecture
from pipeline.checkpoints.folder import RunFolder, required_out
from pipeline.checkpoints.record import Record
from pipeline.config import PretrainConfig
from pipeline.engines import engine_class
from pipeline.lifecycle import request_for, starting_point
from pipeline.model.architecture import explained, load_architecture
from pipeline.model.vocabulary import check_tokenizer
from pipeline.monitor.trackers import check_installed
from pipeline.notices import quieten_libraries
from pipeline.pretraining import pretraining_task

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def preflight(config: PretrainConfig) -> bool:
    """Whether there is anything left to train. Writes nothing but the Hub's cache."""
    quieten_libraries()
    check_installed(config.log)
    engine_class(config.train.strategy).check(config.train, config.optim)
    own_code = [*config.hooks, *config.eval.metrics, *config.log.metrics]
    for reference in own_code + [name for name in (config.optim.name, config.optim.schedule) if ":" in name]:
        load_user_code(reference)

    folder = RunFolder(required_out(config.out))
    folder.check_is_free_or_ours()
    architecture = saved_architecture(folder.path, config.model)
    task = pretraining_task(config, architecture)
    request, status = request_for(config, task), folder.read()
    if status.get("saved_step"):
        saved = Record.from_json(status["record"])
        return request.resumed(saved, status["saved_step"]).steps > saved.steps or status["state"] != "finished"
    _, checkpoint = starting_point(request, folder)
    if not checkpoint and config.model.name and not config.model.from_scratch:
        check_tokenizer(config.model, task.tokenizer, load_architecture(config.model).vocab_size)
        fetch_weights(config.model.name)
    return True


def fetch_weights(name: str) -> None:
    """The files that from_pretrained would choose, and no other format's."""

    def fetch(file: str, **options: Any) -> Any:
        with explained(f"fetch {file} of '{name}'"):
            return cached_file(name, file, **options)

    for file in WEIGHT_FILES:
        if found := fetch(file, _raise_exceptions_for_missing_entries=False):
            shards = json.loads(Path(found).read_bytes())["weight_map"].values() if file.endswith(".json") else ()
            for shard in sorted({*shards}):
                fetch(shard)
            return
    raise UserError(f"'{name}' has no weights for torch. Choose another model.name, or set model.from_scratch=true.")
