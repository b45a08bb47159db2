from itertools import product
from math import comb

import numpy as np
import pytest

from tests.theory import oracles
from tests.theory.oracles import PAPER_LOSSES, SIZES, Program, distributions
from topk_train import theory
from topk_train.errors import UserError


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize("name", PAPER_LOSSES)
def test_surrogate_embeds_its_discrete_loss(name, n, k):
    """Definition 2.4: the embedding is injective, the losses match on it, and it holds a minimiser for every p."""
    reports = theory.reports(name, n, k)
    points, matrix = theory.embed(name, reports, k), theory.discrete_loss(name, reports, k)
    p, program = distributions(n, 12, seed=4), Program(name, n, k)

    assert len(np.unique(points, axis=0)) == len(reports)
    assert oracles.losses(name, points, k) == pytest.approx(matrix)
    assert (p @ matrix.T).min(axis=1) == pytest.approx([program.least(row) for row in p], abs=1e-7)
    assert set(map(tuple, theory.optimal_report(name, p, k))) <= set(map(tuple, reports))


def test_reports_are_complete():
    n, k = 5, 3
    sparse = [levels for levels in product(range(k + 1), repeat=n) if np.count_nonzero(levels) <= k]
    partitions = {levels for levels in sparse if set(levels) == set(range(max(levels) + 1))}
    pairs = {levels for levels in sparse if max(levels) <= 2 and levels.count(2) < k and set(levels) != {0, 2}}
    pairs |= {levels for levels in sparse if sorted(levels) == [0, 0, 0, 2, 2]}

    assert set(map(tuple, theory.reports("l3", n, k))) == partitions
    assert set(map(tuple, theory.reports("l2", n, k))) == pairs
    assert len(theory.reports("l4", n, k)) == sum(comb(n, size) for size in range(k + 1))
    assert len(theory.reports("lk", n, k)) == comb(n, k)


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("lk", [1, 0, 0]),
        ("l4", [1, 1, 1]),
        ("l4", [2, 0, 0]),
        ("l3", [2, 0, 0]),
        ("l2", [2, 2, 0]),
        ("l2", [0.5, 0, 0]),
    ],
)
def test_invalid_report_is_refused(name, report):
    with pytest.raises(UserError, match=f"a report of {name} has"):
        theory.discrete_loss(name, report, k=2)


def test_endless_list_of_reports_is_refused():
    with pytest.raises(UserError, match="too many to list"):
        theory.reports("l3", 1000, k=5)
