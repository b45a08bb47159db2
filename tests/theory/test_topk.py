import numpy as np
import pytest
from scipy.optimize import linprog

from tests.theory import oracles
from tests.theory.oracles import SIZES, Program, distributions
from topk_train import theory
from topk_train.errors import UserError


def test_risk_and_regret_match_a_search_over_all_sets():
    p, scores = distributions(5, 50), np.random.default_rng(0).integers(3, size=(50, 5))
    sets = oracles.subsets(range(5), [3])  # In lexicographic order, so argmax breaks ties as the link does.
    errors = np.stack([1 - p[:, chosen].sum(axis=1) for chosen in sets], axis=1)
    picked = np.stack([scores[:, chosen].sum(axis=1) for chosen in sets], axis=1).argmax(axis=1)

    assert theory.bayes_risk(p, 3) == pytest.approx(errors.min(axis=1))
    assert theory.regret(scores, p, 3) == pytest.approx(errors[np.arange(50), picked] - errors.min(axis=1))
    assert (theory.regret(p, p, 3) == 0).all()


def distance_to_choosing(program, p, chosen):
    """The least sup-norm distance from a minimiser u to scores v that have `chosen` as a top set."""
    n = program.n
    u, bound, v, (distance,) = np.split(np.eye(3 * n + 1), [n, 2 * n, 3 * n])
    ordering = [v[j] - v[i] for i in chosen for j in range(n) if j not in chosen]
    rows = np.vstack([program.matrix @ np.vstack([u, bound]), p @ bound, u - v - distance, v - u - distance, ordering])
    limits = np.r_[program.limits, program.least(p) + 1e-12, np.zeros(2 * n + len(ordering))]
    return linprog(distance, rows, limits, bounds=(None, None)).fun


@pytest.mark.parametrize(("n", "k"), SIZES[:-1])
def test_argmax_link_is_separated_by_one_over_2n(n, k):
    """Theorem 4.4."""
    program = Program("lk", n, k)
    widest_tie = np.r_[np.ones(n - 1), 0] / (n - 1)
    distances = [
        distance_to_choosing(program, p, chosen)
        for p in [*distributions(n, 6), widest_tie]
        for chosen in oracles.subsets(range(n), [k])
        if p[chosen].sum() < np.sort(p)[-k:].sum() - 1e-9
    ]

    assert min(distances) >= 1 / (2 * n)


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_worst_ratio_of_topk_regret_to_lk_regret(n, k):
    # Both regrets are linear between the uniform distributions on subsets, so the worst p is one of them.
    program, ratios = Program("lk", n, k), []
    for support in oracles.subsets(range(n), range(1, n + 1)):
        p = np.bincount(support, minlength=n) / len(support)
        regret = np.sort(p)[-k:].sum() - p[:k].sum()
        if regret > 1e-9:
            ratios.append(regret / (program.least_choosing(p, range(k)) - theory.bayes_risk(p, k)))

    assert max(ratios) == pytest.approx(max(k + 1, n - k + 1))


def test_unrankable_scores_are_refused():
    with pytest.raises(UserError, match="NaN"):
        theory.regret([np.nan, 0, 1], [0.5, 0.3, 0.2], k=1)
    with pytest.raises(UserError, match="do not match"):
        theory.regret([0, 1], [0.5, 0.3, 0.2], k=1)
