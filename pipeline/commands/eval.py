"""`pretrain eval`"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.errors import UserError
from pipeline.commands.shared import parse_config
from pipeline.config import ModelConfig, PretrainConfig
from pipeline.launch.local import on_every_process
from pipeline.monitor.history import finite
from pipeline.notices import notify, quieten_libraries, report

DESCRIPTION = (
    "Evaluate the newest checkpoint in out or, if out holds no run of this model, the model that the config names.\n"
    "Takes a run folder or the arguments of pretrain, and --json to print one object."
)


def main(arguments: Sequence[str]) -> None:
    settings = [word for word in arguments if word != "--json"]
    if settings and (saved := Path(settings[0], "config.yaml")).is_file():
        settings[:1] = str(saved), f"--out={settings[0].replace('$', '$$')}"
    config = parse_config(PretrainConfig, settings, "pretrain eval", DESCRIPTION)
    metrics = on_every_process(config.train, partial(evaluate, config))
    lines = "\n".join(f"{key} {value:.4f}" for key, value in metrics.items())
    report(json.dumps(finite(metrics)) if "--json" in arguments else lines)


def evaluate(config: PretrainConfig) -> dict[str, float]:
    from pipeline.assembly import build_engine, layout_for
    from pipeline.checkpoints.export import saved_architecture
    from pipeline.checkpoints.store import checkpoints_in, newest_usable
    from pipeline.engines.processes import Processes
    from pipeline.hardware import can_compute_in
    from pipeline.monitor.evaluation import Evaluator
    from pipeline.pretraining import pretraining_task

    quieten_libraries()
    processes, out = Processes(config.train), Path(config.out or "")
    checkpoint = processes.on_main(lambda: newest_usable(out) if config.out and checkpoints_in(out) else None)
    if checkpoint and "task" in checkpoint.state["record"]["settings"]:
        raise UserError(f"{out} is a fine-tuning run, which has no corpus to evaluate. See `pretrain status {out}`.")
    if checkpoint and not _began_with(config.model, checkpoint.state["record"]):
        notify(f"The run in {out} began with another model, so its checkpoints are left aside.")
        checkpoint = None
    task = pretraining_task(config, checkpoint and saved_architecture(out, config.model))
    if checkpoint and (family := checkpoint.state["family"]) != task.scoring.family:
        raise UserError(f"The run in {out} has the {family} objective. Set objective.name={family}.")
    if checkpoint and checkpoint.state["record"]["settings"]["data.tokenizer"] != task.identity["data.tokenizer"]:
        raise UserError(f"The corpus was made with another tokenizer than the run in {out}. Prep it with {out}'s.")
    if not task.validation:
        raise UserError("There is no validation block to evaluate. Run prep with a larger --validation.")
    notify(f"Evaluating {checkpoint.path if checkpoint else config.model.name or 'a new, untrained model'}.")
    precision = checkpoint.state["record"]["choices"]["precision"] if checkpoint else None
    choices = {"precision": precision} if precision and can_compute_in(precision, processes.device) else {}
    engine = build_engine(config, task, processes, checkpoint, choices, steps=0)
    return Evaluator(config.eval, engine, layout_for(engine), task)(checkpoint.step if checkpoint else 0)


def _began_with(model: ModelConfig, record: dict[str, Any]) -> bool:
    from pipeline.model.build import folder_fingerprint

    if (fingerprint := folder_fingerprint(model.name)) and fingerprint == record["model_fingerprint"]:
        return True
    return all(getattr(model, key) in (None, record["settings"][f"model.{key}"]) for key in ("name", "type"))
