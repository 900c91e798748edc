"""How long a preset takes to reach the loss that `Trainer` and AdamW end at, on the same model, tokenizer and data.

`losses` trains both sides, and does not mind a busy machine. It keeps each result in FOLDER and repeats none,
so give a new folder for another text or another shape of model.
`seconds` needs an idle machine. It times the sides' steps in alternating turns, and prints the table.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from itertools import groupby, pairwise, product
from operator import attrgetter
from pathlib import Path
from statistics import median

from benchmarks.loss_sides import PRESETS, Sides, recipe_of
from benchmarks.pacing import Contestant
from benchmarks.peers import DEVICE
from benchmarks.results import report
from pipeline.system.hardware import tune

BLOCKS = {"mlm": 38_400, "causal": 16_000}  # that Trainer reads, whatever its batch size
LADDER = 1.25  # from one length of the preset to the next
MOST_RUNGS = 10
FINALISTS = 2  # of Trainer's batch sizes, since the one with the lowest loss may have the slower steps

Runner = tuple[str, str, int]  # family, side and Trainer's batch size: all that the time of a step depends on


@dataclass(frozen=True)
class Trial:
    """A whole run, with its own warm-up and decay."""

    family: str
    side: str
    seed: int
    steps: int
    batch_size: int = 0  # this and the rate are Trainer's; the preset's are in its recipe
    lr: float = 0.0
    recipe: str = ""
    loss: float | None = None

    @property
    def runner(self) -> Runner:
        return self.family, self.side, self.batch_size


class Results:
    """A file with a line for each trial, to which several processes may add."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "losses.jsonl"

    def trials(self) -> list[Trial]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        trials = [Trial(**json.loads(line)) for line in lines]
        return [trial for trial in trials if trial.side == "Trainer" or trial.recipe == recipe_of(trial.family)]

    def done(self, wanted: Trial, train: Callable[[], float]) -> Trial:
        trial = next((each for each in self.trials() if replace(each, loss=None) == wanted), None)
        if not trial:
            trial = replace(wanted, loss=train())
            with self.path.open("a") as file:
                file.write(json.dumps(asdict(trial)) + "\n")
        print(trial, flush=True)
        return trial

    def ladder(self, baseline: Trial) -> list[Trial]:
        """The preset's runs with this seed, from short to long."""
        alike = baseline.family, "pretrain", baseline.seed
        return sorted((t for t in self.trials() if (t.family, t.side, t.seed) == alike), key=attrgetter("steps"))

    def tuning(self, family: str) -> list[Trial]:
        """Trainer's runs with seed 0, from best to worst."""
        alike = family, "Trainer", 0
        return sorted((t for t in self.trials() if (t.family, t.side, t.seed) == alike), key=attrgetter("loss"))

    def finalists(self, family: str) -> list[Trial]:
        """Trainer's best batch sizes, each at its best rate."""
        best: dict[int, Trial] = {}
        for trial in self.tuning(family):
            best.setdefault(trial.batch_size, trial)
        return list(best.values())[:FINALISTS]

    def races(self) -> list[list[Trial]]:
        """For each finalist, its runs with all seeds."""
        trials = sorted(self.trials(), key=attrgetter("seed"))
        finalists = [finalist for family in PRESETS for finalist in self.finalists(family)]
        return [[t for t in trials if (t.runner, t.lr) == (each.runner, each.lr)] for each in finalists]


def steps_to(loss: float, ladder: list[Trial]) -> float | None:
    """Interpolated on a log scale, between neighbouring runs on either side of `loss`. Of several, the last counts."""
    for short, long in reversed([*pairwise(ladder)]):
        if short.loss > loss >= long.loss and long.steps <= short.steps * LADDER**2:
            return short.steps * (long.steps / short.steps) ** ((short.loss - loss) / (short.loss - long.loss))
    return None


def check_best_is_inside(tuning: list[Trial]) -> None:
    best = tuning[0]
    batch_sizes = [trial.batch_size for trial in tuning]
    rates = [trial.lr for trial in tuning if trial.batch_size == best.batch_size]
    if not (min(batch_sizes) < best.batch_size < max(batch_sizes) and min(rates) < best.lr < max(rates)):
        sys.exit(f"Trainer's best setting, {best.batch_size}:{best.lr}, is at the edge of those tried. Add one beyond.")


def find_losses(options: argparse.Namespace) -> None:
    tune(DEVICE)  # speeds both sides up, and changes no loss
    family = options.family
    sides = Sides.prepared(family, options.text, options.folder)
    results = Results(options.folder)

    def trainer(seed: int, batch_size: int, lr: float) -> Trial:
        settings = seed, BLOCKS[family] // batch_size, batch_size, lr
        return results.done(Trial(family, "Trainer", *settings), lambda: sides.trainer_loss(*settings))

    def preset(seed: int, steps: int) -> Trial:
        wanted = Trial(family, "pretrain", seed, steps, recipe=recipe_of(family))
        return results.done(wanted, lambda: sides.preset_loss(seed, steps))

    for setting in options.tried:
        batch_size, lr = setting.split(":")
        trainer(0, int(batch_size), float(lr))
    check_best_is_inside(results.tuning(family))
    for finalist, seed in product(results.finalists(family), range(options.seeds)):
        baseline = trainer(seed, finalist.batch_size, finalist.lr)
        rung = 0
        while not steps_to(baseline.loss, results.ladder(baseline)) and abs(rung) < MOST_RUNGS:
            rung += 1 if preset(seed, round(options.first_guess * LADDER**rung)).loss > baseline.loss else -1


def time_steps(runners: set[Runner], options: argparse.Namespace) -> dict[Runner, float]:
    """The seconds of each one's step, compiled or not, whichever is faster."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        contestants = {}
        for runner in sorted(runners):
            for compiled in (False,) if options.eager else (False, True):
                out = f"{scratch}/{len(contestants)}"
                arguments = json.dumps([str(options.folder), out, *runner, compiled])
                contestant = Contestant([sys.executable, "-m", "benchmarks.loss_sides", arguments], Path(f"{out}.log"))
                contestants[runner, compiled] = cleanup.enter_context(closing(contestant))
        for contestant in contestants.values():
            contestant.result()
        turns = [
            {key: 1 / contestant.burst(options.seconds)["steps_per_s"] for key, contestant in contestants.items()}
            for _ in range(options.turns)
        ]
    fastest: dict[Runner, float] = {}
    for runner, compiled in contestants:
        times = [turn[runner, compiled] for turn in turns]
        fastest[runner] = min(median(times), fastest.get(runner, median(times)))
        name = " ".join(str(part) for part in (*runner, "compiled" if compiled else "eager") if part)
        print(f"{name:30}{median(times):.4f} s a step ({min(times):.4f} to {max(times):.4f})")
    return fastest


def print_table(results: Results, step_seconds: dict[Runner, float]) -> None:
    rows = []
    for baselines in results.races():
        first = baselines[0]
        theirs = first.steps * step_seconds[first.runner]
        reached = {each: steps for each in baselines if (steps := steps_to(each.loss, results.ladder(each)))}
        ours = [steps * step_seconds[first.family, "pretrain", 0] for steps in reached.values()]
        share = f"{median(ours) / theirs:.2f}" if ours else ""
        if len(reached) < len(baselines):
            share += f" ({len(reached)} of {len(baselines)} seeds: run `losses` to its end)"
        rows.append(
            {
                "`Trainer`'s run": f"{first.family}, {first.steps} steps of {first.batch_size} at {first.lr:g}",
                "Its losses": ", ".join(f"{baseline.loss:.3f}" for baseline in reached),
                "Its seconds": f"{theirs:.0f}",
                "The preset's steps to each": ", ".join(f"{each:.0f}" for each in reached.values()),
                "Seconds": ", ".join(f"{each:.0f}" for each in ours),
                "Median share": share,
            }
        )
    report("time-to-loss", rows)


def print_tuning(results: Results) -> None:
    rows = []
    for family in PRESETS:
        trials = sorted(results.tuning(family), key=attrgetter("batch_size", "lr"))
        for batch_size, own in groupby(trials, attrgetter("batch_size")):
            losses = ", ".join(f"{trial.loss:.3f} at {trial.lr:g}" for trial in own)
            rows.append({"`Trainer`'s batch": f"{family}, {batch_size}", "Loss with seed 0, by rate": losses})
    report("trainer-tuning", rows)


def plot(family: str, results: Results, step_seconds: dict[Runner, float], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()

    def draw(trials: list[Trial], style: str, label: str | None) -> None:
        axes.plot([t.steps * step_seconds[t.runner] for t in trials], [t.loss for t in trials], style, label=label)

    best = [trial for race in results.races() for trial in race if trial.family == family]
    draw(best, "sC1", "Trainer, tuned")
    for seed, baseline in {trial.seed: trial for trial in best}.items():
        draw(results.ladder(baseline), "o-C0", None if seed else f"pretrain {PRESETS[family]}")
    axes.set(xlabel="seconds of training (each point is a whole run)", ylabel="held-out loss", title=family)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(LogFormatter())  # plain numbers
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.grid(which="both", linewidth=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def find_seconds(options: argparse.Namespace) -> None:
    results = Results(options.folder)
    if not (races := results.races()):
        sys.exit(f"{options.folder} holds no results. Run `losses` first.")
    families = {first.family for first, *_ in races}
    runners = {first.runner for first, *_ in races} | {(family, "pretrain", 0) for family in families}
    step_seconds = time_steps(runners, options)
    print_tuning(results)
    print_table(results, step_seconds)
    for family in families if options.plots else ():
        plot(family, results, step_seconds, options.plots / f"time-to-loss-{family}.png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    losses = commands.add_parser("losses")
    losses.add_argument("folder", type=Path)
    losses.add_argument("family", choices=PRESETS)
    losses.add_argument("text", type=Path, help="any input of prep")
    losses.add_argument("tried", nargs="+", metavar="BATCH:RATE", help="Trainer's, tried on seed 0")
    losses.add_argument("--seeds", type=int, default=3)
    losses.add_argument("--first-guess", type=int, default=500, help="steps of the preset's first run")
    losses.set_defaults(run=find_losses)
    seconds = commands.add_parser("seconds")
    seconds.add_argument("folder", type=Path)
    seconds.add_argument("--turns", type=int, default=5)
    seconds.add_argument("--seconds", type=float, default=1.5, help="least length of a turn")
    seconds.add_argument("--eager", action="store_true", help="compile neither side: only shows that the script runs")
    seconds.add_argument("--plots", type=Path, help="a folder for the charts")
    seconds.set_defaults(run=find_seconds)
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
