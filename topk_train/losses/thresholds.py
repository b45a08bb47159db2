"""Finds the thresholds of projections onto simplices by Michelot's iteration, which needs no sort."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from topk_train.losses.view import ScoreView

EQUATIONS_AT_ONCE = 8  # `capped_threshold` has k equations, and this bounds its memory.


def _iterate_threshold(view: ScoreView, level: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Starting from a lower bound, repeat level = solve(sum, count of the scores above level) until no row rises.

    `solve` gets, and returns, tensors of shape (rows, any).
    """
    if view.subset is not None:
        level = _iterate_threshold(view.subset, level, solve)
        if view.subset_suffices(level):
            return level
    elif (scores := view.stored_scores) is not None and not scores.is_cpu:
        # Each round would wait for the device. The rounds end at the largest solution for any number of best scores.
        scores = scores.sort(dim=1, descending=True).values.double()
        counts = torch.ones_like(scores).cumsum(dim=1)
        return torch.maximum(level, solve(scores.cumsum(dim=1), counts).where(scores > -torch.inf, -torch.inf).amax(1))
    while True:
        total, count = view.tail(level)
        raised = solve(total[:, None], count[:, None])[:, 0]
        moved = raised > level
        if not moved.any():
            return level
        level = torch.where(moved, raised, level)


def simplex_threshold(view: ScoreView, radius: float, at_least: Tensor | float | None = None) -> Tensor:
    """Find each row's τ with Σ (u - τ)₊ = radius, or return `at_least` where that is larger. Shape (rows,)."""
    # The best centred score is 0, so τ is at least -radius.
    start = torch.full_like(view.peak, -radius, dtype=torch.float64)
    start = start if at_least is None else start.clamp(min=at_least)
    return _iterate_threshold(view, start, lambda total, count: (total - radius) / count)


def capped_threshold(view: ScoreView, k: int) -> Tensor:
    """Find, for each row, a t with Σ clip(u - t, 0, 1) = k. It is -inf for a row with fewer than k labels.

    The sum is the least, over j < k, of j + Σ (u - t)₊ without the best j scores. So each step solves all k
    of those equations on the scores above t, and takes the least root.
    """
    best = (view.subset or view).top(k)[0]
    num_capped = torch.arange(k, dtype=best.dtype, device=best.device)
    excess = torch.nn.functional.pad(best[:, :-1].cumsum(dim=1), (1, 0)) + (k - num_capped)

    def solve(total: Tensor, count: Tensor) -> Tensor:
        least_roots = (
            ((total[:, :, None] - some_excess[:, None]) / (count[:, :, None] - capped)).amin(dim=2)
            for some_excess, capped in zip(
                excess.split(EQUATIONS_AT_ONCE, dim=1), num_capped.split(EQUATIONS_AT_ONCE), strict=True
            )
        )
        return reduce(torch.minimum, least_roots).masked_fill(count < k, -torch.inf)

    return _iterate_threshold(view, best[:, -1] - 1, solve)
