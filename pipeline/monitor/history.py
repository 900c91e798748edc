"""metrics.jsonl: one flat object per logged step, each step once."""

import json
import math
from pathlib import Path
from typing import Any

from pipeline.checkpoints.durable import write_text, writing

Row = dict[str, Any]


def read_history(path: Path) -> list[Row]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:  # torn by a kill
            continue
    return rows


class History:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Steps after the checkpoint are about to be taken again, so their lines go."""
        self.path = path
        kept = [row for row in read_history(path) if row["step"] <= resumed_step] if resumed_step else []
        write_text(path, "".join(map(_line, kept)))

    def log(self, row: Row) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(_line(row))

    def close(self) -> None:
        pass


def _line(row: Row) -> str:
    return (
        json.dumps({key: value if value is None or math.isfinite(value) else None for key, value in row.items()}) + "\n"
    )
