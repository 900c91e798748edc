"""`pretrain eval`"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from data_prep.errors import UserError
from pipeline.commands.shared import parse_config
from pipeline.config import PretrainConfig
from pipeline.launch.local import on_every_process
from pipeline.monitor.history import finite
from pipeline.notices import notify, quieten_libraries, report

DESCRIPTION = (
    "Evaluate the newest checkpoint in out or, if out holds no run of this model, the model that the config names.\n"
    "Takes the arguments of pretrain, and --json to print one object."
)


def main(arguments: Sequence[str]) -> None:
    settings = [word for word in arguments if word != "--json"]
    config = parse_config(PretrainConfig, settings, "pretrain eval", DESCRIPTION)
    metrics = on_every_process(config.train, partial(evaluate, config))
    lines = "\n".join(f"{key} {value:.4f}" for key, value in metrics.items())
    report(json.dumps(finite(metrics)) if "--json" in arguments else lines)


def evaluate(config: PretrainConfig) -> dict[str, float]:
    from pipeline.assembly import build_engine, layout_for
    from pipeline.checkpoints.export import saved_architecture
    from pipeline.checkpoints.store import checkpoints_in, newest_usable
    from pipeline.config_loader import flat_settings
    from pipeline.engines.processes import Processes
    from pipeline.monitor.evaluation import Evaluator
    from pipeline.pretraining import pretraining_task

    quieten_libraries()
    processes, out = Processes(config.train), Path(config.out or "")
    checkpoint = processes.on_main(lambda: newest_usable(out) if config.out and checkpoints_in(out) else None)
    saved = checkpoint.state["record"]["settings"] if checkpoint else {}
    if any(flat_settings(config)[key] not in (None, saved.get(key)) for key in ("model.name", "model.type")):
        checkpoint = None
    task = pretraining_task(config, checkpoint and saved_architecture(out, config.model))
    if checkpoint and saved["data.tokenizer"] != task.identity["data.tokenizer"]:
        raise UserError(f"The corpus was made with another tokenizer than the run in {out}. Prep it with {out}'s.")
    if not task.validation:
        raise UserError("There is no validation block to evaluate. Run prep with a larger --validation.")
    notify(f"Evaluating {checkpoint.path if checkpoint else config.model.name or 'a new, untrained model'}.")
    choices = {"precision": checkpoint.state["record"]["choices"]["precision"]} if checkpoint else {}
    engine = build_engine(config, task, processes, checkpoint, choices, steps=0)
    return Evaluator(config.eval, engine, layout_for(engine), task)(checkpoint.step if checkpoint else 0)
