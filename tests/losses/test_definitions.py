import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.losses.reference import SURROGATES, K, random_target, row_losses, value_and_gradients
from topk_train import losses
from topk_train.losses import surrogate_loss

every_loss = pytest.mark.parametrize("name", SURROGATES)


def unreduced(name, target):
    return lambda scores: surrogate_loss(SURROGATES[name], scores, target, "none")


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (losses.lk_loss, {}, 0.75),
        (losses.lk_loss, {"smoothing": 1.0}, 1.125),
        (losses.lk_loss, {"smoothing": 1.0, "smoother": "entropy"}, 2.205472),
        (losses.lk_loss, {"rank_weights": [0.5, 0.5]}, 0.875),
        (losses.l2_hinge_loss, {}, 1.4),
        (losses.l3_hinge_loss, {}, 1.4),
        (losses.l4_hinge_loss, {}, 1.4),
    ],
)
def test_worked_example(function, options, expected):
    loss = function(torch.tensor([[1, 0.8, 0.7, 0.5, -1]]), torch.tensor([3]), k=2, **options)
    assert loss.item() == pytest.approx(expected, abs=1e-6)


def solve_definition(surrogate, u, y):
    """The loss as a linear or convex program: eq. 10 for the Lk family, a best weighting of rivals for the hinges."""
    p, one_hot = cp.Variable(len(u), nonneg=True), np.eye(len(u))[y]
    if surrogate.name in ("l2", "l3", "l4"):
        mass = cp.Variable(nonneg=True)
        limits = [mass <= 1, cp.sum(p) == mass, p <= (1 if surrogate.name == "l3" else mass) / K]
        limits += [p[y] == 0] * (surrogate.name == "l4")
        return cp.Problem(cp.Maximize(p @ (1 + u - one_hot - u[y])), limits).solve()
    weights = getattr(surrogate, "rank_weights", None) or np.eye(K)[-1]
    gain = p @ u + 1 - sum(weight * cp.sum_largest(p, j) for j, weight in enumerate(weights, 1) if weight)
    if surrogate.name == "lk_smooth":
        gain += surrogate.smoothing * cp.sum(cp.entr(p))
    if surrogate.name == "lk_sparse":
        gain += surrogate.smoothing * (1 - cp.sum_squares(p)) / 2
    return cp.Problem(cp.Maximize(gain), [cp.sum(p) == 1]).solve(cp.CLARABEL) - u[y]


@pytest.mark.parametrize("name", list(SURROGATES)[:7])
def test_value_is_that_of_the_convex_program(name):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(12, 7, generator=generator).double() * torch.tensor([0.1, 1, 5]).repeat(4)[:, None]
    scores = torch.cat([spread, torch.randint(4, (12, 7), generator=generator) / 2, torch.zeros(1, 7)])
    target = torch.randint(7, (len(scores),), generator=generator)
    expected = [solve_definition(SURROGATES[name], u.numpy(), int(y)) for u, y in zip(scores, target, strict=True)]
    np.testing.assert_allclose(unreduced(name, target)(scores), expected, atol=2e-5)


@every_loss
@pytest.mark.parametrize(("labels", "scale"), [(4, 1.0), (9, 0.1), (150, 1.0), (40, 10.0)])
def test_value_and_gradient_match_the_plain_formula(name, labels, scale, kernels):
    generator = torch.Generator().manual_seed(labels)
    scores = torch.randn(12, labels, generator=generator).double() * scale
    target = random_target(12, labels, generator)
    expected = value_and_gradients(lambda u: row_losses(SURROGATES[name], u, target), scores)
    assert_close(value_and_gradients(unreduced(name, target), scores), expected, atol=1e-9, rtol=1e-9)


@every_loss
def test_gradcheck(name):
    scores = torch.randn(3, 6, generator=torch.Generator().manual_seed(1)).double().requires_grad_()
    assert torch.autograd.gradcheck(unreduced(name, torch.tensor([0, 5, 2])), scores)


@every_loss
def test_gradient_at_ties_is_a_subgradient(name, kernels):
    generator = torch.Generator().manual_seed(2)
    scores = torch.randint(4, (300, 7), generator=generator).double() / 2
    loss = unreduced(name, torch.randint(7, (300,), generator=generator))
    (gradient,) = torch.autograd.grad(loss(scores.requires_grad_()).sum(), scores)
    for _ in range(20):
        step = torch.randn(300, 7, generator=generator).double() / 10
        assert (loss(scores + step) >= loss(scores) + (gradient * step).sum(dim=1) - 1e-12).all()


@every_loss
def test_masked_labels_are_removed_down_to_the_last(name, kernels):
    scores = torch.randn(7, 7, generator=torch.Generator().manual_seed(3)).double() / 2
    scores = scores.masked_fill(torch.ones(7, 7).triu(1).bool(), -torch.inf)
    target = torch.arange(7) // 2
    expected = value_and_gradients(lambda u: row_losses(SURROGATES[name], u, target), scores)
    assert_close(value_and_gradients(unreduced(name, target), scores), expected, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("name", list(SURROGATES)[:8])
@pytest.mark.parametrize(("dtype", "shift"), [(torch.bfloat16, 512), (torch.float16, 6e4), (torch.float32, -1e30)])
def test_equal_extreme_scores_give_the_loss_at_zero(name, dtype, shift, kernels):
    loss = unreduced(name, torch.tensor([1]))
    value, gradient = value_and_gradients(loss, torch.full((1, 3000), shift, dtype=dtype))
    expected_value, expected_gradient = value_and_gradients(loss, torch.zeros(1, 3000).double())
    assert_close(value, expected_value.float())
    assert_close(gradient, expected_gradient.to(dtype))


def test_millions_of_equal_scores_stay_exact():
    scores = torch.full((1, 3_000_000), 20.0, requires_grad=True)
    loss = losses.lk_loss(scores, torch.tensor([0]), k=5)
    loss.backward()
    assert loss.item() == pytest.approx(1 - 5 / 3e6, abs=1e-7)
    assert_close(scores.grad[0, 1:], torch.full((2_999_999,), 1 / 3e6), rtol=1e-6, atol=0)


@every_loss
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_score_that_is_not_finite_shows_in_its_row_alone(name, bad, kernels):
    scores = torch.randn(2, 200, generator=torch.Generator().manual_seed(4))
    scores[1, 150] = bad
    assert unreduced(name, torch.tensor([0, 0]))(scores).isfinite().tolist() == [True, False]


@pytest.mark.parametrize("k", [1, 6])
def test_lk_bounds_its_smoothed_forms_at_the_smallest_and_largest_k(k):
    scores, target = torch.randn(50, 7, generator=torch.Generator().manual_seed(5)).double(), torch.zeros(50).long()
    plain = losses.lk_loss(scores, target, k, reduction="none")
    assert_close(plain, row_losses(losses.Lk(k), scores, target))
    for smoother, most in (("quadratic", 0.5), ("entropy", np.log(7))):
        gap = losses.lk_loss(scores, target, k, 0.01, smoother, "none") - plain
        assert gap.min() > -1e-12 and gap.max() <= 0.01 * most
