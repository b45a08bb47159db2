"""The pictures. Each is drawn from the tables alone, without pyplot and its global state."""

import math
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from topk_train.theory.paper.settings import NUM_LABELS, K
from topk_train.theory.paper.tables import Table, column, distinct, select

Tables = dict[str, Table]
STYLES = {  # Title, colour, marker.
    "l2": ("L2", "#E69F00", "v"),
    "l3": ("L3", "#CC79A7", "^"),
    "l4": ("L4", "#D55E00", "s"),
    "lk": ("Lk", "#0072B2", "o"),
    "lk_smooth": ("smooth Lk", "#009E73", "D"),
    "lk_sparse": ("sparse Lk", "#56B4E9", "P"),
    "lk_ranked": ("ranked Lk", "#6A3D9A", "X"),
    "cross_entropy": ("cross-entropy", "#000000", "*"),
    "bce": ("BCE", "#999999", "p"),
}
MODEL_TITLES = {"linear": "linear", "mlp": "one hidden layer"}
REGRET = f"top-{K} regret"
TRIANGLE = np.array([[0, 0], [0.5, math.sqrt(3) / 2], [1, 0]])  # Where p1, p2 and p3 are largest.


def _grid(rows: int, columns: int, size: tuple[float, float], **options: bool | str) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _finish(figure: Figure, title: str, legend_from: Axes) -> Figure:
    figure.suptitle(title)
    figure.legend(*legend_from.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _curves(axes: Axes, table: Table, x: str, y: str, log_y: bool = False) -> None:
    """A line for each loss over a logarithmic x axis, with its 95% band."""
    for loss in distinct(table, "loss"):
        rows = sorted(select(table, loss=loss), key=lambda row: row[x])
        title, colour, marker = STYLES[loss]
        means, lows = column(rows, y), column(rows, f"{y}_low")
        axes.plot(column(rows, x), means, color=colour, marker=marker, markersize=5, label=title)
        # An interval that reaches 0 has no end on a logarithmic axis.
        lows = np.maximum(lows, means / 4 if log_y else 0)
        axes.fill_between(column(rows, x), lows, column(rows, f"{y}_high"), color=colour, alpha=0.15, linewidth=0)
    axes.set(xscale="log", yscale="log" if log_y else "linear")
    axes.set_xticks(distinct(table, x), [f"{value:g}" for value in distinct(table, x)])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.25)


def _outline(corners: Table) -> np.ndarray:
    weights = np.column_stack([column(corners, name) for name in ("p1", "p2", "p3")])
    return (weights / weights.sum(axis=1, keepdims=True) @ TRIANGLE).T


def table1(tables: Tables) -> Figure:
    cells, corners = tables["table1"], tables["table1_corners"]
    figure, grid = _grid(2, 4, (10, 5.6))
    for axes, (k, loss) in zip(grid.flat, product(distinct(cells, "k"), distinct(cells, "loss")), strict=True):
        own = select(cells, k=k, loss=loss)
        for cell in own:
            outline = _outline(select(corners, k=k, loss=loss, report=cell["report"]))
            axes.fill(*outline, facecolor="white" if cell["consistent"] else "#BBD7F0", edgecolor="black", lw=1.5)
        for cell in select(cells, k=k, loss="lk"):
            outline = _outline(select(corners, k=k, loss="lk", report=cell["report"]))
            axes.fill(*outline, facecolor="none", edgecolor="#1565FF", lw=1, linestyle=(0, (3, 5)))
        for name, (x, y) in zip(("$p_1$", "$p_2$", "$p_3$"), TRIANGLE, strict=True):
            axes.text(x, y + (0.05 if y else -0.07), name, ha="center", va="center")
        share = column(select(own, consistent=1), "area_share").sum()
        axes.set(title=f"{STYLES[loss][0]}, k = {k}: {share:.0%} consistent", aspect="equal", ylim=(-0.12, 1))
        axes.title.set_fontsize(10)
        axes.axis("off")
    figure.suptitle("Table 1: where each report is optimal, for n = 4 and $p_4$ = 1/4")
    figure.supxlabel("Blue: the minimiser ties at rank k. Dashed: the cells of the top-k loss.", fontsize=10)
    return figure


def figure1(tables: Tables) -> Figure:
    figure, grid = _grid(1, 2, (10, 4))
    for axes, measure in zip(grid.flat, ("risk", "regret"), strict=True):
        _curves(axes, tables["figure1_intervals"], "alpha", measure)
        axes.set(xlabel="α", ylabel=f"top-{K} {measure}")
    return _finish(figure, "Figure 1: exact minimisers, p ~ Dirichlet(α, α, 1, 1, 1)", grid[0, 0])


def figure2(tables: Tables) -> Figure:
    figure, grid = _grid(1, 2, (10, 4.2))
    for axes, measure in zip(grid.flat, ("error", "regret"), strict=True):
        _curves(axes, tables["figure2"], "alpha", measure)
        axes.set(xlabel="α", ylabel=f"top-{K} test {measure}")
    title = "Figure 2: linear models, p ~ Dirichlet(α·(.15, .15, .15, .2, .35)), with 95% intervals over seeds"
    return _finish(figure, title, grid[0, 0])


def weak_spot(tables: Tables) -> Figure:
    table, figure = tables["weak_spot"], Figure(figsize=(10, 5.4), layout="constrained")
    panels = figure.subplot_mosaic([["variants", "regret"], ["variants", "score_gradient"]])
    variants = distinct(table, "variant")
    for loss in distinct(table, "loss"):
        rows, (title, colour, marker) = select(table, loss=loss), STYLES[loss]
        places = [variants.index(row["variant"]) for row in rows]
        radii = column(rows, "regret_high") - column(rows, "regret")
        panels["variants"].errorbar(column(rows, "regret"), places, xerr=radii, fmt=marker, color=colour, label=title)
    panels["variants"].set_yticks(range(len(variants)), variants)
    panels["variants"].set(xlabel=f"test {REGRET}", ylim=(len(variants) - 0.5, -0.5))
    panels["variants"].grid(alpha=0.25)
    trained = [row for row in tables["weak_spot_curves"] if row["epoch"] > 0]
    for measure, title in (("regret", f"test {REGRET}"), ("score_gradient", "row gradient norm")):
        _curves(panels[measure], trained, "epoch", measure)
        panels[measure].set(xlabel="epoch of the paper's protocol", ylabel=title, ylim=(0, None))
    return _finish(figure, "Lk's weak spot in Figure 2, changing one thing at a time", panels["variants"])


def sample_size(tables: Tables) -> Figure:
    table = tables["sample_size"]
    alphas, models = distinct(table, "alpha"), distinct(table, "model")
    figure, grid = _grid(len(alphas), len(models), (10, 1.2 + 3.2 * len(alphas)), sharex=True, sharey="row")
    for axes, (alpha, model) in zip(grid.flat, product(alphas, models), strict=True):
        _curves(axes, select(table, alpha=alpha, model=model), "train_rows", "regret", log_y=True)
        axes.set(title=f"α = {alpha:g}, {MODEL_TITLES[model]}", xlabel="training rows", ylabel=f"test {REGRET}")
        axes.label_outer()
    return _finish(figure, "Regret against sample size, tuned on validation data, with 95% intervals", grid[0, 0])


def surrogate_regret(tables: Tables) -> Figure:
    runs = tables["sample_size_runs"]
    losses = distinct(runs, "loss")
    height = math.ceil(len(losses) / 3)
    figure, grid = _grid(height, 3, (10, 1.2 + 2.4 * height), sharex=True, sharey=True)
    factor = max(K + 1, NUM_LABELS - K + 1)
    for axes, loss in zip(grid.flat, losses, strict=False):
        for (shade, alpha), model in product(enumerate(distinct(runs, "alpha")), distinct(runs, "model")):
            rows = select(runs, loss=loss, alpha=alpha, model=model)
            axes.loglog(
                column(rows, "surrogate_regret"),
                column(rows, "regret"),
                "x" if model == "linear" else "o",
                color=f"C{shade}",
                markersize=4,
                fillstyle="none",
                label=f"α = {alpha:g}, {MODEL_TITLES[model]}",
            )
        if loss == "lk":
            axes.axline((0.01 / factor, 0.01), (0.02 / factor, 0.02), color="grey", linestyle="--", linewidth=1)
        axes.set(xlabel="surrogate regret", ylabel=REGRET)
        axes.set_title(f"Lk (dashed: the bound, {factor}×)" if loss == "lk" else STYLES[loss][0], fontsize=10)
        axes.grid(alpha=0.25)
        axes.label_outer()
    for axes in grid.flat[len(losses) :]:
        axes.axis("off")
    return _finish(figure, "Top-k regret against surrogate regret: a point for each tuned model", grid[0, 0])
