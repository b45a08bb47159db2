import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from tests.theory import oracles
from topk_train.theory.paper.exact_fit import fit_lk_exactly
from topk_train.theory.paper.samples import draw_samples


def test_cutting_planes_reach_the_optimum_of_the_whole_program():
    data = draw_samples([(2, 0)], 80, "train")
    features, labels = data.p[0], data.labels[0]
    pieces = [oracles.pieces("lk", 5, 3, label) for label in labels]
    slopes = np.vstack([np.kron(piece[:, :5], row) for piece, row in zip(pieces, features, strict=True)])
    own_bound = sparse.kron(sparse.eye(80), np.ones((len(pieces[0]), 1)))
    limits = -np.concatenate([piece[:, 5] for piece in pieces])
    cost = np.r_[np.zeros(25), np.full(80, 1 / 80)]
    optimum = linprog(cost, sparse.hstack([slopes, -own_bound]), limits, bounds=(None, None)).fun

    fit = fit_lk_exactly(features, labels, num_labels=5, k=3)

    assert fit.lower_bound - 1e-7 <= optimum <= fit.loss + 1e-7
    assert fit.loss - fit.lower_bound < 1e-5
    assert oracles.losses("lk", features @ fit.weight.T, 3)[range(80), labels].mean() == pytest.approx(fit.loss)
