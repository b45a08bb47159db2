"""The sections that come from a run's metrics and history."""

from xml.etree.ElementTree import Element

from topk_train.reports.html.chart import Points, line_chart
from topk_train.reports.html.markup import percent, section, side_by_side, table, tag
from topk_train.reports.html.rows import STAGE_NAMES

History = list[dict[str, float]]


def _curve(history: History, key: str) -> Points:
    return [(entry["epoch"], entry[key]) for entry in history if key in entry]


def headline(metrics: dict[str, float], stage: str, k: int) -> Element:
    """Build the row of tiles with the main metrics and the training time."""
    shares = {f"top{k}_error": f"top-{k} error", "p@1": "precision@1", f"r@{k}": f"recall@{k}"}
    figures = {title: percent(metrics[key]) for name, title in shares.items() if (key := f"{stage}/{name}") in metrics}
    if (baseline := metrics.get(f"{stage}/baseline_r@{k}")) is not None:
        figures[f"recall@{k} of the commonest labels"] = percent(baseline)
    if f"{stage}/regret" in metrics:
        figures[f"top-{k} regret"] = f"{metrics[f'{stage}/regret']:.4f}"
    tiles = {f"{STAGE_NAMES[stage]} {title}": value for title, value in figures.items()}
    tiles["training time"] = f"{metrics['train/seconds']:,.1f} s"
    return tag("div", *(tag("div", tag("b", value), title) for title, value in tiles.items()), class_="tiles")


def learning_curves(history: History, metrics: dict[str, float], k: int) -> Element:
    """Build the section that charts the loss and the validation metrics by epoch."""
    quality = {name: _curve(history, f"val/{name}") for name in (f"r@{k}", f"ndcg@{k}", "p@1")}
    charts = side_by_side(
        line_chart("Training loss", "epoch", {"loss": _curve(history, "train/loss")}),
        line_chart("Validation", "epoch", quality, as_percent=True),
        line_chart(f"Validation top-{k} regret", "epoch", {"regret": _curve(history, "val/regret")}),
        line_chart("Validation surrogate regret", "epoch", {"regret": _curve(history, "val/surrogate_regret")}),
    )
    best, steps = metrics["train/best_step"], metrics["train/steps"]
    note = f"The saved model is from step {best:,.0f} of {steps:,.0f}, the best on validation rows."
    if "train/second_stage_seconds" in metrics:
        note += " These curves are of its first stage alone. All other accuracies here include the second stage."
    return section("curves", "Learning curves", note, charts)


def support(history: History, labels: int) -> Element:
    """Build the section on how many labels a row's gradient pushes down."""
    sizes = _curve(history, "train/support")
    if not sizes:
        note = f"This loss has a dense gradient: each row pushes down all {labels:,} labels."
        return section("support", "Support size", note)
    note = (
        f"The labels that a row's gradient pushes down: {sizes[-1][1]:,.1f} of {labels:,} on average at the end. "
        "All others are left alone, which is what makes a step cheap."
    )
    audits = {
        name.replace("_", " "): _curve(history, f"shortlist/{name}") for name in ("support_found", "labels_scored")
    }
    charts = side_by_side(
        line_chart("Labels a row", "epoch", {"support": sizes}),
        line_chart("Shortlist", "epoch", audits, as_percent=True),
    )
    return section("support", "Support size", note, charts)


def index_recall(metrics: dict[str, float], history: History, description: str, k: int) -> Element:
    """Build the section on how much of the exact top k the search index returns."""
    rows = [
        [
            name,
            percent(metrics[f"{stage}/faiss_recall"]),
            percent(metrics[f"{stage}/faiss_top{k}_error"]),
            f"{metrics[f'{stage}/faiss_latency_ms']:.3f} ms",
        ]
        for stage, name in STAGE_NAMES.items()
        if f"{stage}/faiss_recall" in metrics
    ]
    note = (
        f"The saved model uses {description}. Recall is the share of the exact top {k} that it returns, "
        "on a sample of each split."
    )
    chart = line_chart("Index recall", "epoch", {"recall": _curve(history, "val/faiss_recall")}, as_percent=True)
    figures = table(["Split", "Recall", f"Top-{k} error on that sample", "Time a query"], rows)
    return section("index", "Index recall", note, side_by_side(figures, chart))


def all_metrics(metrics: dict[str, float]) -> Element:
    """Build the table of every validation and test metric."""

    def written(key: str) -> str:
        if key not in metrics:
            return ""
        return f"{metrics[key]:,}" if isinstance(metrics[key], int) else f"{metrics[key]:.4f}"

    stages = [stage for stage in STAGE_NAMES if any(key.startswith(f"{stage}/") for key in metrics)]
    names = dict.fromkeys(key.partition("/")[2] for key in metrics if key.partition("/")[0] in stages)
    rows = ([name, *(written(f"{stage}/{name}") for stage in stages)] for name in names)
    return table(["Metric", *(STAGE_NAMES[stage] for stage in stages)], rows)
