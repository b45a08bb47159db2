"""The paper's experiments: p is drawn from a Dirichlet distribution, the input is p, and the label is drawn from p."""

from collections.abc import Sequence

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.data.sets.synthetic import draw_labels
from topk_train.errors import UserError
from topk_train.ragged import Ragged
from topk_train.theory import is_consistent

MOST_DRAWS = 200


def _concentration(setting: str, alpha: float, num_labels: int) -> np.ndarray:
    settings = {
        "figure1": np.array([alpha, alpha, 1, 1, 1]),
        "figure2": alpha * np.array([0.15, 0.15, 0.15, 0.2, 0.35]),
        "symmetric": np.full(max(num_labels, 0), alpha),
    }
    if setting not in settings:
        raise UserError(f"data.setting must be one of {', '.join(settings)}; got {setting!r}")
    if not alpha > 0 or num_labels < 2 or len(settings[setting]) != num_labels:
        raise UserError("data.alpha must be above 0, and data.num_labels 5, or at least 2 with data.setting=symmetric")
    return settings[setting]


def _draw(
    concentration: np.ndarray, rows: int, outside: Sequence[str], k: int, generator: np.random.Generator
) -> Split:
    kept: list[np.ndarray] = []
    while sum(map(len, kept)) < rows:
        if len(kept) == MOST_DRAWS:
            raise UserError(f"hardly any p lies outside the consistent regions of {list(outside)}; set data.outside=[]")
        p = generator.dirichlet(concentration, max(rows, 1000))
        for name in outside:
            p = p[~is_consistent(name, p, k=k)] if len(p) else p
        kept.append(p)
    p = np.concatenate(kept)[:rows]
    labels = Ragged.from_matrix(draw_labels(p, generator)[:, None])
    known = Ragged.from_matrix(np.broadcast_to(np.arange(p.shape[1]), p.shape), p)
    return Split(Features(dense=p.astype(np.float32)), labels, known)


def load_dirichlet(
    setting: str = "figure2",
    alpha: float = 64.0,
    num_labels: int = 5,
    train_rows: int = 10_000,
    val_rows: int = 1000,
    test_rows: int = 1000,
    outside: Sequence[str] = (),
    k: int = 3,
    *,
    seed: int = 0,
) -> Dataset:
    """Generate rows whose input is their own label distribution p.

    Args:
        setting: The shape of the Dirichlet distribution: figure1 or figure2 of the paper, or symmetric.
        alpha: Scales its concentration.
        num_labels: 5, or any number from 2 for the symmetric setting.
        train_rows: The number of training rows.
        val_rows: The number of validation rows.
        test_rows: The number of test rows.
        outside: Names of surrogates. Only a p on which none of them is consistent for top-`k` is kept.
        k: The k for `outside`.
        seed: Seeds the rows.
    """
    if min(train_rows, val_rows, test_rows) < 1:
        raise UserError("data.train_rows, data.val_rows and data.test_rows must be at least 1")
    concentration = _concentration(setting, alpha, num_labels)
    if k >= num_labels:
        raise UserError(f"k must be less than the number of labels, {num_labels}; got k={k}. Try k=3")
    train, val, test = (
        _draw(concentration, rows, outside, k, np.random.default_rng([seed, part]))
        for part, rows in enumerate((train_rows, val_rows, test_rows))
    )
    fingerprint = f"dirichlet-1 {concentration.tolist()} {train_rows} {val_rows} {list(outside)} {k} {seed}"
    return Dataset("dense", train, val, test, num_labels, num_labels, DenseFeaturizer(num_labels), fingerprint)
