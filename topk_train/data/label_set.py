"""Gives every label its id."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, count, filterfalse

import numpy as np

from topk_train.data.chunk import LabelRows
from topk_train.data.limits import MAX_LABELS
from topk_train.data.mapped import blocks
from topk_train.data.rows import merge_repeats
from topk_train.data.spool import is_on_disk, row_blocks, spooled
from topk_train.errors import UserError
from topk_train.ragged import Ragged


def _in_natural_order(names: list[str]) -> list[str]:
    """Numbers first, by value, so that labels 0, 1, 2, … get those ids in every format."""
    return sorted(sorted(filter(str.isdecimal, names)), key=len) + sorted(filterfalse(str.isdecimal, names))


def _used_ids(labels: LabelRows) -> np.ndarray:
    """The distinct entries of `labels`, ascending."""
    if labels.names is None:
        return reduce(np.union1d, blocks(labels.rows.ids), np.zeros(0, np.int32))
    is_used = np.zeros(len(labels.names), bool)
    for ids in blocks(labels.rows.ids):
        is_used[ids] = True
    return np.flatnonzero(is_used)


def _names_of(labels: LabelRows, ids: np.ndarray) -> list[str]:
    return list(map(str if labels.names is None else labels.names.__getitem__, ids.tolist()))


def used_names(labels: LabelRows) -> list[str]:
    """The labels that some row has."""
    return _names_of(labels, _used_ids(labels))


class LabelSet:
    """The labels that a model can predict, numbered in the order of these arguments.

    Args:
        train: The training rows' labels. Those that neither list has come last, sorted.
        earlier: The labels of a model that is continued. They come first, and so keep their ids.
        declared: Labels that belong to the set even if no row has them. They come second, in their order.
    """

    def __init__(self, train: LabelRows, earlier: Sequence[str] = (), declared: Sequence[str] = ()) -> None:
        self.names: list[str] | None = None  # None: a label's name is its id
        self.size = train.declared
        self._ids: dict[str, int] = {}
        # A header's millions of numbered labels need no strings.
        if earlier or declared or not self._are_ids(train):
            self._name_labels(train, earlier, declared)
        if self.size > MAX_LABELS:
            raise UserError(f"there are {self.size:,} labels; the limit is {MAX_LABELS:,}")

    def _name_labels(self, train: LabelRows, earlier: Sequence[str], declared: Sequence[str]) -> None:
        listed = dict.fromkeys(chain(earlier, declared, map(str, range(train.declared))))
        names = [*listed, *_in_natural_order([name for name in used_names(train) if name not in listed])]
        self.size = len(names)
        if not all(name == str(number) for number, name in enumerate(names)):
            self.names, self._ids = names, dict(zip(names, range(self.size), strict=True))

    def _are_ids(self, labels: LabelRows) -> bool:
        """Whether the numbers in `labels` are this set's ids already."""
        in_range = (((ids >= 0) & (ids < self.size)).all() for ids in blocks(labels.rows.ids))
        return self.names is None and labels.names is None and all(in_range)

    def _id(self, name: str) -> int:
        """A label's id, or -1 if it is not in the set."""
        if self.names is None and name.isdecimal() and len(name) < 10 and name == str(int(name)):
            return int(name) if int(name) < self.size else -1
        return self._ids.get(name, -1)

    def encode(self, labels: LabelRows) -> Ragged:
        """Distinct, ascending ids for each row. The labels outside the set get the ids from `size` on."""
        parts = (Ragged(block.offsets, block.ids) for block in row_blocks(labels.rows))
        if not self._are_ids(labels):
            used = _used_ids(labels)
            names = _names_of(labels, used)
            known = np.fromiter(map(self._id, names), np.int32, len(names))
            unknown = [names[place] for place in np.flatnonzero(known < 0)]
            extra_ids = dict(zip(_in_natural_order(unknown), count(self.size)))
            known[known < 0] = [extra_ids[name] for name in unknown]
            has_gaps = len(used) > 0 and (used[0], used[-1]) != (0, len(used) - 1)
            parts = (
                Ragged(part.offsets, known[used.searchsorted(part.ids) if has_gaps else part.ids]) for part in parts
            )
        return spooled(map(merge_repeats, parts), is_on_disk(labels.rows))
