"""Linear programs written straight from the paper's definitions. They share no code with the package."""

from itertools import combinations

import numpy as np
from scipy.optimize import linprog

PAPER_LOSSES = ("l2", "l3", "l4", "lk")
SIZES = [(2, 1), (4, 1), (4, 2), (4, 3), (5, 3), (6, 4)]


def distributions(n, count, seed=0):
    """Half are generic. Half are ratios of small integers, full of ties, zeros and points on boundaries."""
    rng = np.random.default_rng([seed, n])
    generic = [rng.dirichlet(np.full(n, rng.choice([0.7, 2, 10]))) for _ in range(count // 2)]
    counts = rng.choice([0, 1, 1, 2, 3, 6], size=(count - len(generic), n))
    counts[counts.sum(axis=1) == 0, 0] = 1
    return np.concatenate([generic, counts / counts.sum(axis=1, keepdims=True)])


def subsets(items, sizes):
    return [list(chosen) for size in sizes for chosen in combinations(items, size)]


def pieces(name, n, k, y):
    """Rows (slope, intercept) of the affine functions whose maximum is the loss for true label y."""
    unit = np.eye(n + 1)
    one = unit[n]
    if name == "lk":
        sets = subsets(range(n), range(1, n + 1))
        return np.array([unit[s].mean(axis=0) + max(1 - k / len(s), 0) * one - unit[y] for s in sets])
    margins = np.array([one - unit[y] + unit[i] - (i == y) * one for i in range(n)])
    labels = [i for i in range(n) if name != "l4" or i != y]
    sets = subsets(labels, range(1, k + 1) if name == "l3" else [k])
    return np.array([0 * one] + [margins[s].sum(axis=0) / k for s in sets])


def losses(name, scores, k):
    """The loss for each true label, shape (..., n)."""
    n = scores.shape[-1]
    rows = [pieces(name, n, k, y) for y in range(n)]
    return np.stack([(scores @ row[:, :n].T + row[:, n]).max(axis=-1) for row in rows], axis=-1)


class Program:
    """The variables are the n scores, then an upper bound on the loss for each true label."""

    def __init__(self, name, n, k):
        self.n = n
        blocks = [(y, row) for y in range(n) for row in pieces(name, n, k, y)]
        self.matrix = np.array([np.r_[row[:n], -np.eye(n)[y]] for y, row in blocks])
        self.limits = np.array([-row[n] for _, row in blocks])

    def solve(self, cost, extra_rows=(), extra_limits=(), box=None):
        bounds = [(None, None) if box is None else (-box, box)] * self.n + [(None, None)] * self.n
        result = linprog(cost, np.vstack([self.matrix, *extra_rows]), np.r_[self.limits, extra_limits], bounds=bounds)
        assert result.status == 0, result.message
        return result

    def least(self, p, at_least=()):
        """The least expected loss over the scores with u_i >= u_j for each (i, j) in `at_least`."""
        unit = np.eye(2 * self.n)
        rows = [unit[j] - unit[i] for i, j in at_least]
        return self.solve(np.r_[np.zeros(self.n), p], rows, np.zeros(len(rows))).fun

    def least_choosing(self, p, chosen):
        """The least expected loss over the scores that have `chosen` as a top set."""
        return self.least(p, [(i, j) for i in chosen for j in range(self.n) if j not in chosen])

    def extreme_minimiser(self, p, direction):
        """The minimiser that lies furthest in `direction`, inside a box."""
        expected = np.r_[np.zeros(self.n), p]
        return self.solve(np.r_[-direction, np.zeros(self.n)], [expected], [self.least(p) + 1e-12], box=9).x[: self.n]
