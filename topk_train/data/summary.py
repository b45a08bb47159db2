"""Logs the size of a dataset, and signs that its files were misread."""

import logging
import unicodedata
from collections.abc import Sequence

import numpy as np

from topk_train.data.dataset import Dataset, Split

logger = logging.getLogger(__name__)

_COMPARED_NAMES = 10_000  # Longer lists are not typed by hand.
_HEADINGS = ("rows", "labels/row", "unlabelled", "empty", "unseen labels")


def _figures(split: Split, dataset: Dataset) -> tuple[str, ...]:
    bags, dense = split.features.bags, split.features.dense
    empty = 0  # The rows of a torch dataset are not fetched for this.
    if bags is not None:
        empty = (bags.lengths == 0).sum()
    elif isinstance(dense, np.ndarray):
        empty = len(split) - dense.any(axis=1).sum()
    used = np.unique(split.labels.ids)
    seen = np.count_nonzero(dataset.label_counts[used[used < dataset.num_labels]])
    per_row = len(split.labels.ids) / max(1, len(split))
    unlabelled = (split.labels.lengths == 0).sum()
    return f"{len(split):,}", f"{per_row:.2f}", f"{unlabelled:,}", f"{empty:,}", f"{len(used) - seen:,}"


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


def _alike(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, width or a final full stop."""
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            return first, name
    return None


def doubts(dataset: Dataset) -> list[str]:
    """Signs that a file was read in another way than its owner meant."""
    found = []
    names, counts = dataset.label_names, dataset.label_counts
    if names is not None and len(dataset.train) >= 50 and dataset.train.labels.lengths.max() == 1:
        spaced = [name for name in names[:1000] if " " in name]
        labels_seldom_repeat = np.count_nonzero(counts) > len(dataset.train) / 2
        if labels_seldom_repeat and len(spaced) > len(names[:1000]) / 2:
            found.append(f"Most rows have a label of their own, such as {spaced[0]!r}. If spaces separate labels, "
                         "set label_separator=space")  # fmt: skip
    if names is not None and (alike := _alike(names[:_COMPARED_NAMES])):
        found.append(f"{alike[0]!r} and {alike[1]!r} count as two labels. If they are one, spell them alike")
    if dataset.test is not None and not (dataset.test.labels.ids < dataset.num_labels).any():
        found.append("No label of the test rows is among the training labels. Check that the files spell them alike")
    bags = dataset.train.features.bags
    if bags is not None and dataset.num_features > max(1_000_000, 10 * len(bags.ids)):
        found.append(f"The feature ids reach {dataset.num_features:,}, and few of them are in use. Each id below the "
                     "largest takes a row of the model, so renumber them to save memory")  # fmt: skip
    return found


def log_summary(dataset: Dataset) -> None:
    """Log `summarize`, and a warning for each of `doubts`."""
    logger.info("%s", summarize(dataset))
    for doubt in doubts(dataset):
        logger.warning("%s", doubt)
