"""Logs the size of a dataset, and signs that its files were misread."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.reading.label_checks import Doubt, label_doubts
from topk_train.data.spool import row_blocks

logger = logging.getLogger(__name__)

_COMPARED_NAMES = 10_000  # Longer lists are not typed by hand.
_HEADINGS = ("rows", "labels/row", "unlabelled", "empty", "unseen labels")


def _figures(split: Split, dataset: Dataset) -> tuple[str, ...]:
    bags, dense = split.features.bags, split.features.dense
    empty = unlabelled = 0  # The rows of a torch dataset are not fetched for this.
    if bags is not None:
        empty = sum(int(np.count_nonzero(block.lengths == 0)) for block in row_blocks(bags))
    elif isinstance(dense, np.ndarray):
        empty = len(split) - sum(block.any(axis=1).sum() for block in row_blocks(dense))
    is_seen, unseen = np.append(dataset.label_counts > 0, False), set()
    for labels in row_blocks(split.labels):
        unlabelled += int(np.count_nonzero(labels.lengths == 0))
        unseen.update(labels.ids[~is_seen[np.minimum(labels.ids, dataset.num_labels)]].tolist())
    per_row = len(split.labels.ids) / max(1, len(split))
    return f"{len(split):,}", f"{per_row:.2f}", f"{unlabelled:,}", f"{empty:,}", f"{len(unseen):,}"


def summarize(dataset: Dataset) -> str:
    """A table of the splits. An empty row has no known word or feature; an unseen label has no training row."""
    untrained = dataset.num_labels - np.count_nonzero(dataset.label_counts)
    lines = [
        f"Read {dataset.kind} data: {dataset.num_features:,} features, {dataset.num_labels:,} labels"
        + (f" ({untrained:,} with no training row)" if untrained else "")
        + ("" if dataset.label_texts is None else ", with label texts")
    ]
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    rows = {"": _HEADINGS} | {name: _figures(split, dataset) for name, split in splits.items() if split is not None}
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    lines += [f"  {name:5}  " + "  ".join(map(str.rjust, cells, widths)) for name, cells in rows.items()]
    return "\n".join(lines)


def preview(dataset: Dataset, rows: int = 3, labels: int = 8) -> str:
    """A few training rows as they were understood, and the commonest labels."""
    train, counts, names = dataset.train, dataset.label_counts, dataset.label_names or range(dataset.num_labels)
    lines = []
    for row in np.unique(np.linspace(0, len(train) - 1, min(rows, len(train)), dtype=int)).tolist():
        bags, own = train.features.bags, [names[label] for label in train.labels.row(row)[:20]]
        shown = f"{dataset.kind} input" if bags is None else f"{len(bags.row(row))} features"
        lines.append(f"  {shown if train.texts is None else repr(train.texts[row][:70])} -> {own!r:.200}")
    top = sorted(np.argpartition(-counts, min(labels, len(counts)) - 1)[:labels], key=lambda one: (-counts[one], one))
    commonest = (f"{names[label]!r:.40} ({counts[label]:,})" for label in top)
    return "\n".join(["Some rows, and their labels:", *lines, f"The commonest labels: {', '.join(commonest)}"])


def _alike(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, width or a final full stop."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            return first, name
    return None


def doubts(dataset: Dataset, of_labels: Sequence[Doubt] | None = None) -> list[str]:
    """Signs that a file was read in another way than its owner meant. `of_labels` saves checking the labels again."""
    found = [doubt.message for doubt in (label_doubts(dataset) if of_labels is None else of_labels)]
    names = dataset.label_names
    if names is not None and (alike := _alike(names[:_COMPARED_NAMES])):
        found.append(f"{alike[0]!r} and {alike[1]!r} count as two labels. If they are one, spell them alike")
    if dataset.test is not None and not (dataset.test.labels.ids < dataset.num_labels).any():
        found.append("No label of the test rows is among the training labels. Check that the files spell them alike")
    return found


def log_summary(dataset: Dataset, of_labels: Sequence[Doubt] | None = None) -> None:
    """Log `summarize` and `preview`, and a warning for each of `doubts`."""
    logger.info("%s\n%s", summarize(dataset), preview(dataset))
    for doubt in doubts(dataset, of_labels):
        logger.warning("%s", doubt)
