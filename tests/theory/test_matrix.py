import numpy as np
import pytest
from scipy.optimize import linprog

from tests.theory import oracles
from tests.theory.oracles import distributions
from topk_train import theory
from topk_train.errors import UserError
from topk_train.theory import MatrixSurrogate, abstain_matrix

MATRICES = {
    "binary": 1 - np.eye(2),
    "abstain": abstain_matrix(5, 0.3),
    "abstain_often": abstain_matrix(4, 0.6),
    "ordinal": np.abs(np.subtract.outer(np.arange(5), np.arange(5))),
    "random": np.random.default_rng(0).normal(size=(7, 4)),
    "few_reports": np.random.default_rng(1).uniform(size=(2, 6)),
    "repeated_and_useless_rows": np.array([[0, 9, 1], [0, 9, 1], [4, 0, 2], [5, 9, 9], [1, 1, 1]]),
    "small_integers": np.random.default_rng(2).integers(3, size=(15, 6)),
    "abstain_20": abstain_matrix(20, 0.4),
    "l4": theory.discrete_loss("l4", theory.reports("l4", 5, 3), 3),
}
each_matrix = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def conjugate(matrix, scores):
    """max over p and t of ⟨p, u⟩ + t, with t under each report's expected loss."""
    reports, n = matrix.shape
    under = np.column_stack([-matrix, np.ones(reports)])
    bounds = [(0, None)] * n + [(None, None)]
    return -linprog(-np.r_[scores, 1], under, np.zeros(reports), [np.r_[np.ones(n), 0]], [1], bounds).fun


@each_matrix
def test_loss_is_the_conjugate_of_the_bayes_risk(matrix):
    scores = np.random.default_rng(0).normal(size=(20, matrix.shape[1])) * np.geomspace(0.05, 5, 20)[:, None]
    expected = np.array([conjugate(matrix, row) - row for row in scores])

    assert MatrixSurrogate(matrix).loss(scores) == pytest.approx(expected, abs=1e-7)


@each_matrix
def test_optimal_reports_are_embedded(matrix):
    surrogate = MatrixSurrogate(matrix)
    used = (distributions(matrix.shape[1], 100) @ matrix.T).argmin(axis=1)

    assert surrogate.loss(surrogate.embed(used)) == pytest.approx(matrix[used])
    assert matrix[surrogate.link(surrogate.embed(used))] == pytest.approx(matrix[used])


@each_matrix
def test_link_has_a_linear_regret_bound(matrix):
    rng, surrogate, (reports, n) = np.random.default_rng(0), MatrixSurrogate(matrix), matrix.shape
    p = np.vstack([distributions(n, 60), surrogate.vertices])
    noise = rng.choice([0, 1e-3, 0.2, 2], size=(1000, 1)) * rng.normal(size=(1000, n))
    scores = -rng.dirichlet(np.full(reports, 0.2), size=1000) @ matrix + noise
    least = (matrix @ p.T).min(axis=0)
    regrets = matrix[surrogate.link(scores)] @ p.T - least

    assert (regrets <= min(reports, n) * (surrogate.loss(scores) @ p.T - least) + 1e-8).all()
    assert regrets.max() > 0


def test_topk_matrix_gives_lk():
    scores = np.random.default_rng(0).normal(size=(100, 6))
    surrogate = MatrixSurrogate(1 - theory.reports("lk", 6, 2))

    assert surrogate.loss(scores) == pytest.approx(oracles.losses("lk", scores, 2))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_unit_of_the_costs_does_not_matter(unit):
    matrix, scores = abstain_matrix(4, 0.3), np.random.default_rng(0).normal(size=(200, 4))

    assert (MatrixSurrogate(matrix * unit).link(scores * unit) == MatrixSurrogate(matrix).link(scores)).all()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([0, 1], "shape"),
        ([[0, np.inf], [1, 0]], "finite"),
        ([[0, 1], [0, 1]], "nothing to decide"),
        (1 - np.eye(100), "and 64 labels"),
        (1 - np.eye(16), "over 10,000 linear pieces"),
    ],
)
def test_bad_matrix_is_refused(matrix, message):
    with pytest.raises(UserError, match=message):
        MatrixSurrogate(matrix)
