import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from tests.theory import oracles
from tests.theory.oracles import PAPER_LOSSES, SIZES, Program, distributions
from topk_train import theory
from topk_train.errors import UserError
from topk_train.theory.arguments import LOSSES


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_minimiser_and_least_loss_match_a_linear_program(name, n, k):
    p, program = distributions(n, 24), Program(name, n, k)
    least = [program.least(row) for row in p]

    assert theory.least_expected_loss(name, p, k) == pytest.approx(least, abs=1e-7)
    assert (p * oracles.losses(name, theory.minimiser(name, p, k), k)).sum(axis=1) == pytest.approx(least, abs=1e-7)


@pytest.mark.parametrize(("name", "n", "k"), [(name, n, k) for name in PAPER_LOSSES[:3] for n, k in SIZES[1:]])
def test_region_is_where_no_minimiser_ties_at_rank_k(name, n, k):
    p, program = distributions(n, 30, seed=1), Program(name, n, k)
    expected = []
    for row in p:
        # The losses are symmetric, so if any minimiser ties at rank k, one that is sorted like p does.
        order = np.argsort(-row)
        tied = [*pairwise(order), (order[k], order[k - 1])]
        expected.append(program.least(row, tied) > program.least(row) + 1e-8)

    assert theory.is_consistent(name, p, k).tolist() == expected
    assert 0 < sum(expected) < len(p)


@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_consistent_means_that_every_wrong_set_costs_more(name):
    n, k = 4, 2
    program = Program(name, n, k)
    for p in distributions(n, 20, seed=2):
        ordered = np.sort(p)[::-1]
        wrong_sets = [s for s in oracles.subsets(range(n), [k]) if p[s].sum() < ordered[:k].sum() - 1e-9]
        least = program.least(p)
        calibrated = all(program.least_choosing(p, s) > least + 1e-8 for s in wrong_sets)
        if theory.is_consistent(name, p, k):
            assert calibrated
        elif ordered[k - 1] > ordered[k]:
            assert not calibrated


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_gamma_k_is_the_set_of_lk_minimisers(n, k):
    rng, program = np.random.default_rng(0), Program("lk", n, k)
    for p in distributions(n, 16, seed=3):
        corners = np.array([program.extreme_minimiser(p, rng.normal(size=n)) for _ in range(2)])
        on_face = np.vstack([corners, corners.mean(axis=0) + 3.7])
        moved = on_face[rng.integers(3, size=200)] + rng.choice([-0.5, 0, 0, 0, 0.25, 1], size=(200, n))
        optimal = oracles.losses("lk", moved, k) @ p < program.least(p) + 1e-8

        assert theory.is_lk_minimiser(on_face, p, k, tolerance=1e-6).all()
        assert (theory.is_lk_minimiser(moved, p, k, tolerance=1e-6) == optimal).all()
        assert not optimal.all()


@pytest.mark.parametrize("name", LOSSES)
def test_least_loss_ignores_order_zeros_and_leading_axes(name):
    p = distributions(5, 12)
    padded = np.pad(p, [(0, 0), (3, 4)])[:, ::-1].reshape(3, 4, 12)

    assert theory.least_expected_loss(name, padded, 3).ravel() == pytest.approx(theory.least_expected_loss(name, p, 3))


@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_tiny_probabilities_are_not_rounded_away(name):
    assert theory.is_consistent(name, [1, 1e-20, 1e-30, 1e-40, 1e-50], k=3) is True


@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_large_problems_need_no_list_of_reports(name):
    p = np.random.default_rng(0).dirichlet(np.full(20_000, 1e-3), size=2)
    inside = theory.is_consistent(name, p, k=30)

    assert ((theory.minimiser(name, p, k=30) > 0).sum(axis=1) == 30).tolist() == inside.tolist()


@pytest.mark.parametrize(
    ("name", "p", "k", "message"),
    [
        ("l5", [0.5, 0.5], 1, "one of l2, l3, l4, lk"),
        ("l2", [0.5, 0.5], 2, "k must be an integer from 1 to 1"),
        ("l2", [0.5, 0.3, 0.2], 1.5, "k must be an integer"),
        ("l2", [3, 2, 1], 1, "sum to 1"),
        ("l2", [1.5, -0.5], 1, "negative"),
        ("l2", [np.nan, 1], 1, "NaN"),
        ("l2", 1.0, 1, "at least 2 labels"),
    ],
)
def test_bad_arguments_are_named(name, p, k, message):
    with pytest.raises(UserError, match=message):
        theory.is_consistent(name, p, k)


def test_import_is_light():
    code = "import sys, topk_train.theory; print(sorted({'torch', 'matplotlib', 'scipy'} & set(sys.modules)))"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
