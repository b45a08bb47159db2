"""One check on the labels that were read, whatever the format: can they be what the user meant?"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.reading.formats.label_cells import SEPARATORS, option_for
from topk_train.ragged import Ragged

_BETWEEN_LABELS = (
    SEPARATORS + "\t、，；،"
)  # Other marks are usual within names, and suspected only with one label a row.
_BETWEEN_TAGS = " /+"
_CHECKED_NAMES = 200_000
_ENOUGH_ROWS = 50  # In fewer rows, labels may well be all different.
_LISTED = re.compile(r"""\s*[\[({]\s*(['"].*['"]|.*\w\s*,\s*[^\W\d].*)\s*[\])}]|<.+>\s*<.+>""", re.DOTALL)
_LEADING_MARKS = re.compile(r"\W+")
# What most labels must not look like, if there are many, and the fix.
_NO_LABELS = {
    r"(.+[:=] ?)?-?0\.\d+(e-\d+)?": "hold scores; list only the labels that apply, or mark them with 0 and 1",
    r"[01]{4,}": "are strings of 0 and 1; if each digit marks a label, put spaces or commas between the digits",
}


@dataclass(frozen=True)
class Doubt:
    """A sign of misreading. If it is `grave`, a file is refused; `label` is one that shows it."""

    message: str
    grave: bool = False
    label: str = ""


def _brackets(names: Sequence[str]) -> Iterator[Doubt]:
    """Whole lists that were not split, and the two ends of lists that were split as if they were none."""
    marked = [name for name in names if name[:1] in "[({<" or name[-1:] in "])}"]
    unclosed = {name: sum(map(name.count, "[({")) - sum(map(name.count, "])}")) for name in marked}
    ends = [name for name in marked if unclosed[name] and re.search(r"\w\w", name)]
    if len({unclosed[name] > 0 for name in ends}) < 2:
        ends = []  # With only one kind, they are names such as "a) yes".
    if odd := [name for name in marked if _LISTED.fullmatch(name)] + ends:
        fix = 'write each row\'s labels as ["tea", "hot"] or tea|hot, or set label_separator to what separates them'
        message = f"{len(odd):,} labels are lists or parts of lists, such as {odd[0]!r:.80}; {fix}"
        yield Doubt(message, 5 * len(odd) > len(names), odd[0])


def _likely_separators(names: Sequence[str]) -> list[str]:
    """The commonest runs of marks within the names."""
    runs = Counter(run.strip() or " " for run in re.findall(r"(?<=[^\W_])(?:[^\w\0]|_)+(?=[^\W_])", "\0".join(names)))
    return [run for run, count in runs.most_common(3) if 2 * count > len(names)]


def _mix_freely(combinations: Collection[list[str]]) -> bool:
    """Whether few parts recur in many ways and in any place, as tags do. The steps of a path keep their places."""
    later = {part for parts in combinations for part in parts[1:]}
    is_few = 2 * len(later.union(parts[0] for parts in combinations)) < len(combinations)
    return is_few and 3 * sum(parts[0] in later for parts in combinations) > len(combinations)


def _combinations(names: Sequence[str], separator: str, is_one_a_row: bool) -> Iterator[Doubt]:
    """Labels whose parts are labels too, or mix freely."""
    split = {name: [*filter(None, map(str.strip, name.split(separator)))] for name in names if separator in name}
    known = {*names, *(parts[0] for parts in split.values() if len(parts) == 1)}
    split = {name: parts for name, parts in split.items() if len(set(parts)) > 1}
    odd = [name for name, parts in split.items() if known.issuperset(parts)]
    may_be_tags = separator in _BETWEEN_LABELS + _BETWEEN_TAGS and _mix_freely(split.values())
    if is_one_a_row and (may_be_tags or separator == "|"):
        odd = list(split)
    is_usual_in_names = separator not in _BETWEEN_LABELS
    is_grave = len(odd) > max(2, len(names) / (2 if is_usual_in_names else 5))
    if separator == "|":  # It is seldom part of a name, so it always gets a warning.
        odd = list(split)
    if is_grave or (odd and not is_usual_in_names):
        yield Doubt(
            f"{len(odd):,} of {len(names):,} labels seem to be combinations of other labels. {odd[0]!r:.80} is\n"
            f"  {split[odd[0]]!r:.100} with label_separator={option_for(separator)}\n"
            "  one label with label_separator=none",
            is_grave, odd[0],
        )  # fmt: skip


def _leftover_marks(names: Sequence[str], counts: np.ndarray, row_labels: Ragged) -> Iterator[Doubt]:
    """What a separator of several marks, such as SharePoint's ";#", leaves when cells are split at its first alone.

    Only each row's first label is then without the leftover. If labels occur both with and without it, that is sure.
    """
    marks = Counter(start[0] for start in map(_LEADING_MARKS.match, names) if start)
    for mark, _ in marks.most_common(1):
        marked = [name for name in names if name.startswith(mark)]
        if counts[[not name.startswith(mark) for name in names]].sum() == np.count_nonzero(row_labels.lengths):
            twins = set(names).intersection(name.removeprefix(mark) for name in marked)
            message = (
                f"all labels but one of each row start with {mark!r}, such as {marked[0]!r:.80}; if that is the end "
                "of the separator, set label_separator to the whole of it, in quotes"
            )
            yield Doubt(message, len(twins) > 2, marked[0])


def label_doubts(dataset: Dataset, cells_are_whole: bool = False, is_update: bool = False) -> list[Doubt]:
    """What is odd about the training labels.

    Args:
        dataset: The rows as they were read.
        cells_are_whole: The user has said that a cell is one label, whatever it holds.
        is_update: The rows add to a trained model, so that one row for each label, or one label, is no surprise.
    """
    counts, rows, doubts = dataset.label_counts, len(dataset.train), list[Doubt]()
    used, total = np.flatnonzero(counts), int(counts.sum())
    all_names = dataset.label_names or range(dataset.num_labels)
    names = [str(all_names[label]) for label in used[:_CHECKED_NAMES].tolist()]
    if dataset.label_names and not cells_are_whole:
        doubts += _brackets(names)
        doubts += _leftover_marks(names, counts[used[: len(names)]], dataset.train.labels)
        unusual = [*_likely_separators(names), *_BETWEEN_TAGS] if total <= rows else []
        for separator in dict.fromkeys([*_BETWEEN_LABELS, *unusual]):
            doubts += _combinations(names, separator, is_one_a_row=total <= rows)
        for pattern, cause in _NO_LABELS.items():
            if 2 * len(odd := list(filter(re.compile(pattern).fullmatch, names))) > max(20, len(names)):
                doubts.append(Doubt(f"{len(odd):,} labels, such as {odd[0]!r:.80}, {cause}", True, odd[0]))
    if is_update:
        return doubts
    if rows >= _ENOUGH_ROWS and total <= rows < 2 * len(used) and dataset.label_texts is None:
        spaced = [name for name in names if " " in name and not cells_are_whole]
        example = (spaced or names)[0]
        message = (
            f"most rows have a label of their own, such as {example!r:.80}. If these are ids or texts, set "
            f"label_column or column_names; if they are lists, set label_separator{'=space' if spaced else ''}"
        )
        doubts.append(Doubt(message, len(used) > 0.9 * total, example))
    if rows > 1 and len(used) and (counts[used] == rows).all():
        message = f"every row has the same labels, {names!r:.80}, so there is nothing to learn; check label_column"
        doubts.append(Doubt(message, len(names) > 1 and rows > 5, names[0]))
    return doubts
