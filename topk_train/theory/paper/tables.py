"""Results as lists of rows: their means over seeds, and their CSV files."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from topk_train.atomic import atomic_file

Table = list[dict[str, Any]]


def mean_with_interval(name: str, values: ArrayLike) -> dict[str, float]:
    """The columns `name`, `name_low` and `name_high`: the mean and Student's 95% interval for it."""
    values = np.asarray(values, dtype=np.float64)
    mean = values.mean()
    radius = stdtrit(values.size - 1, 0.975) * values.std(ddof=1) / np.sqrt(values.size)
    return {name: float(mean), f"{name}_low": float(mean - radius), f"{name}_high": float(mean + radius)}


def summarise(runs: Table, keys: Sequence[str], measures: Sequence[str]) -> Table:
    """One row for each combination of `keys`, with the mean and interval of each measure."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    summary = []
    for values, group in groups.items():
        row = dict(zip(keys, values, strict=True))
        for measure in measures:
            row |= mean_with_interval(measure, [run[measure] for run in group])
        summary.append(row)
    return summary


def select(table: Table, **wanted: Any) -> Table:
    """Return the rows whose cells equal all of `wanted`."""
    return [row for row in table if all(row[key] == value for key, value in wanted.items())]


def column(table: Table, key: str) -> np.ndarray:
    return np.array([row[key] for row in table])


def distinct(table: Table, key: str) -> list:
    """Return a column's distinct values, in order of first appearance."""
    return list(dict.fromkeys(row[key] for row in table))


def write_csv(path: Path, table: Table) -> None:
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, fieldnames=list(table[0]), lineterminator="\n")
        writer.writeheader()
        for row in table:
            writer.writerow({key: f"{cell:.7g}" if isinstance(cell, float) else cell for key, cell in row.items()})
