"""Encodes a column of numbers as a few weighted features, whatever its scale and its outliers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MAX_KNOTS = 257
ROWS_PER_INTERVAL = 64  # A finer grid would have too few rows at each point to learn from.
REFINEMENT = 4  # Each grid has this many times the intervals of the one before.


@dataclass(frozen=True, eq=False)
class NumberScale:
    """Turns a number into its rank among the training values, from 0 to 1, and places that rank on several grids.

    On each grid, the two points around the rank share a weight by linear interpolation. A sum of their embeddings is
    then a piecewise linear function of the rank. The coarsest grid has two points and gives a trend, which a few rows
    can teach; finer grids add bends and thresholds. A number outside the training range counts as its nearest end.

    Attributes:
        knots: Ascending quantiles of the training values.
        ranks: The rank of each knot. Ranks between them are interpolated.
        intervals: The number of intervals of each grid.
        has_missing: Whether a training value was missing. A missing value then has the last feature to itself.

    Example:
        >>> scale = NumberScale.fit(np.array([1.0, 10.0, 1e9]))
        >>> ids, values = scale.encode(np.array([10.0, 1e30]))
        >>> ids.tolist(), values.tolist()
        ([[0, 1], [0, 1]], [[0.5, 0.5], [0.0, 1.0]])
    """

    knots: np.ndarray
    ranks: np.ndarray
    intervals: list[int]
    has_missing: bool

    @property
    def num_features(self) -> int:
        return sum(self.intervals) + len(self.intervals) + self.has_missing

    @classmethod
    def fit(cls, numbers: np.ndarray) -> Self:
        """The scale of a column of float64, in which NaN is a missing value."""
        finite = np.sort(numbers[np.isfinite(numbers)])
        if len(finite) == 0:
            finite = np.zeros(1)
        knots = np.unique(finite[np.linspace(0, len(finite) - 1, MAX_KNOTS).round().astype(np.int64)])
        # Equal values share the middle of their ranks.
        middles = np.searchsorted(finite, knots, side="left") + np.searchsorted(finite, knots, side="right")
        ranks = (middles - middles[0]) / max(1, middles[-1] - middles[0])
        intervals = [1]
        while intervals[-1] < len(knots) - 1 and intervals[-1] * REFINEMENT * ROWS_PER_INTERVAL <= len(finite):
            intervals.append(intervals[-1] * REFINEMENT)
        return cls(knots, ranks, intervals, bool(np.isnan(numbers).any()))

    def encode(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Feature ids and values, each of shape (rows, 2 × grids). An entry with the value 0 is not in use."""
        is_missing = np.isnan(numbers)
        intervals = np.array(self.intervals)
        ranks = np.interp(np.where(is_missing, self.knots[0], numbers), self.knots, self.ranks)
        positions = np.nan_to_num(ranks).clip(0, 1)[:, None] * intervals
        lower = np.minimum(positions.astype(np.int64), intervals - 1)
        upper_share = positions - lower
        first_ids = np.cumsum(intervals + 1) - (intervals + 1)

        shape = (len(numbers), 2 * len(intervals))
        ids = np.stack([first_ids + lower, first_ids + lower + 1], axis=2).reshape(shape)
        values = np.stack([1 - upper_share, upper_share], axis=2).reshape(shape) / np.sqrt(len(intervals))
        values[is_missing] = 0
        if self.has_missing:
            ids[is_missing, 0], values[is_missing, 0] = self.num_features - 1, 1
        return ids, values

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "knots": self.knots.tolist(), "ranks": self.ranks.tolist()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        knots, ranks = np.array(saved["knots"], np.float64), np.array(saved["ranks"], np.float64)
        intervals = list(map(int, saved["intervals"]))
        if not (knots.shape == ranks.shape == (len(knots),) and len(knots) and min(intervals) >= 1):
            raise ValueError("a number column has no proper scale")
        return cls(knots, ranks, intervals, bool(saved["has_missing"]))
