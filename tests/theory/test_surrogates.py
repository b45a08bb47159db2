import numpy as np
import pytest
from scipy.optimize import minimize

from tests.theory import oracles
from tests.theory.oracles import PAPER_LOSSES, SIZES, distributions
from topk_train import theory
from topk_train.theory.arguments import LOSSES


def tied_scores(n):
    rng = np.random.default_rng(n)
    return np.vstack([rng.normal(size=(100, n)), rng.integers(5, size=(100, n)) / 2])


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "l2": 1.4,
        "l3": 1.4,
        "l4": 1.4,
        "lk": 0.75,
        "lk_smooth": 2.205472,
        "lk_sparse": 1.125,
        "lk_ranked": 0.875,
    }.items(),
)
def test_worked_example(name, value):
    assert theory.surrogate_loss(name, [1, 0.8, 0.7, 0.5, -1], k=2)[3] == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_loss_matches_its_definition(name, n, k):
    scores = tied_scores(n)

    np.testing.assert_allclose(theory.surrogate_loss(name, scores, k), oracles.losses(name, scores, k), atol=1e-12)


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "bce"])
def test_loss_ignores_a_shift(name):
    scores = tied_scores(5)
    shifted = scores + np.linspace(-100, 100, len(scores))[:, None]

    np.testing.assert_allclose(
        theory.surrogate_loss(name, shifted, 3), theory.surrogate_loss(name, scores, 3), atol=1e-9
    )


@pytest.mark.parametrize("name", ["lk_smooth", "lk_sparse", "cross_entropy", "bce"])
def test_least_smooth_loss_is_what_a_solver_finds(name):
    for p in distributions(4, 6):
        found = minimize(lambda scores, p=p: theory.surrogate_loss(name, scores, 2, smoothing=0.7) @ p, np.zeros(4))

        assert theory.least_expected_loss(name, p, 2, smoothing=0.7) == pytest.approx(found.fun, abs=1e-4)


def test_least_ranked_loss_is_reached_and_never_undercut():
    p, weights = distributions(5, 20), [0.5, 0.2, 0.3]
    best = sum(weight * theory.minimiser("lk", p, j) for j, weight in enumerate(weights, start=1))

    assert theory.surrogate_regret("lk_ranked", best, p, 3, rank_weights=weights) == pytest.approx(0, abs=1e-12)
    assert theory.surrogate_regret("lk_ranked", tied_scores(5)[:, None], p, 3, rank_weights=weights).min() > -1e-12


@pytest.mark.parametrize("name", ["lk_smooth", "lk_sparse"])
def test_no_smoothing_is_lk(name):
    scores = tied_scores(5)

    assert (theory.surrogate_loss(name, scores, 3, smoothing=0) == theory.surrogate_loss("lk", scores, 3)).all()
