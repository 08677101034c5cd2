"""metrics.jsonl, which is read a line at a time, since a long run has millions."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gptlet.files import replacing

METRICS = "metrics.jsonl"
Row = dict[str, Any]


def read_rows(folder: Path) -> Iterator[Row]:
    if not (folder / METRICS).exists():
        return
    with open(folder / METRICS, "rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # a kill can leave half a line
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def truncate_metrics(folder: Path, last_step: int) -> None:
    """Drop the rows of steps that a resumed run will take again."""
    with replacing(folder / METRICS) as draft, open(draft, "w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(row) + "\n" for row in read_rows(folder) if row["step"] <= last_step)
