"""The small networks that turn a candidate's evidence into its score. They answer with NumPy alone."""

from dataclasses import dataclass

import numpy as np

ALL_MEMBERS = -1
ROWS_AT_ONCE = 16  # Their hidden units fit into a core's cache.


@dataclass(frozen=True)
class EvidenceScale:
    """Standardises each column of evidence, and holds it to the range that the networks were fitted on."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def fit(cls, evidence: np.ndarray) -> "EvidenceScale":
        """From the evidence of some candidates, shape (candidates, columns)."""
        mean, deviation = evidence.mean(axis=0, dtype=np.float64), evidence.std(axis=0, dtype=np.float64)
        deviation[deviation < 1e-6] = 1
        return cls(evidence.min(axis=0), evidence.max(axis=0), mean.astype(np.float32), deviation.astype(np.float32))

    def apply(self, evidence: np.ndarray) -> np.ndarray:
        return (np.minimum(np.maximum(evidence, self.lowest), self.highest) - self.mean) / self.deviation


@dataclass(frozen=True)
class Ensemble:
    """Networks with one hidden layer: score = relu(x W + b) v + x u, for standardised evidence x.

    Each member was fitted without one part of the rows, and so can be judged on that part. Their mean serves.
    """

    scale: EvidenceScale
    hidden_weights: np.ndarray  # W: (members, columns, units)
    hidden_bias: np.ndarray  # b: (members, 1, units)
    output_weights: np.ndarray  # v: (members, units, 1)
    linear_weights: np.ndarray  # u: (members, columns, 1)

    def scores(self, evidence: np.ndarray, members: np.ndarray | None = None) -> np.ndarray:
        """Score candidates.

        Args:
            evidence: Shape (rows, candidates, columns).
            members: For each row, the one member that scores it, or `ALL_MEMBERS` for their mean, which is the default.

        Returns:
            Scores of shape (rows, candidates).
        """
        if len(evidence) > ROWS_AT_ONCE:
            parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(evidence), ROWS_AT_ONCE))
            return np.concatenate(
                [self.scores(evidence[part], None if members is None else members[part]) for part in parts]
            )
        # Each row gets a product of its own, so that its rounding does not depend on the batch.
        inputs = self.scale.apply(evidence)[:, None]
        hidden = inputs @ self.hidden_weights
        hidden += self.hidden_bias
        by_member = (np.maximum(hidden, 0, out=hidden) @ self.output_weights + inputs @ self.linear_weights)[..., 0]
        mean = by_member.sum(axis=1) / len(self.hidden_weights)
        if members is None:
            return mean
        return np.where(members[:, None] == ALL_MEMBERS, mean, by_member[np.arange(len(members)), members])
