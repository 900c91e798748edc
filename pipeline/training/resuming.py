"""What a run is, as its checkpoints record it, and what may change when it is resumed or branched."""

import json
import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from data_prep.common.errors import UserError
from data_prep.common.notices import log
from data_prep.common.user_code import name_of
from pipeline.config import Plugin, RunConfig
from pipeline.config.loader import as_tree, flat_settings
from pipeline.config.phases import phases_of
from pipeline.data.order import Stretch
from pipeline.optim.schedule import Schedule, absolute
from pipeline.training.phases import Phase, begun_before, lay_out, run_phases
from pipeline.training.task import Task

# Settings, or whole sections, that leave the mathematics alone. The length is checked apart.
FREE_ON_RESUME = {
    *("out", "eval", "checkpoint", "log", "hooks", "model.attention", "model.trust_remote_code"),
    *("train.steps", "train.tokens", "train.epochs", "train.micro_batch_size", "train.compile", "train.fast_head"),
    *("train.gradient_checkpointing", "train.processes", "train.strategy", "train.fsdp", "train.deepspeed"),
    *("train.timeout_minutes", "train.time_limit_minutes", "train.max_skipped", "train.loop"),
}
# A branch may change everything else too, but for these.
FIXED_IN_BRANCH = {"seed", "model", "optim.name", "objective.name", "data.tokenizer", "data.order"}
RATE_JUMP = 2
BRANCH_HINT = "To go on with other settings, branch: give a new out and --train.branch_from={out}."


@dataclass
class Record:
    settings: dict[str, Any]
    steps: int
    warmup: int
    phases: list[Stretch]  # how the data is read, from step 0 to the end
    model_fingerprint: str | None = None
    choices: dict[str, Any] = field(default_factory=dict)  # what auto chose
    parent: dict[str, Any] | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    phase_starts: list[int] = field(default_factory=list)  # the step after which each entry of config.phases holds

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Record":
        size = {"block_size": saved["settings"].get("data.block_size", 0)}  # once, it could not change
        return replace(cls(**saved), phases=[Stretch(**size | stretch) for stretch in saved["phases"]])

    @property
    def first_step(self) -> int:
        """The step after which this run began."""
        return self.parent["step"] if self.parent else 0

    def run_phases(self, config: RunConfig, task: Task) -> list[Phase]:
        return run_phases(config, task, self.phases, [self.first_step, *self.phase_starts, self.steps])


@dataclass(frozen=True)
class Request:
    """The run that the command asks for."""

    config: RunConfig
    task: Task
    model_fingerprint: str | None

    def new(self) -> Record:
        return self._record([], 0)

    def resumed(self, saved: Record, step: int) -> Record:
        hint = BRANCH_HINT.format(out=self.config.out)
        if changes := self.changes(saved):
            raise UserError(f"{self.config.out} was started with other settings:\n{_listed(changes)}\n{hint}")
        inherited = begun_before(saved.phases, saved.first_step) if phases_of(self.config) else saved.phases
        planned = self._record(inherited, saved.first_step)
        steps = planned.steps
        decay_start = Schedule(self.config.optim, saved.steps, saved.warmup).decay_start
        if steps < saved.steps or (steps > saved.steps and decay_start is not None and step > decay_start):
            why = "cannot be shortened" if steps < saved.steps else f"its rate has decayed since step {decay_start}"
            raise UserError(
                f"{self.config.out} was planned for {saved.steps} steps, not {steps} (train.steps, train.tokens or "
                f"train.epochs), and {why}.\n{hint}"
            )
        for number, (then, now) in enumerate(zip(saved.phase_starts, planned.phase_starts, strict=True), 2):
            if then != now and then < step:
                raise UserError(
                    f"{self.config.out} cannot be extended: phase {number} began after step {then}, and in a run of "
                    f"{steps} steps it would begin after {now}.\n{hint}"
                )
        if self.model_has_changed(saved):
            name = self.config.model.name or "the model"
            log.warning(f"{name} has changed. The run goes on from the model it began with.")
        if steps > saved.steps:
            log.info(f"The run is extended from {saved.steps} to {steps} steps.")
        return replace(
            saved, settings=planned.settings, steps=steps, phases=planned.phases, phase_starts=planned.phase_starts
        )

    def branched(self, parent: Record, step: int, place: str) -> Record:
        changes = self.changes(parent)
        if fixed := {key: change for key, change in changes.items() if _within(key, FIXED_IN_BRANCH)}:
            raise UserError(f"A branch of {place} cannot change these:\n{_listed(fixed)}\nSet them as in the parent.")
        record = self._record(begun_before(parent.phases, step), step)
        if record.steps <= step:
            raise UserError(f"{place} is at step {step}, and a branch's length counts from 0. Raise train.steps.")
        if "optim.warmup" not in changes:
            record.warmup = parent.warmup
        if (decay_start := Schedule(self.config.optim, record.steps, record.warmup).decay_start or step) < step:
            log.info(f"The branch joins its schedule in mid-decay: that begins at step {decay_start}.")
        self._warn_of_jump(parent, record, step)
        changes.pop("train.branch_from", None)
        log.info(f"Branching from {place}" + (f", with changes:\n{_listed(changes)}" if changes else "."))
        choices = dict(parent.choices)
        choices.pop("checked", None)  # a branch may change the objective's settings
        if changes.keys() & {"data.block_size", "phases"}:
            choices.pop("layout", None)  # the micro-batch was right for other blocks
        return replace(record, choices=choices, parent={"checkpoint": place, "step": step, "run_id": parent.run_id})

    def model_has_changed(self, saved: Record) -> bool:
        fingerprints = {self.model_fingerprint, saved.model_fingerprint}
        return len(fingerprints - {None}) > 1 and self.config.model.name == saved.settings["model.name"]

    def changes(self, saved: Record) -> dict[str, tuple[Any, Any]]:
        # A setting that came with a later release counts as having had its default.
        old = flat_settings(type(self.config)()) | saved.settings
        new = self._settings()
        same = set(FREE_ON_RESUME)
        if self.model_fingerprint and self.model_fingerprint == saved.model_fingerprint:
            same.add("model.name")  # a moved folder
        if new["train.precision"] in ("auto", saved.choices.get("precision")):
            same.add("train.precision")
        keys = sorted(key for key in old | new if old.get(key) != new.get(key) and not _within(key, same))
        return {key: (old.get(key), new.get(key)) for key in keys}

    def _warn_of_jump(self, parent: Record, branch: Record, step: int) -> None:
        optim = self.config.optim
        saved = {key: parent.settings[f"optim.{key}"] for key in ("lr", "schedule", "decay", "min_lr_ratio")}
        if ":" in saved["schedule"]:  # nothing stored decides what code runs
            if saved["schedule"] != name_of(optim.schedule):
                return
            saved["schedule"] = optim.schedule
        earlier = Schedule(replace(optim, **saved), parent.steps, parent.warmup)
        before = saved["lr"] * earlier.factor(step)
        after = optim.lr * Schedule(optim, branch.steps, branch.warmup).factor(step + 1)
        if step <= parent.warmup + 1 or after <= RATE_JUMP * before:
            return
        has_decayed = earlier.decay_start is not None and step > earlier.decay_start + 1
        log.warning(
            f"the rate jumps from {before:.2g} to {after:.2g} at step {step + 1}, which may undo some of the "
            f"training. The warm-up is not repeated: optim.warmup counts from step 0, and is {branch.warmup} steps. "
            f"For a gentler start, lower optim.lr or set optim.warmup well above {step}"
            + (f", or branch from before the decay, at step {earlier.decay_start} or earlier." if has_decayed else ".")
        )

    def _settings(self) -> dict[str, Any]:
        settings = flat_settings(self.config) | self.task.identity
        if self.config.model.transform:  # by its own name, so that its file may move
            transform = Plugin.of(self.config.model.transform)
            settings["model.transform"] = [name_of(transform.name).rpartition(":")[2], as_tree(transform.args)]
        return json.loads(json.dumps(settings))  # as they will be read back

    def _record(self, history: list[Stretch], step: int) -> Record:
        phases, (_, *phase_starts, steps) = lay_out(self.config, self.task, history, step)
        warmup = absolute(self.config.optim.warmup, steps)
        if self.config.optim.warmup < 1:
            warmup = min(warmup, steps - 1)  # or a run of one step would take it at rate 0
        return Record(self._settings(), steps, warmup, phases, self.model_fingerprint, phase_starts=phase_starts)


def _within(key: str, names: set[str]) -> bool:
    return any(key == name or key.startswith(name + ".") for name in names)


def _listed(changes: dict[str, tuple[Any, Any]]) -> str:
    return "\n".join(f"  {key}: was {old}, is now {new}" for key, (old, new) in changes.items())
