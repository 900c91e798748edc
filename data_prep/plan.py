"""Group the inputs into parts that can be read on their own, and share those among the tasks of a job array."""

from dataclasses import dataclass, field

from data_prep.sources.discovery import Source


@dataclass
class Part:
    """Consecutive whole files. Their documents are cut into shards by size as they are read."""

    index: int
    is_validation: bool
    sources: list[Source] = field(default_factory=list)
    size: int = 0  # on disk; a streamed file adds nothing


def plan_parts(train: list[Source], validation: list[Source], part_bytes: float) -> list[Part]:
    parts: list[Part] = []
    for is_validation, sources in ((False, train), (True, validation)):
        is_full = True
        for source in sources:
            if is_full or source.size is None or source.size >= part_bytes:
                parts.append(Part(len(parts), is_validation))
            parts[-1].sources.append(source)
            parts[-1].size += source.size or 0
            is_full = source.size is None or parts[-1].size >= part_bytes
    return parts


@dataclass(frozen=True)
class Task:
    """Task `index` of `count`. Which task writes a shard never changes what is in it."""

    index: int = 0
    count: int = 1

    def turns(self, parts: list[Part], part_bytes: float) -> dict[int, tuple[int, int]]:
        """Part index -> (turn, n): this task writes the part's shards whose number is `turn` modulo `n`.

        A part larger than a task's fair share is read by several tasks, which take its shards in turn.
        """
        weights = [part.size or part_bytes for part in parts]
        fair_share = sum(weights) / self.count
        loads, turns = [0.0] * self.count, {}
        for part in sorted(parts, key=lambda part: -weights[part.index]):
            weight = weights[part.index]
            sharing = max(1, min(self.count, round(weight / fair_share)))
            for turn, task in enumerate(sorted(range(self.count), key=loads.__getitem__)[:sharing]):
                loads[task] += weight / sharing
                if task == self.index:
                    turns[part.index] = turn, sharing
        return turns
