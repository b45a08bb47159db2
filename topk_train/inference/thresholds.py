"""What a threshold on the probabilities gains and costs, and whether the probabilities are right."""

from typing import Any, NamedTuple

import numpy as np

from topk_train.errors import UserError

STEPS = 1000  # Thresholds are the multiples of 1 / STEPS, so that memory does not grow with the rows.
THRESHOLDS = np.arange(STEPS) / STEPS
CALIBRATION_GROUPS = 10


class OperatingPoint(NamedTuple):
    """The outcome of a threshold, over the labels of all rows together."""

    threshold: float
    precision: float
    recall: float
    f1: float
    labels_per_row: float


class ThresholdMetrics:
    """Counts shown and true labels by their probability.

    Example:
        >>> metrics = ThresholdMetrics()
        >>> metrics.update(np.array([0.9, 0.5, 0.2]), np.array([True, False, True]), rows=1, true_labels=2)
        >>> metrics.for_precision(0.9)[:3]
        (0.501, 1.0, 0.5)
    """

    def __init__(self) -> None:
        self._shown, self._hits, self._expected_hits = np.zeros((3, STEPS))
        self._rows = self._true_labels = 0

    def update(self, probabilities: np.ndarray, hits: np.ndarray, *, rows: int, true_labels: int) -> None:
        """Add the labels that were shown for some rows, as flat arrays. `true_labels` also counts those not shown."""
        steps = (np.searchsorted(THRESHOLDS, probabilities, side="right") - 1).clip(0)
        self._shown += np.bincount(steps, minlength=STEPS)
        self._hits += np.bincount(steps, hits, STEPS)
        self._expected_hits += np.bincount(steps, probabilities, STEPS)
        self._rows, self._true_labels = self._rows + rows, self._true_labels + true_labels

    def curve(self) -> list[OperatingPoint]:
        """The outcome of each threshold that leaves a label, from the lowest up."""
        shown, hits = (counts[::-1].cumsum()[::-1] for counts in (self._shown, self._hits))
        left = shown > 0
        shown, hits, true = shown[left], hits[left], self._true_labels
        columns = THRESHOLDS[left], hits / shown, hits / max(true, 1), 2 * hits / (shown + true), shown / self._rows
        return [OperatingPoint(*point) for point in zip(*(column.tolist() for column in columns), strict=True)]

    def at(self, threshold: float) -> OperatingPoint:
        """The outcome of `threshold`, rounded up to three decimals."""
        nothing_left = OperatingPoint(threshold, 0.0, 0.0, 0.0, 0.0)
        return next((point for point in self.curve() if point.threshold >= threshold), nothing_left)

    def best_f1(self) -> OperatingPoint:
        """The threshold with the highest F1."""
        return max(self.curve(), key=lambda point: point.f1, default=self.at(0))

    def for_precision(self, precision: float) -> OperatingPoint:
        """The lowest threshold that reaches `precision`, which keeps the most recall. Raises `UserError` if none."""
        curve = self.curve()
        if reaching := [point for point in curve if point.precision >= precision]:
            return reaching[0]
        best = max(curve, key=lambda point: point.precision, default=self.at(0))
        raise UserError(
            f"no threshold reaches precision={precision} on these rows; the most is {best.precision:.3f}, with a "
            f"recall of {best.recall:.3f}. Name a lower precision"
        )

    def calibration(self) -> list[dict[str, Any]]:
        """For each tenth of the range of probabilities: its labels, their mean probability, and the share of true."""
        sums = (
            counts.reshape(CALIBRATION_GROUPS, -1).sum(axis=1)
            for counts in (self._shown, self._expected_hits, self._hits)
        )
        return [
            {"from": group / CALIBRATION_GROUPS, "labels": int(shown), "stated": expected / shown, "true": hits / shown}
            for group, (shown, expected, hits) in enumerate(zip(*(column.tolist() for column in sums), strict=True))
            if shown
        ]

    def calibration_error(self) -> float:
        """The mean distance between a shown label's probability and the share of true labels in its tenth."""
        groups = self.calibration()
        total = sum(group["labels"] * abs(group["stated"] - group["true"]) for group in groups)
        return total / max(1, int(self._shown.sum()))
