"""Runs side by side, from their run.json and metrics.jsonl alone: what differs, and whether they can be ranked."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.common.errors import UserError
from pipeline.config import BEST_MODES
from pipeline.runs.folder import HISTORY_FILE, RUN_FILE, RunFolder
from pipeline.runs.history import Row, finite, latest, read_history
from pipeline.runs.saved_run import RunStatus
from pipeline.system.notices import did_you_mean

LOSS = "eval/loss"
SHORT_FINGERPRINT = 8
FRAMING_TOKENS = 3  # the most that a block holds besides its text
# What `auto` stands for in these.
SAME_AS_AUTO = {
    "train.gradient_checkpointing": False,
    "train.fsdp.sharding": "full",
    "train.deepspeed.offload": False,
    "eval.best_mode": "min",
}


@dataclass(frozen=True)
class RunSummary:
    path: Path
    name: str
    status: RunStatus | None
    """None while the run waits for its first start."""
    rows: list[Row]

    @property
    def state(self) -> str:
        return RunFolder(self.path).state_of(self.status) if self.status else "not started"

    @property
    def settings(self) -> dict[str, Any]:
        return self.status.run.settings if self.status else {}

    @property
    def facts(self) -> dict[str, Any]:
        return self.status.run.facts if self.status else {}

    @property
    def evaluation(self) -> Row:
        """That of the exported model or, before there is one, the latest."""
        exported = self.status.results if self.status else None
        return finite(exported or {key: value for key, value in latest(self.rows).items() if key.startswith("eval/")})


def read_runs(folders: Sequence[Path]) -> list[RunSummary]:
    """Each is named by what tells its path from the others'."""
    unique = {folder.resolve(): folder for folder in folders}
    common = os.path.commonpath([place.parent for place in unique])
    runs = []
    for place, folder in unique.items():
        status = RunFolder(folder).read_status()
        if not status and (folder / RUN_FILE).exists():
            raise UserError(f"{folder / RUN_FILE} cannot be read. If that is a run, resume it, which writes a new one.")
        runs.append(RunSummary(folder, str(place.relative_to(common)), status, read_history(folder / HISTORY_FILE)))
    return runs


@dataclass(frozen=True)
class Comparison:
    runs: list[RunSummary]
    """The best first, if they are ranked."""
    metric: str
    ranks: dict[str, int]
    """Of the finished runs, by name."""
    obstacles: list[str]
    """Why there are no ranks."""
    settings: dict[str, dict[str, Any]]
    """Run's name -> those that differ between the runs."""

    @classmethod
    def of(cls, runs: list[RunSummary], metric: str = LOSS) -> "Comparison":
        known = {key for run in runs for key in run.evaluation}
        if metric != LOSS and metric not in known:
            raise UserError(f"No run has the evaluation metric '{metric}'.{did_you_mean(metric, known)}")
        values = {run.name: run.evaluation.get(metric) for run in runs}
        obstacles = _obstacles([run for run in runs if metric in run.evaluation], metric)
        sign = -1 if _mode(runs, metric) == "max" else 1
        finished = [run.name for run in runs if run.state == "finished" and not obstacles]
        scores = {name: sign * value for name in finished if (value := values[name]) is not None}
        ranks = {name: 1 + sum(other < score for other in scores.values()) for name, score in scores.items()}
        ordered = sorted(runs, key=lambda run: ranks.get(run.name, len(runs) + 1))
        return cls(ordered, metric, ranks, obstacles, _differing_settings(runs))

    def other_metrics(self) -> list[str]:
        """The losses on single sets by which all the runs can be ranked."""
        runs = [run for run in self.runs if run.evaluation]
        shared = [key for key in runs[0].evaluation if all(key in run.evaluation for run in runs)] if runs else []
        return [key for key in shared if key.endswith("/loss") and not _obstacles(runs, key)]


def as_text(value: Any) -> str:
    """A setting on one line, without characters that a terminal would obey."""
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def _mode(runs: list[RunSummary], metric: str) -> str:
    """Only the runs' own settings can tell for a metric of the user's."""
    told = [run.settings["eval.best_mode"] for run in runs if run.settings.get("eval.best_metric") == metric]
    return BEST_MODES.get(metric.rpartition("/")[2]) or next(iter(told), "min")


def _differing_settings(runs: list[RunSummary]) -> dict[str, dict[str, Any]]:
    shown = {run.name: _shown_settings(run) for run in runs if run.settings}

    def differs(key: str) -> bool:
        values = {json.dumps(settings.get(key), sort_keys=True) for settings in shown.values()}
        return len(values) > 1 and not (key in SAME_AS_AUTO and values == {'"auto"', json.dumps(SAME_AS_AUTO[key])})

    keys = [key for key in dict.fromkeys(key for settings in shown.values() for key in settings) if differs(key)]
    return {run.name: {key: shown.get(run.name, {}).get(key) for key in keys} for run in runs}


def _shown_settings(run: RunSummary) -> dict[str, Any]:
    """With the corpora by name, where the record has their fingerprints."""
    settings = {key: value for key, value in run.settings.items() if key != "out"}
    if weights := settings.pop("data.fingerprints", None):
        settings["data"] = _mixture(run, weights)
        settings["data.tokenizer"] = settings["data.tokenizer"][:SHORT_FINGERPRINT]
    return settings


def _mixture(run: RunSummary, shares: dict[str, float]) -> str:
    names = {corpus["fingerprint"]: name for name, corpus in run.facts.get("corpora", {}).items()}
    return ", ".join(
        f"{names.get(key, 'corpus')} ({key[:SHORT_FINGERPRINT]})" + (f" {share:.4g}" if len(shares) > 1 else "")
        for key, share in sorted(shares.items())
    )


def _obstacles(runs: list[RunSummary], metric: str) -> list[str]:
    """A line for each condition of the evaluation that the runs do not share."""
    conditions = {run.name: _conditions(run, metric) for run in runs}
    lines = []
    for label in dict.fromkeys(label for own in conditions.values() for label in own):
        groups: dict[str, list[str]] = {}
        for name, own in conditions.items():
            if label in own:  # else its objective differs, which is reason enough
                groups.setdefault(as_text(own[label]), []).append(as_text(name))
        if len(groups) > 1:
            lines.append(f"{label}: " + "; ".join(f"{value} in {_some(names)}" for value, names in groups.items()))
    return lines


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _conditions(run: RunSummary, metric: str) -> dict[str, Any]:
    """All that the metric depends on, besides the model."""
    settings = run.settings
    set_name = metric.removeprefix("eval/").rpartition("/")[0]
    if "task" in settings:
        return _finetuning_conditions(run, set_name, metric)
    objective = settings["objective.name"]
    shares = _validation_shares(run, set_name)
    block_size = run.facts["validation"]["block_size"]
    conditions = {
        "objective": objective,
        "tokenizer": settings["data.tokenizer"][:SHORT_FINGERPRINT],
        "validation set": ", ".join(f"{key} {share:.4g}" if share < 1 else key for key, share in shares.items()),
        "block size": block_size,
        "data.isolate_documents": settings["data.isolate_documents"],
        "eval.max_blocks": "all" if _takes_every_block(run, set_name, block_size) else settings["eval.max_blocks"],
    }
    if ":" in objective:  # the user's own is evaluated as it is trained
        return conditions | {key: value for key, value in settings.items() if key.startswith("objective.")}
    if objective != "causal":
        conditions["eval.mask_rate"] = settings["eval.mask_rate"]
    return conditions


def _validation_shares(run: RunSummary, set_name: str) -> dict[str, float]:
    """Fingerprint -> how much that corpus counts in the metric. A source's name plays no part."""
    sets = run.facts["validation"]["sets"]
    if set_name in sets:
        return {sets[set_name]["fingerprint"][:SHORT_FINGERPRINT]: 1.0}
    if path := run.settings.get(f"eval.sets.{set_name}"):  # all that earlier releases recorded
        return {path: 1.0}
    return dict(
        sorted((each["fingerprint"][:SHORT_FINGERPRINT], each["share"]) for each in sets.values() if each["share"])
    )


def _takes_every_block(run: RunSummary, set_name: str, block_size: int) -> bool:
    """Then a larger eval.max_blocks would change nothing."""
    if f"eval.sets.{set_name}" in run.settings:  # its size is not recorded
        return False
    tokens = max((corpus["tokens"]["validation"] for corpus in run.facts.get("corpora", {}).values()), default=0)
    return 0 < tokens <= run.settings["eval.max_blocks"] * (block_size - FRAMING_TOKENS)


def _finetuning_conditions(run: RunSummary, set_name: str, metric: str) -> dict[str, Any]:
    settings = run.settings
    conditions = {
        "objective": settings["task"],
        "validation set": settings.get(f"eval.sets.{set_name}") or settings["data.validation"],
    }
    if settings["task"] == "text-to-text" and metric.endswith(("/loss", "/perplexity")):
        conditions["model, and so perhaps tokenizer"] = settings["model.name"]  # the loss is one of tokens
    return conditions
