import pytest
import torch
from torch.testing import assert_close

from topk_train.kernels.rows import RowGradient, descend


@pytest.mark.parametrize("adagrad", [False, True])
@pytest.mark.parametrize("with_dense", [False, True])
def test_update_matches_dense_algebra_and_spares_other_rows(adagrad, with_dense, kernels):
    torch.manual_seed(0)
    weight, squares, basis = torch.randn(90, 5).double(), torch.rand(90).double(), torch.randn(7, 5).double()
    ids, sources, coefs = torch.randint(60, (200,)), torch.randint(7, (200,)), torch.randn(200).double()
    dense = torch.randn(90, 5).double() * (torch.arange(90) < 70)[:, None] if with_dense else None
    halves = [
        RowGradient(ids[:80], sources[:80], coefs[:80], basis, dense),
        RowGradient(ids[80:], sources[80:], coefs[80:], basis),
    ]

    gradient = 2 * (
        torch.zeros_like(weight).index_add(0, ids, coefs[:, None] * basis[sources]) + (dense if with_dense else 0)
    )
    expected_squares = squares + gradient.square().mean(dim=1) * adagrad
    step = gradient / expected_squares.sqrt()[:, None] if adagrad else gradient
    expected = torch.where(gradient.any(dim=1, keepdim=True), weight * (1 - 0.1 * 0.3) - 0.1 * step, weight)

    descend(weight, squares if adagrad else None, RowGradient.join(halves).scaled(2), rate=0.1, decay=0.3)
    assert_close((weight, squares), (expected, expected_squares))
