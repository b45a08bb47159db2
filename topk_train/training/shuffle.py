"""The order of the training rows in each epoch: a function of the seed and the epoch, with no state."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

BLOCKS_PER_WINDOW = 4096  # Several times the rows of a batch, so that few of a batch's rows share a block.


@lru_cache(maxsize=1)
def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """All rows, in a uniformly random order."""
    return np.random.default_rng([seed, epoch]).permutation(rows)


@dataclass(frozen=True)
class BlockShuffle:
    """A shuffle for rows that may not fit in memory, where a uniform one would read the disk anew for every row.

    Blocks of consecutive rows are dealt at random into windows. An epoch goes through the windows in turn, and through
    each window's rows in a random order. A window is a sample of the whole set, even if the file is sorted by label.

    Example:
        >>> order = BlockShuffle(rows=10, block_rows=3, seed=0, epoch=0).rows_between(0, 10)
        >>> sorted(order.tolist()) == list(range(10))
        True
    """

    rows: int
    block_rows: int
    seed: int
    epoch: int

    def window_at(self, place: int) -> int:
        """The window that holds this place in the epoch's order."""
        return int(_windows(self)[1].searchsorted(place, side="right")) - 1

    def block_starts(self, window: int) -> np.ndarray:
        """The first row of each of a window's blocks, ascending."""
        return _windows(self)[0][window]

    def rows_between(self, start: int, stop: int) -> np.ndarray:
        """The rows at these places in the epoch's order."""
        stop, firsts = min(stop, self.rows), _windows(self)[1]
        windows = range(self.window_at(start), self.window_at(stop - 1) + 1)
        return np.concatenate([_order(self, at)[max(0, start - firsts[at]) : stop - firsts[at]] for at in windows])


@lru_cache(maxsize=1)
def _windows(shuffle: BlockShuffle) -> tuple[list[np.ndarray], np.ndarray]:
    """Each window's block starts, and the place at which each window begins."""
    starts = np.random.default_rng([shuffle.seed, shuffle.epoch]).permutation(-(-shuffle.rows // shuffle.block_rows))
    windows = list(map(np.sort, np.array_split(starts * shuffle.block_rows, -(-len(starts) // BLOCKS_PER_WINDOW))))
    sizes = [np.minimum(shuffle.block_rows, shuffle.rows - window).sum() for window in windows]
    return windows, np.cumsum([0, *sizes])


@lru_cache(maxsize=1)
def _order(shuffle: BlockShuffle, window: int) -> np.ndarray:
    rows = (shuffle.block_starts(window)[:, None] + np.arange(shuffle.block_rows)).ravel()
    return np.random.default_rng([shuffle.seed, shuffle.epoch, window + 1]).permutation(rows[rows < shuffle.rows])
