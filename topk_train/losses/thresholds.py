"""Finds the thresholds of projections onto simplices by Michelot's iteration, which needs no sort."""

from collections.abc import Callable

import torch
from torch import Tensor

from topk_train.losses.view import ScoreView


def _iterate_threshold(view: ScoreView, level: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Starting from a lower bound, repeat level = solve(sum, count of the scores above level) until no row rises."""
    if view.subset is not None:
        level = _iterate_threshold(view.subset, level, solve)
    while True:
        raised = solve(*view.tail(level))
        moved = raised > level
        if not moved.any():
            return level
        level = torch.where(moved, raised, level)


def simplex_threshold(view: ScoreView, radius: float, at_least: Tensor | float | None = None) -> Tensor:
    """Find each row's τ with Σ (u - τ)₊ = radius, or return `at_least` where that is larger. Shape (rows,)."""
    # The best centred score is 0, so τ is at least -radius.
    start = torch.full_like(view.peak, -radius, dtype=torch.float64)
    start = start if at_least is None else torch.maximum(start, torch.as_tensor(at_least).to(start))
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
        roots = (total[:, None] - excess) / (count[:, None] - num_capped)
        return roots.amin(dim=1).masked_fill(count < k, -torch.inf)

    return _iterate_threshold(view, best[:, -1] - 1, solve)
