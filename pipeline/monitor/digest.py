"""What the report needs of a run's history, in a size that does not grow with the number of steps."""

from collections import defaultdict
from collections.abc import Iterable

from pipeline.monitor.charts import LARGEST_DRAWN, Curve
from pipeline.runs.history import Row, updated

MOST_COMPLETIONS = 8  # of one prompt


class Digest:
    def __init__(self, rows: Iterable[Row] = (), completions: Iterable[Row] = (), is_branch: bool = False) -> None:
        self.first: Row = {}
        self.latest: Row = {}  # each key's most recent value
        self.evaluation: Row = {}  # the most recent row that has one
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.skipped: list[int] = []
        self._is_branch = is_branch
        self._completions: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            self.add(row)
        for row in completions:
            self.add_completion(row)

    def add(self, row: Row) -> None:
        count = row.get("train/skipped_steps", 0)
        inherited = count if self._is_branch else 0  # a branch goes on from its parent's count
        if count > self.latest.get("train/skipped_steps", inherited):
            self.skipped.append(row["step"])
        self.first = self.first or row
        self.latest = updated(self.latest, row)
        if any(key.startswith("eval/") for key in row):
            self.evaluation = row
        for key, value in row.items():
            if value is not None and abs(value) < LARGEST_DRAWN:
                self.curves[key].add(row["step"], value)

    def add_completion(self, row: Row) -> None:
        self._completions[row["prompt"]].append(row)

    def completions(self) -> dict[str, list[Row]]:
        """By prompt: the first, the latest, and a few spread evenly between them."""

        def spread(rows: list[Row]) -> list[Row]:
            kept = {number * (len(rows) - 1) // (MOST_COMPLETIONS - 1) for number in range(MOST_COMPLETIONS)}
            return [rows[index] for index in sorted(kept)]

        return {prompt: spread(rows) for prompt, rows in self._completions.items()}
