"""Counts things by key, exactly, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from topk_train.data.mapped import in_memory
from topk_train.data.spool import RowSpool, Spool
from topk_train.data.texts import Texts

ENTRIES_PER_MERGE = 1 << 19
# Multiplying by an odd number spreads small keys over all 64 bits, and can be undone.
_SPREAD = 0x9E3779B97F4A7C15


def group_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct key first stands, by ascending key, and each entry's place among those.

    This is `np.unique` with its index and inverse, which would use a stable sort that is several times slower.
    """
    order = keys.argsort()
    ascending, is_first = keys[order], np.ones(len(keys), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    groups = np.empty(len(keys), np.int64)
    groups[order] = is_first.cumsum() - 1
    return np.minimum.reduceat(order, is_first.nonzero()[0]), groups


@dataclass(frozen=True)
class Counted:
    """Things with their counts.

    Attributes:
        keys: What tells them apart, as uint64.
        counts: float64, shape (things, kinds of count). The first kind says which things are the commonest.
        arrivals: Ascends in the order in which they were first counted.
        strings: Each thing's string, if they have any.
    """

    keys: np.ndarray
    counts: np.ndarray
    arrivals: np.ndarray
    strings: Texts | None

    def take(self, places: np.ndarray) -> "Counted":
        strings = None if self.strings is None else self.strings.take(places)
        return Counted(self.keys[places], self.counts.take(places, axis=0), self.arrivals[places], strings)

    def part(self, start: int, stop: int) -> "Counted":
        keys, counts, arrivals = (in_memory(array[start:stop]) for array in (self.keys, self.counts, self.arrivals))
        return Counted(keys, counts, arrivals, None if self.strings is None else self.strings.part(start, stop))


def _joined(parts: Sequence[Counted]) -> Counted:
    arrays = ([part.keys for part in parts], [part.counts for part in parts], [part.arrivals for part in parts])
    keys, counts, arrivals = map(np.concatenate, arrays)
    strings = [part.strings for part in parts if part.strings is not None]
    return Counted(keys, counts, arrivals, Texts.join(strings) if strings else None)


def _merged(parts: Sequence[Counted]) -> Counted:
    """Each key once, ascending, with its counts added up."""
    joined = _joined(parts)
    firsts, groups = group_keys(joined.keys)
    merged = joined.take(firsts)
    for kind, counts in enumerate(joined.counts.T):
        merged.counts[:, kind] = np.bincount(groups, counts, len(firsts))
    return merged


class Tally:
    """Adds up counts by key. Past a bound they go into sorted runs, which are merged a range of keys at a time.

    Args:
        may_spill: Whether the runs may go to the disk.

    Attributes:
        total, singles: After `commonest`, the sum of the first kind of count, and how many things have 1 there. They
            include the things that were left out.

    Example:
        >>> tally = Tally(may_spill=False)
        >>> tally.add(np.array([7, 3]), [np.array([1, 1])]), tally.add(np.array([5, 3]), [np.array([1, 4])])
        (None, None)
        >>> found = tally.commonest(2)
        >>> found.keys.tolist(), found.counts[:, 0].tolist()
        ([7, 3], [1.0, 5.0])
    """

    def __init__(self, may_spill: bool) -> None:
        self.total = self.singles = self._arrived = self._waiting = 0
        self._parts: list[Counted] = []
        self._keys, self._counts, self._arrivals = (Spool(may_spill) for _ in range(3))
        self._strings = RowSpool(may_spill)
        self._run_ends = [0]

    def add(self, keys: np.ndarray, counts: Sequence[np.ndarray], strings: Texts | None = None) -> None:
        """Count some things: their whole, non-negative `keys`, an array for each kind of count, and any strings."""
        if self._waiting >= ENTRIES_PER_MERGE:
            self._write_run()
        arrivals = np.arange(self._arrived, self._arrived + len(keys))
        spread_keys = keys.astype(np.uint64) * np.uint64(_SPREAD)
        self._parts.append(Counted(spread_keys, np.stack(counts, axis=1, dtype=np.float64), arrivals, strings))
        self._arrived, self._waiting = self._arrived + len(keys), self._waiting + len(keys)

    def _write_run(self) -> None:
        run, self._parts, self._waiting = _merged(self._parts), [], 0
        self._keys.append(run.keys)
        self._counts.append(run.counts)
        self._arrivals.append(run.arrivals)
        if run.strings is not None:
            self._strings.append(run.strings)
        self._run_ends.append(self._keys.rows)

    def commonest(self, most: int) -> Counted:
        """At most so many of the things, in the order of their arrival. Of equally common ones, the earlier win."""
        self._write_run()
        strings = self._strings.finish() if len(self._strings) else None
        runs = Counted(self._keys.finish(), self._counts.finish(), self._arrivals.finish(), strings)
        num_ranges = len(runs.keys) // ENTRIES_PER_MERGE + 1
        bounds = np.array([number * 2**64 // num_ranges for number in range(num_ranges)], np.uint64)
        cuts = [
            [*(start + in_memory(runs.keys[start:stop]).searchsorted(bounds)), stop]
            for start, stop in pairwise(self._run_ends)
        ]
        found = runs.part(0, 0)
        for number in range(num_ranges):
            parts = [runs.part(*run[number : number + 2]) for run in cuts]
            more = parts[0] if len(parts) == 1 else _merged(parts)
            self.total += int(more.counts[:, 0].sum())
            self.singles += int(np.count_nonzero(more.counts[:, 0] == 1))
            found = _joined([found, more])
            if len(found.keys) > most:
                found = found.take(np.lexsort((found.arrivals, -found.counts[:, 0]))[:most])
        found = found.take(found.arrivals.argsort())
        np.multiply(found.keys, np.uint64(pow(_SPREAD, -1, 2**64)), out=found.keys)
        return found
