"""The finished runs of `finetune compare`: their scores on every set, and no state that only training needs."""

from dataclasses import replace
from math import isclose
from pathlib import Path

from data_prep.common import durable
from data_prep.common.notices import log
from pipeline.experiments.model_comparison import FinishedRun
from pipeline.finetuning.example_scores import Scores, scores_path, step_of
from pipeline.finetuning.examples import Example, fingerprint
from pipeline.finetuning.settings import FinetuneConfig
from pipeline.inference.predictor import Predictor
from pipeline.runs.checkpoint import checkpoints_in
from pipeline.runs.folder import RunFolder
from pipeline.runs.saved_run import SavedRun
from pipeline.system.hardware import release_memory


def drop_checkpoints(config: FinetuneConfig) -> None:
    """Delete a finished run's checkpoints, but for those that checkpoint.pin or checkpoint.keep asks for."""
    if config.checkpoint.keep > 1:
        return
    for checkpoint in checkpoints_in(config.folder):
        if checkpoint.step not in config.checkpoint.pin:
            with durable.writing(checkpoint.path):
                checkpoint.remove()


def finished_run(config: FinetuneConfig, sets: dict[str, list[Example]]) -> FinishedRun:
    """Read the scores of a run's exported model, after scoring it on those of `sets` that are new to it."""
    status = RunFolder(config.folder).read_status()
    assert status
    metrics = status.results
    step = step_of(config.folder, metrics)
    scores = {"eval/": Scores.load(scores_path(config.folder, step))}
    paths = {name: scores_path(config.folder, step, fingerprint(examples)) for name, examples in sets.items()}
    new = {name: path for name, path in paths.items() if not path.exists()}
    if new:
        log.info(f"Scoring {config.folder / 'model'} on {', '.join(new)}.")
        _score(config, status.run, {path: sets[name] for name, path in new.items()})
        release_memory()
    for name, path in paths.items():
        prefix = f"eval/{name}/"
        scores[prefix] = Scores.load(path)
        own = {prefix + key: value for key, value in scores[prefix].metrics().items()}
        if not isclose(metrics.get(f"{prefix}loss", -1), own[f"{prefix}loss"], rel_tol=1e-4):  # of another file, if any
            metrics = {key: value for key, value in metrics.items() if not key.startswith(prefix)}
            if config.eval.metrics:
                log.warning(f"{config.folder} was trained without the set {name}, which lacks your own metrics.")
        metrics |= own
    return FinishedRun(config.folder, config.seed, metrics, scores)


def _score(config: FinetuneConfig, saved: SavedRun, sets: dict[Path, list[Example]]) -> None:
    """Score in the run's own precision and micro-batches, as if it had been given these sets from the start."""
    exported = replace(config.model, name=str(config.folder / "model"))
    own = replace(config, model=exported, task=saved.settings["task"])
    predictor = Predictor(own, saved.choices.micro_batch_size or 1, saved.choices.precision)
    for path, examples in sets.items():
        predictor.kind.score(examples, predictor(examples)).save(path)
