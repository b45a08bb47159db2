"""The counterexamples of docs/research/theory.md, judged by the linear programs alone."""

import numpy as np
import pytest

from tests.theory import oracles
from tests.theory.oracles import Program
from topk_train import theory


def test_corollary_3_1_loses_a_factor_k():
    p, k = np.array([0.35, 0.2, 0.17, 0.15, 0.13]), 3
    program = Program("l2", 5, k)

    assert p[k - 1] > (1 - p[0]) / ((k + 1) * (k - 1))  # The printed test, with h* = 1.
    assert oracles.losses("l2", np.eye(5)[0], k) @ p == pytest.approx(program.least(p))
    assert program.least_choosing(p, [0, 3, 4]) == pytest.approx(program.least(p))
    assert not theory.is_consistent("l2", p, k)


def test_corollary_3_2_misses_a_consistent_point():
    p, k = np.array([0.3, 0.3, 0.3, 0.05, 0.05]), 3
    program = Program("l3", 5, k)

    assert not p[k] > 1 / (k + 1)  # The printed test.
    assert all(program.least_choosing(p, s) > program.least(p) + 1e-3 for s in oracles.subsets(range(5), [k])[1:])
    assert theory.is_consistent("l3", p, k)


def test_printed_l3_is_wrong_for_an_unlisted_label():
    scores, k = np.eye(5)[0], 3
    printed = 1 * (1 + 1) / k  # |Q_1|·(1 + 1)/k.

    assert oracles.losses("l3", scores, k)[4] == pytest.approx(printed + 2 / 3)
    assert theory.discrete_loss("l3", scores, k)[4] == pytest.approx(4 / 3)


def test_appendix_c5_misprints_the_height_of_l4s_minimiser():
    p, k = np.array([0.6, 0.1, 0.1, 0.1, 0.1]), 3
    printed = np.eye(5)[0] * (k + 1) / k

    assert Program("l4", 5, k).least(p) == pytest.approx(8 / 15)
    assert oracles.losses("l4", printed, k) @ p == pytest.approx(26 / 45)
    assert theory.minimiser("l4", p, k).tolist() == [1, 0, 0, 0, 0]
