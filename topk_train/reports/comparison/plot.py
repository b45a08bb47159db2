"""A comparison as a picture: each loss's result, its difference from the baseline, and its training time."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from topk_train.atomic import atomic_file
from topk_train.reports.comparison.results import Comparison, Row
from topk_train.theory.paper.plots import STYLES


def style(loss: str) -> tuple[str, str]:
    """A loss's title and colour, as in the paper's pictures."""
    return STYLES.get(loss, (loss, "#555555", ""))[:2]


def draw_intervals(axes: Axes, rows: Sequence[Row], name: str) -> None:
    """A dot and a bar for the column `name` of each row, from the top down."""
    for y, row in enumerate(rows):
        colour = style(row["loss"])[1]
        if row[f"{name}_low"] is not None:
            axes.hlines(y, row[f"{name}_low"], row[f"{name}_high"], color=colour, linewidth=2)
        if row[name] is not None:
            axes.plot(row[name], y, "o", color=colour)
    axes.set_yticks(range(len(rows)), [style(row["loss"])[0] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x", alpha=0.25)


def write_plot(path: Path, comparison: Comparison, is_lower_better: bool) -> None:
    """Save the comparison as a PNG file."""
    rows = comparison.summary()
    figure = Figure(figsize=(10, 1.4 + 0.45 * len(rows)), layout="constrained")
    result, difference, times = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    draw_intervals(result, rows, "mean")
    draw_intervals(difference, rows, "difference")
    difference.axvline(0, color="black", linewidth=0.8)
    for y, row in enumerate(rows):
        colour = style(row["loss"])[1]
        values = list(comparison.by_seed(row["loss"], comparison.metric).values())
        result.plot(values, [y + 0.22] * len(values), "|", color=colour, markersize=6)
        if values:
            times.bar_label(times.barh(y, row["seconds"], height=0.5, color=colour), fmt=" %.1f")
        else:
            result.text(0.5, y, "diverged", transform=result.get_yaxis_transform(), ha="center", va="center")
    result.set_xlabel(f"{comparison.metric} ({'lower' if is_lower_better else 'higher'} is better)")
    difference.set_xlabel(f"minus {style(comparison.baseline)[0]}, seed by seed")
    times.set_xlabel("training seconds")
    times.margins(x=0.25)
    figure.suptitle("Means and 95% intervals over seeds; a tick marks each seed", fontsize=11)
    with atomic_file(path) as draft:
        figure.savefig(draft, format="png", dpi=110)
