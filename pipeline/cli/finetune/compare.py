"""Fine-tune each model with the same examples, settings and seeds, and tell whether it beats the first.

Every setting of `finetune` applies, as in --data.train=reviews.csv --out=runs/compare. Run the same command again
to resume. Finished runs are kept, also when models or seeds are added, and a set added to eval.sets is scored
without training again. The result is also saved in out, as comparison.md, comparison.json and comparison.html.
"""

import json
import re
import time
from argparse import Namespace
from collections.abc import Sequence
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash

from data_prep.common.durable import user_path
from data_prep.common.errors import UserError
from data_prep.common.notices import log
from pipeline.cli.shared import command_parser
from pipeline.finetuning.settings import FinetuneConfig, check
from pipeline.launch.ranks import own_place
from pipeline.runs.folder import RunFolder
from pipeline.runs.locate import locate
from pipeline.runs.settings import config_from_arguments
from pipeline.system.notices import report
from pipeline.system.signals import STOPPED_STATUS
from pipeline.tasks import train


def main(arguments: Sequence[str]) -> None:
    started = time.monotonic()
    options, config = _parse(arguments)
    seeds = range(config.seed, config.seed + options.seeds)
    plan = [_run_config(config, model, seed) for seed in seeds for model in options.models]
    check(plan[0])
    task = _check_models(plan)
    from pipeline.experiments.compared_runs import drop_checkpoints, finished_run
    from pipeline.experiments.model_comparison import summarise
    from pipeline.experiments.model_comparison_tables import as_text, save
    from pipeline.finetuning.model import KINDS
    from pipeline.finetuning.splits import load_splits
    from pipeline.system.hardware import release_memory

    is_main = own_place().rank == 0
    splits = load_splits(config, KINDS[task])
    for number, run in enumerate(plan, 1):
        log.info(f"Run {number} of {len(plan)}: {run.model.name}, seed {run.seed}")
        if limit := config.train.time_limit_minutes:  # it is for the whole command
            run.train.time_limit_minutes = max(1e-9, limit - (time.monotonic() - started) / 60)
        was_finished = RunFolder(run.folder).is_finished()
        result = train(run)
        release_memory()
        if not result.finished:
            raise SystemExit(STOPPED_STATUS)
        if is_main and not was_finished:
            drop_checkpoints(run)
    if not is_main:
        return
    runs = {
        model: [finished_run(run, splits.others) for run in plan if run.model.name == model] for model in options.models
    }
    summary = summarise(runs, splits, KINDS[task](splits.classes))
    save(summary, config.folder)
    log.info(f"Saved in {config.folder}: comparison.md, comparison.json and comparison.html.")
    report(json.dumps(summary, indent=1) if options.json else as_text(summary))


def _parse(arguments: Sequence[str]) -> tuple[Namespace, FinetuneConfig]:
    parser = command_parser("finetune compare", __doc__)
    parser.usage = "%(prog)s MODEL MODEL... [--config FILE] [--seeds N] [--json] [--section.key=value ...]"
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings, as for finetune")
    parser.add_argument("--seeds", metavar="N", type=int, default=3, help="runs of each model (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    words = takewhile(lambda word: not word.startswith("-"), arguments)
    models = [str(user_path(word)) if word.startswith("~") else word for word in words]
    options, flags = parser.parse_known_args(arguments[len(models) :], Namespace(models=models))
    if len(models) < 2 or len(set(map(_folder_name, models))) < len(models):
        raise UserError("Name two or more different models first: finetune compare BASE ADAPTED --data.train=FILE.")
    if options.seeds < 2:
        raise UserError("--seeds must be at least 2: one run cannot tell a difference from luck.")
    if any(flag.partition("=")[0] == "--model.name" for flag in flags):
        raise UserError("compare takes its models as its first arguments. Drop --model.name.")
    config = config_from_arguments(FinetuneConfig, [options.config, *flags] if options.config else flags)
    if not config.out:
        raise UserError("No folder for the runs is given. Set out, as in --out=runs/compare.")
    if config.train.branch_from:
        raise UserError("With train.branch_from, every run would start from the same weights. Drop it.")
    return options, config


def _run_config(config: FinetuneConfig, model: str, seed: int) -> FinetuneConfig:
    run = deepcopy(config)
    run.model.name = model
    run.seed = seed
    run.out = str(Path(str(config.out), _folder_name(model), f"seed-{seed}"))
    return run


def _folder_name(model: str) -> str:
    """Readable, and distinct for distinct names, whatever their order on the command line."""
    name = Path(model).as_posix()
    readable = re.sub(r"[^\w.]+", "-", name)[-60:].strip("-.")
    return f"{readable}-{xxhash.xxh3_64_hexdigest(name.encode(errors='surrogateescape'))[:6]}"


def _check_models(plan: Sequence[FinetuneConfig]) -> str:
    """What would otherwise show only after hours of training, or not at all. Returns their task."""
    from pipeline.finetuning.model import task_of
    from pipeline.model.architecture import load_architecture
    from pipeline.model.build import model_fingerprint

    tasks: dict[Any, str] = {}
    for run in plan:
        name = run.model.name
        saved = locate(run.folder).saved_run()
        if name not in tasks:
            tasks[name] = task_of(run, load_architecture(run.model))
        if saved and saved.model_fingerprint != model_fingerprint(run.model):
            stale = Path(str(run.out)).parent
            raise UserError(f"{name} has changed since it was fine-tuned in {stale}. Delete that, or set a new out.")
    if len(set(tasks.values())) > 1:
        found = ", ".join(f"{name}: {task}" for name, task in tasks.items())
        raise UserError(f"These models are for different tasks ({found}). Set --task=classification to compare them.")
    return tasks[plan[0].model.name]
