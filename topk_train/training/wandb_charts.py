"""The tables and plots of a finished run, as wandb's objects."""

import re
from pathlib import Path
from typing import Any

from topk_train.data.dataset import Dataset
from topk_train.training.result import RunResult
from topk_train.training.shown_labels import shown_label

SHOWN_ROWS = 200


def _metric_rows(metrics: dict[str, float]) -> list[list[Any]]:
    names = [key.removeprefix("val/") for key in sorted(metrics) if key.startswith("val/")]
    return [[name, metrics[f"val/{name}"], metrics.get(f"test/{name}")] for name in names]


def _curve(metrics: dict[str, float], pattern: str) -> list[list[float]]:
    """A metric against k."""
    return sorted([int(match[1]), value] for key, value in metrics.items() if (match := re.fullmatch(pattern, key)))


def _prediction_rows(result: RunResult, dataset: Dataset, stage: str, k: int) -> list[list[Any]]:
    sample, labels = result.samples[stage], getattr(dataset, stage).labels

    def named(ids: list[int]) -> list[str]:
        return [shown_label(dataset, label) for label in ids]

    rows = []
    for place in range(0, len(sample.rows), -(-len(sample.rows) // SHOWN_ROWS)):
        row = int(sample.rows[place])
        truth = labels.ids[labels.offsets[row] : labels.offsets[row + 1]].tolist()
        shown = sample.ids[place, :k].tolist()
        rows.append([row, named(truth), named(shown), sample.scores[place, :k].tolist(), bool({*truth} & {*shown})])
    return rows


def charts(result: RunResult, dataset: Dataset, k: int, report: Path) -> dict[str, Any]:
    """The final figures, sample predictions, curves against k and the report, by their keys in wandb."""
    import wandb

    stage = "test" if "test" in result.samples else "val"
    items: dict[str, Any] = {
        "results/metrics": wandb.Table(["metric", "val", "test"], _metric_rows(result.metrics)),
        "results/predictions": wandb.Table(
            ["row", "true", "shown", "scores", "hit"], _prediction_rows(result, dataset, stage, k)
        ),
    }
    for name, pattern in {"error": r"top(\d+)_error", "recall": r"r@(\d+)"}.items():
        table = wandb.Table(["k", name], _curve(result.metrics, f"{stage}/{pattern}"))
        items[f"results/{name}_by_k"] = wandb.plot.line(table, "k", name, title=f"{stage} {name} at k")
    if report.is_file():
        items["results/report"] = wandb.Html(report.read_text(encoding="utf-8"), inject=False, data_is_not_path=True)
    return items
