"""A comparison's figures: means over seeds with intervals, as text and as CSV."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from topk_train.atomic import atomic_file
from topk_train.inference.output_files import csv_lines
from topk_train.reports.comparison.study import LossResult
from topk_train.theory.paper.tables import mean_with_interval

Row = dict[str, Any]


def _estimate(name: str, values: Sequence[float]) -> Row:
    """The mean and its 95% interval, or None for what too few values cannot give."""
    if len(values) > 1:
        return mean_with_interval(name, values)
    return {name: values[0] if values else None, f"{name}_low": None, f"{name}_high": None}


def _with_margin(row: Row, name: str, digits: int, sign: str = "") -> str:
    if row[name] is None:
        return "-"
    margin = "" if row[f"{name}_high"] is None else f" ± {row[f'{name}_high'] - row[name]:.{digits}f}"
    return f"{row[name]:{sign}.{digits}f}{margin}"


def _formatted(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _overrides(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    header = list(dict.fromkeys(key for row in rows for key in row))
    with atomic_file(path) as draft:
        draft.write_bytes(csv_lines([header, *([row.get(key) for key in header] for row in rows)]))


@dataclass(frozen=True)
class Comparison:
    """The results of all losses, summarised against the loss `baseline`."""

    results: Sequence[LossResult]
    baseline: str
    has_test: bool

    @property
    def monitor(self) -> str:
        """The validation metric that chose the settings, such as "val/r@5"."""
        return self.results[0].trials[0].monitor

    @property
    def stage(self) -> str:
        return "test" if self.has_test else "val"

    @property
    def metric(self) -> str:
        """The reported metric: `monitor` on the test split, if there is one."""
        return f"{self.stage}/{self.monitor.partition('/')[2]}"

    def by_seed(self, loss: str, key: str) -> dict[int, float]:
        """Return the metric `key` of each of a loss's final runs, by seed."""
        (result,) = (result for result in self.results if result.loss == loss)
        return {record.seed: record.metrics[key] for record in result.seeds if key in record.metrics}

    def differences(self, loss: str) -> list[float]:
        """Return the loss's metric minus the baseline's, paired by seed, as a seed fixes row order and random data."""
        others = {} if loss == self.baseline else self.by_seed(self.baseline, self.metric)
        return [value - others[seed] for seed, value in self.by_seed(loss, self.metric).items() if seed in others]

    def _summary(self, result: LossResult) -> Row:
        def mean(key: str) -> float | None:
            return _estimate(key, list(self.by_seed(result.loss, key).values()))[key]

        values = list(self.by_seed(result.loss, self.metric).values())
        return {
            "loss": result.loss,
            "metric": self.metric,
            **_estimate("mean", values),
            "baseline": self.baseline,
            **_estimate("difference", self.differences(result.loss)),
            "validation": mean(self.monitor),
            "p@1": mean(f"{self.stage}/p@1"),
            "seconds": mean("train/step_seconds"),
            "cpu_seconds": mean("train/cpu_seconds"),
            "trials": len(result.trials),
            "seeds": len(values),
            "diverged_seeds": len(result.seeds) - len(values),
            "at_edge": " ".join(result.open_axes) if result.seeds else "",
            "settings": _overrides(result.settings) if result.seeds else "",
        }

    def summary(self) -> list[Row]:
        """Return one row for each loss, with its means, intervals, times and best settings."""
        return [self._summary(result) for result in self.results]

    def runs(self) -> list[Row]:
        """Return one row for each run, with all its metrics."""
        return [
            {"loss": result.loss, "run": f"{kind}-{number}", "seed": record.seed, "diverged": not record.metrics}
            | {"settings": _overrides(record.values), **record.metrics}
            for result in self.results
            for kind, records in (("trial", result.trials), ("repeat", result.seeds))
            for number, record in enumerate(records, 1)
        ]

    def _notes(self, row: Row) -> list[str]:
        if not row["seeds"] + row["diverged_seeds"]:
            return [f"{row['loss']}: every trial diverged."]
        notes = [f"loss={row['loss']} {row['settings']}".strip()]
        if row["at_edge"] and row["trials"] > 1:
            notes.append(f"  Not tried on both sides: {row['at_edge'].replace(' ', ', ')}. More trials may do better.")
        if row["diverged_seeds"]:
            notes.append(f"  {row['diverged_seeds']} of its seeds diverged, and are left out of its figures.")
        return notes

    def text(self) -> str:
        """Format the summary as a table for the terminal."""
        rows = self.summary()
        digits = 6 if all(abs(row["mean"] or 0) < 0.01 for row in rows) else 4  # Regrets can be tiny.
        columns = {
            "loss": [row["loss"] for row in rows],
            self.monitor: [_formatted(row["validation"], f".{digits}f") for row in rows],
            self.metric: [_with_margin(row, "mean", digits) for row in rows],
            f"minus {self.baseline}": [_with_margin(row, "difference", digits, "+") for row in rows],
        }
        columns.setdefault(f"{self.stage}/p@1", [_formatted(row["p@1"], ".4f") for row in rows])
        columns |= {
            "seconds": [_formatted(row["seconds"], ".1f") for row in rows],
            "CPU seconds": [_formatted(row["cpu_seconds"], ".1f") for row in rows],
            "trials": [str(row["trials"]) for row in rows],
            "seeds": [str(row["seeds"]) for row in rows],
        }
        padded = [
            [format(cell, f"{'>' if index else '<'}{max(map(len, [title, *cells]))}") for cell in [title, *cells]]
            for index, (title, cells) in enumerate(columns.items())
        ]
        lines = ["  ".join(cells) for cells in zip(*padded, strict=True)]
        lines += ["", "Means over seeds, ± a 95% interval. Times are of one run's training steps."]
        if not self.has_test:
            lines.append("There is no test split. These figures are optimistic: the same rows chose the settings.")
        return "\n".join([*lines, "", "Best settings:", *(note for row in rows for note in self._notes(row))])
