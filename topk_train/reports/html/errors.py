"""The sections on where the model errs: by k, by a label's frequency, and by consistent region."""

import math
from xml.etree.ElementTree import Element

import numpy as np

from topk_train.metrics import LabelMetrics
from topk_train.ragged import Ragged
from topk_train.reports.html.chart import line_chart
from topk_train.reports.html.markup import Content, meter, percent, section, side_by_side, table, user_text
from topk_train.reports.html.rows import RankedRows
from topk_train.theory import is_consistent

MOST_MISSED = 8
REGION_CELLS = 200_000  # Bounds the work of testing regions, which grows with rows × (labels of p + k²).


def error_against_k(ranked: RankedRows) -> Element:
    """Build the section that charts the top-k error for each k."""
    found = ranked.hits.cumsum(axis=1)
    curves = {"no true label": (found == 0).mean(axis=0)}
    if ranked.truth.lengths.max() > 1:
        curves["true labels missed"] = 1 - (found / np.maximum(ranked.truth.lengths, 1)[:, None]).mean(axis=0)
    points = {name: list(enumerate(values.tolist(), 1)) for name, values in curves.items()}
    chart = line_chart("Top-k error", "k", points, as_percent=True, whole_x=True)
    ks = sorted(k for k in {1, 2, 3, 5, 10, ranked.k, found.shape[1]} if k <= found.shape[1])
    rows = (
        [f"{k} (trained)" if k == ranked.k else str(k), *(percent(values[k - 1]) for values in curves.values())]
        for k in ks
    )
    note = f"The share of rows with no true label among the k shown, on {ranked.describe()}."
    figures = table(["k", *(name.capitalize() for name in curves)], rows)
    return section("k", "Error against k", note, side_by_side(chart, figures))


def _label_metrics(ranked: RankedRows) -> tuple[LabelMetrics, np.ndarray]:
    """Counts over just the labels that occur, so that their cost does not grow with the label set; and their ids."""
    shown, truth = ranked.ids[:, : ranked.k], ranked.truth
    labels, compact_ids = np.unique(np.concatenate([shown.ravel(), truth.ids]), return_inverse=True)
    known = labels[labels < ranked.dataset.num_labels]
    metrics = LabelMetrics(ranked.k, ranked.dataset.label_counts[known])
    metrics.update(compact_ids[: shown.size].reshape(shown.shape), Ragged(truth.offsets, compact_ids[shown.size :]))
    return metrics, known


def head_and_tail(ranked: RankedRows) -> Element:
    """Build the section on recall by a label's training rows, and on the most missed labels."""
    metrics, labels = _label_metrics(ranked)
    buckets = table(
        ["Training rows of the label", "True", "Shown", f"Recall@{ranked.k}"],
        (
            [
                "not in the model" if bucket["train_rows"] == "unknown" else bucket["train_rows"],
                f"{bucket['true']:,}",
                f"{bucket['shown']:,}",
                meter(bucket["recall"]) if bucket["true"] else "",
            ]
            for bucket in reversed(metrics.buckets())
        ),
    )
    columns = metrics.per_label()
    misses = columns["true"] - columns["hits"]
    worst: list[list[Content]] = [
        [
            user_text(ranked.label_name(int(labels[columns["id"][index]])), 120),
            f"{columns['train_rows'][index]:,}",
            f"{misses[index]:,} of {columns['true'][index]:,}",
        ]
        for index in np.argsort(-misses, kind="stable")[:MOST_MISSED]
        if misses[index]
    ]
    note = (
        f"How often labels were true, and how often they were shown in the top {ranked.k}, from the most frequent "
        f"labels to the rarest, on {ranked.describe()}."
    )
    most_missed = table(["Most missed labels", "Training rows", "Missed"], worst) if worst else None
    return section("labels", "Head and tail labels", note, side_by_side(buckets, most_missed))


def consistent_regions(ranked: RankedRows) -> Element | None:
    """Build the section on regret inside and outside each surrogate's consistent region; None if p is unknown."""
    if ranked.split.p is None:
        return None
    k = ranked.k
    cost = int(ranked.split.p.lengths.max()) + k * k
    picked = slice(None, None, math.ceil(len(ranked.rows) * cost / REGION_CELLS))
    ids, weights = ranked.split.p.take(ranked.rows[picked]).padded()
    p = weights / weights.sum(axis=1, keepdims=True, dtype=np.float64)
    is_shown = (ids[:, :, None] == ranked.ids[picked, None, :k]).any(axis=2)
    regrets = np.maximum(np.sort(p, axis=1)[:, -k:].sum(axis=1) - (p * is_shown).sum(axis=1), 0)
    if p.shape[1] < ranked.dataset.num_labels:  # The labels that p does not list have probability 0.
        p = np.pad(p, ((0, 0), (0, min(k + 1, ranked.dataset.num_labels - p.shape[1]))))
    if p.shape[1] <= k:
        return None

    rows: list[list[Content]] = []
    for name in ("l2", "l3", "l4", "lk"):
        inside = np.asarray(is_consistent(name, p, k))
        means = (f"{regrets[part].mean():.4f}" if part.any() else "no rows" for part in (inside, ~inside))
        rows.append([name.capitalize(), meter(float(inside.mean())), *means])
    note = (
        f"The true p is known here. Inside a surrogate's region, all its minimisers show the {k} likeliest labels; "
        f"outside, more data need not help. The regrets are this model's, on {ranked.describe(len(p))}."
    )
    figures = table(["Surrogate", "Rows in its region", "Regret inside", "Regret outside"], rows)
    return section("regions", "Consistent regions", note, figures)
