"""Which source each sample of a run comes from."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property


@dataclass(frozen=True)
class Phase:
    """A stretch of steps with one batch size and one set of weights. Sources are keyed by corpus fingerprint."""

    batch_size: int
    weights: dict[str, float]
    start_step: int = 0
    consumed: dict[str, int] = field(default_factory=dict)  # blocks read before this phase

    @cached_property
    def _shares_of_the_rest(self) -> list[tuple[str, Fraction]]:
        weights = sorted((source, Fraction(weight)) for source, weight in self.weights.items() if weight)
        return [(source, weight / sum(w for _, w in weights[i:])) for i, (source, weight) in enumerate(weights)]

    def samples_by(self, step: int) -> int:
        """How many blocks the run has read once `step` is done."""
        return sum(self.consumed.values()) + (step - self.start_step) * self.batch_size

    def locate(self, sample: int) -> tuple[str, int]:
        """The source of the run's n-th sample, and how many blocks that source gave before it.

        Each source takes its share, evenly spaced, of the samples that the sources before it left.
        """
        left = sample - self.samples_by(self.start_step)
        for source, share in self._shares_of_the_rest:
            taken = left * share.numerator // share.denominator
            if (left + 1) * share.numerator // share.denominator > taken:
                return source, self.consumed.get(source, 0) + taken
            left -= taken
        raise AssertionError("the last source takes all that is left")

    def consumed_by(self, step: int) -> dict[str, int]:
        left, consumed = (step - self.start_step) * self.batch_size, dict(self.consumed)
        for source, share in self._shares_of_the_rest:
            taken = left * share.numerator // share.denominator
            consumed[source] = consumed.get(source, 0) + taken
            left -= taken
        return consumed


def continued(phases: list[Phase], step: int, batch_size: int, weights: dict[str, float]) -> list[Phase]:
    """The phases of a run that goes on from `step` with these settings."""
    if not phases:
        return [Phase(batch_size, weights)]
    if (phases[-1].batch_size, phases[-1].weights) == (batch_size, weights):
        return phases
    return [*phases, Phase(batch_size, weights, step, phases[-1].consumed_by(step))]
