"""The data of Figure 2: p ~ Dirichlet(α·centre), the features x = p, and a label y ~ p."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topk_train.theory.paper.settings import NUM_LABELS, K
from topk_train.theory.surrogates import surrogate_loss
from topk_train.theory.topk import argmax_link, regret

CENTRE = np.array([0.15, 0.15, 0.15, 0.2, 0.35])
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Samples:
    """Several data sets of equal size. The methods take scores of shape (..., sets, rows, labels)."""

    p: np.ndarray  # (sets, rows, labels)
    labels: np.ndarray  # (sets, rows)
    features: np.ndarray  # (sets, labels, rows), float32

    def regret(self, scores: np.ndarray) -> np.ndarray:
        """Compute each data set's mean top-k regret."""
        return regret(scores, self.p, K).mean(axis=-1)

    def error(self, scores: np.ndarray) -> np.ndarray:
        """Compute each data set's top-k error."""
        return (argmax_link(scores, K) != self.labels[..., None]).all(axis=-1).mean(axis=-1)

    def loss(self, name: str, scores: np.ndarray) -> np.ndarray:
        """Compute each data set's mean of the surrogate `name`."""
        return (surrogate_loss(name, scores, K) * np.eye(NUM_LABELS)[self.labels]).sum(axis=-1).mean(axis=-1)


def draw_samples(sets: Sequence[tuple[float, int]], rows: int, split: str, standardise: bool = False) -> Samples:
    """One data set for each (α, seed). `standardise` gives the features mean 0 and variance 1."""
    all_p, all_labels, all_features = [], [], []
    for alpha, seed in sets:
        rng = np.random.default_rng([seed, SPLITS.index(split), *float(alpha).as_integer_ratio()])
        p = rng.dirichlet(alpha * CENTRE, size=rows)
        all_p.append(p)
        all_labels.append((p.cumsum(axis=1)[:, :-1] <= rng.random((rows, 1))).sum(axis=1))
        if standardise:
            all_features.append((p - CENTRE) / np.sqrt(CENTRE * (1 - CENTRE) / (alpha + 1)))
        else:
            all_features.append(np.where(p < 1e-15, 0, p))  # Their products would be denormal in float32, and slow.
    features = np.ascontiguousarray(np.stack(all_features).swapaxes(1, 2), dtype=np.float32)
    return Samples(np.stack(all_p), np.stack(all_labels), features)
