import pytest
import torch
from torch.testing import assert_close

from topk_train.kernels import rows, runtime
from topk_train.kernels.clusters import try_score_clusters
from topk_train.kernels.rows import RowGradient, descend, sum_rows, try_descend, try_sum_rows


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


@pytest.mark.parametrize("trial", [try_sum_rows, try_descend, try_score_clusters])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [5, 64, 77])
def test_the_cpu_kernels_pass_the_trials_of_the_gpu_kernels(trial, dtype, dim):
    assert_close(*(runtime.run_trial(trial, kind, torch.device("cpu"), dtype, dim) for kind in ("numba", "torch")))


@pytest.mark.parametrize("ids", [[], [-1, -1], [-1, 2, -1, 2, 3], [0, 1, 2, 3, 0, 1]])
@pytest.mark.parametrize("with_dense", [False, True])
def test_padding_counts_for_nothing(ids, with_dense, kernels, monkeypatch):
    monkeypatch.setattr(rows, "DENSE_BLOCK_ENTRIES", 9)
    ids, basis = torch.tensor(ids, dtype=torch.int64), torch.tensor([[1.0, 2.0, 4.0]])
    dense = torch.tensor([0.0, 0.0, 0.0, 8.0])[:, None] * basis if with_dense else None
    gradient = RowGradient(ids, torch.zeros_like(ids), torch.ones(len(ids)), basis, dense)
    expected = torch.bincount(ids[ids >= 0], minlength=4)[:, None] * basis + (dense if with_dense else 0)
    touched = expected.any(dim=1)
    assert_close(gradient.to_dense(4), expected)
    assert_close(gradient.rows(), (touched.nonzero()[:, 0], expected[touched]))
    assert_close(gradient.squared_norm(4), expected.double().square().sum())
    weight = torch.ones(4, 3)
    descend(weight, None, gradient, rate=1.0, decay=0.5)
    assert_close(weight, torch.where(touched[:, None], 0.5 - expected, 1))
    assert_close(
        sum_rows(torch.eye(4), ids, gradient.coefs, torch.tensor([0, len(ids)]))[0],
        torch.bincount(ids[ids >= 0], minlength=4).float(),
    )
