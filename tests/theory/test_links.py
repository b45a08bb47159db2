import numpy as np
import pytest

from tests.theory import oracles
from tests.theory.oracles import PAPER_LOSSES, SIZES, Program, distributions
from topk_train import theory

CASES = [(name, n, k) for name in PAPER_LOSSES for n, k in SIZES]


@pytest.mark.parametrize(("name", "n", "k"), CASES)
def test_link_inverts_the_embedding(name, n, k):
    reports = theory.reports(name, n, k)
    noise = np.random.default_rng(0).uniform(-0.01, 0.01, size=reports.shape)

    assert (theory.calibrated_link(name, theory.embed(name, reports, k) + noise - 7, k) == reports).all()


@pytest.mark.parametrize(("name", "n", "k"), CASES)
def test_discrete_regret_is_at_most_a_multiple_of_surrogate_regret(name, n, k):
    """On optimal faces, near them and far away. A linear bound implies calibration."""
    rng, program = np.random.default_rng(1), Program(name, n, k)
    factor = {"l2": k * (k + 1), "l3": k + 1, "l4": k + 1, "lk": max(k + 1, n - k + 1)}[name]
    worst = 0
    for p in distributions(n, 12, seed=5)[3:]:
        corners = np.array([program.extreme_minimiser(p, rng.normal(size=n)) for _ in range(3)])
        noise = rng.choice([0, 1e-3, 0.1, 0.5, 3], size=(500, 1)) * rng.normal(size=(500, n))
        scores = rng.dirichlet([0.5] * 3, size=500) @ corners + noise
        least = program.least(p)
        regrets = theory.discrete_loss(name, theory.calibrated_link(name, scores, k), k) @ p - least
        worst = max(worst, regrets.max())

        assert (regrets <= factor * (oracles.losses(name, scores, k) @ p - least) + 1e-6).all()
    assert worst > 0


@pytest.mark.parametrize(("name", "n", "k"), CASES)
def test_link_is_optimal_between_tied_reports(name, n, k):
    """Where the nearest embedded point can be a wrong report."""
    rng, reports = np.random.default_rng(2), theory.reports(name, n, k)
    points = theory.embed(name, reports, k)
    for p in distributions(n, 120, seed=6)[60:]:
        expected = oracles.losses(name, points, k) @ p
        optimal = points[expected < expected.min() + 1e-12]
        scores = rng.dirichlet(np.full(len(optimal), 0.3), size=40) @ optimal + rng.normal(0, 1e-4, size=(40, n))

        assert (
            theory.discrete_loss(name, theory.calibrated_link(name, scores, k), k) @ p
        ).max() < expected.min() + 1e-9
