import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.losses.reference import SURROGATES, random_target, row_losses, value_and_gradients
from topk_train import linear_lk_loss, linear_topk, lk_loss
from topk_train.losses import linear_surrogate_loss, sources, surrogate_loss


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sources, "CPU_TILE_SCORES", 2000)


@pytest.mark.parametrize("name", SURROGATES)
@pytest.mark.parametrize("sparse", [False, True])
def test_fused_matches_the_plain_formula_also_past_the_buffer(name, sparse, kernels):
    generator = torch.Generator().manual_seed(0)
    # The smallest rows are so flat that their support outgrows the candidate buffer.
    hidden = torch.randn(6, 5, generator=generator).double() * torch.tensor([1, 1e-4, 3, 0.01, 1e-3, 0.1])[:, None]
    weight, bias = torch.randn(1500, 5, generator=generator).double(), torch.randn(1500, generator=generator).double()
    target, tensors = random_target(6, 1500, generator), (hidden, weight, bias * 1e-4)

    def fused(h, w, b):
        return linear_surrogate_loss(SURROGATES[name], h, w, target, b, sparse, reduction="none")

    expected = value_and_gradients(lambda h, w, b: row_losses(SURROGATES[name], h @ w.T + b, target), *tensors)
    assert_close(value_and_gradients(fused, *tensors), expected, atol=1e-8, rtol=1e-9)


@pytest.mark.parametrize("name", SURROGATES)
def test_fused_breaks_ties_like_the_dense_loss(name, kernels):
    generator = torch.Generator().manual_seed(1)
    hidden = torch.randint(-1, 2, (16, 3), generator=generator).double()
    hidden[0] = 0
    weight = torch.randint(-1, 2, (2500, 3), generator=generator).double()
    weight[[700, 2100]] = 4.0
    target, surrogate = random_target(16, 2500, generator), SURROGATES[name]
    fused = value_and_gradients(
        lambda h, w: linear_surrogate_loss(surrogate, h, w, target, reduction="none"), hidden, weight
    )
    assert_close(
        fused, value_and_gradients(lambda h, w: surrogate_loss(surrogate, h @ w.T, target, "none"), hidden, weight)
    )


def test_a_tie_for_the_largest_score_goes_to_the_lowest_id(kernels):
    scores = torch.tensor([[0.0, 9, 0, 9, 0]], requires_grad=True)
    lk_loss(scores, torch.tensor([4]), k=2).backward()
    assert scores.grad.tolist() == [[0, 1, 0, 0, -1]]


def test_sparse_gradient_holds_the_support_alone():
    generator = torch.Generator().manual_seed(2)
    hidden, weight = torch.randn(4, 8, generator=generator), torch.randn(5000, 8, generator=generator).requires_grad_()
    linear_lk_loss(hidden, weight, torch.arange(4), sparse_grad=True).backward()
    scores = (hidden @ weight.T).detach().requires_grad_()
    lk_loss(scores, torch.arange(4)).backward()
    assert weight.grad.coalesce().indices()[0].tolist() == scores.grad.any(dim=0).nonzero()[:, 0].tolist()


def test_no_tensor_has_the_size_of_batch_by_labels(kernels):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(16, 2), torch.randn(12_000, 2, requires_grad=True)
    hidden[3] = 0
    with Largest() as largest:
        linear_lk_loss(hidden, weight, torch.arange(16)).backward()
        linear_topk(hidden, weight)
    assert 0 < largest.size < 16 * 12_000 / 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_factors_are_multiplied_in_float32(dtype):
    generator = torch.Generator().manual_seed(3)
    hidden, weight = (
        torch.randn(4, 8, generator=generator).to(dtype),
        torch.randn(900, 8, generator=generator).to(dtype),
    )
    target = torch.arange(4)
    expected = value_and_gradients(
        lambda h, w: lk_loss(h.float() @ w.float().T, target, reduction="none"), hidden, weight
    )
    assert_close(
        value_and_gradients(lambda h, w: linear_lk_loss(h, w, target, reduction="none"), hidden, weight), expected
    )


@pytest.mark.parametrize("k", [1, 7, 900])
def test_topk_is_a_stable_sort(k, kernels):
    generator = torch.Generator().manual_seed(k)
    hidden, weight = (
        torch.randint(-2, 3, (9, 4), generator=generator),
        torch.randint(-2, 3, (900, 4), generator=generator),
    )
    bias = torch.randint(2, (900,), generator=generator).float()
    scores, ids = (hidden @ weight.T + bias).sort(dim=1, descending=True, stable=True)
    assert_close(linear_topk(hidden.float(), weight.float(), k, bias), (scores[:, :k], ids[:, :k]))


def test_topk_skips_masked_labels_and_refuses_nan(kernels):
    bias = torch.tensor([-torch.inf, 0, -torch.inf])
    assert linear_topk(torch.ones(1, 3), torch.eye(3), 2, bias)[1].tolist() == [[1, -1]]
    with pytest.raises(ValueError, match="row 1 has a NaN"):
        linear_topk(torch.tensor([[1, 0, 0], [torch.nan, 0, 0]]), torch.eye(3), 2)
