"""Thresholds of projections onto simplices, by Michelot's iteration: sums and counts, and no sort."""

from collections.abc import Callable

import torch
from torch import Tensor

from topk_train.losses.view import ScoreView


def _raise_level(view: ScoreView, level: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """From a lower bound, repeat level ← solve(sum, count of the scores above it) until no row moves."""
    if view.subset is not None:
        level = _raise_level(view.subset, level, solve)
    while True:
        raised = solve(*view.tail(level))
        moved = raised > level
        if not moved.any():
            return level
        level = torch.where(moved, raised, level)


def simplex_threshold(view: ScoreView, radius: float, at_least: Tensor | float | None = None) -> Tensor:
    """The τ with Σ (u - τ)₊ = radius, or `at_least` where that is larger."""
    start = torch.full_like(view.peak, -radius, dtype=torch.float64)
    start = start if at_least is None else torch.maximum(start, torch.as_tensor(at_least).to(start))
    return _raise_level(view, start, lambda total, count: (total - radius) / count)


def capped_threshold(view: ScoreView, k: int) -> Tensor:
    """A t with Σ clip(u - t, 0, 1) = k, or -inf for a row with fewer than k labels.

    The sum is the least, over j < k, of j + Σ (u - t)₊ without the best j scores. So each step solves all k
    of those equations on the scores above t, and takes the least root.
    """
    best = (view.subset or view).top(k)[0]
    capped = torch.arange(k, dtype=best.dtype, device=best.device)
    excess = torch.nn.functional.pad(best[:, :-1].cumsum(dim=1), (1, 0)) + (k - capped)

    def solve(total: Tensor, count: Tensor) -> Tensor:
        roots = (total[:, None] - excess) / (count[:, None] - capped)
        return roots.amin(dim=1).masked_fill(count < k, -torch.inf)

    return _raise_level(view, best[:, -1] - 1, solve)
