"""Finds each row's candidates, the few best scores that decide a loss, in a stream of score tiles."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from topk_train.kernels import runtime

Tile = tuple[int, Tensor]  # A tile is the id of its first label, and scores of shape (rows, labels).


class CandidateRule(NamedTuple):
    """Says which of a row's scores to keep: the best `size` at most, and with a `radius` only those over a floor.

    The floor is max(τ, best score - reach), where τ solves Σ (u - τ)₊ = radius. It can only rise as more labels are
    seen, so a dropped score is never needed again.

    Attributes:
        size: The most scores to keep.
        radius: The radius of the simplex that defines τ, or 0 for a plain top-`size` search.
        reach: How far under the best score a candidate may lie. It is used only with a `radius`.
    """

    size: int
    radius: float = 0.0
    reach: float = 0.0


class Candidates(NamedTuple):
    """Each row's kept scores, in the order of their label ids.

    Attributes:
        scores: Shape (rows, width), padded with -inf.
        ids: The label ids, of the same shape, padded with -1.
        cut: Shape (rows,). No score that was dropped for lack of room is above it. It is -inf if none was dropped.
    """

    scores: Tensor
    ids: Tensor
    cut: Tensor


def find_candidates(tiles: Iterable[Tile], keep: CandidateRule) -> Candidates:
    """Select each row's best scores from a stream of tiles. Ties go to the lowest id, and a NaN is always kept.

    Args:
        tiles: At least one (first label id, scores) pair, in order of id.
        keep: Which scores to keep. Scores under the rule's floor may be kept too, if there is room.

    >>> tiles = [(0, torch.tensor([[1.0, 5.0]])), (2, torch.tensor([[0.0, 7.0]]))]
    >>> find_candidates(tiles, CandidateRule(size=2)).ids
    tensor([[1, 3]])
    """
    finder: _CompiledFinder | _TorchFinder | None = None
    for first, tile in tiles:
        finder = finder or (_CompiledFinder if runtime.is_compiled(tile) else _TorchFinder)(tile, keep)
        if tile.shape[1]:
            finder.add(first, tile)
    assert finder is not None
    return finder.finish()


def best_first(scores: Tensor, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort each row by decreasing score, and cut or pad it to `count` columns. Equal scores keep their order."""
    if (missing := count - scores.shape[1]) > 0:
        scores = torch.nn.functional.pad(scores, (0, missing), value=-torch.inf)
        ids = torch.nn.functional.pad(ids, (0, missing), value=-1)
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    return ordered[:, :count], ids.gather(1, order[:, :count])


class _CompiledFinder:
    """Collects candidates with the numba kernel `cpu_scan.scan`, which documents the buffers."""

    def __init__(self, like: Tensor, rule: CandidateRule) -> None:
        from topk_train.kernels.cpu_scan import BLOCK_SIZE, MIN_NEW_CANDIDATES

        rows, buffer_size = len(like), 2 * rule.size + MIN_NEW_CANDIDATES + BLOCK_SIZE
        self.rule = rule
        self.scores = like.new_empty(rows, buffer_size)
        self.ids = torch.empty(rows, buffer_size, dtype=torch.int64)
        self.counts = torch.zeros(rows, 2, dtype=torch.int64)
        self.limits = like.new_full((rows, 2), -torch.inf)

    def add(self, first: int, tile: Tensor) -> None:
        size, radius, max_gap = self.rule
        state = (self.scores, self.ids, self.counts, self.limits)
        runtime.run("cpu_scan", "scan", tile.contiguous(), first, *state, size, float(radius), float(max_gap))

    def finish(self) -> Candidates:
        self.add(0, self.scores.new_empty(len(self.scores), 0))  # An empty tile asks for the final pruning.
        scores, ids = runtime.run("cpu_scan", "padded", self.scores, self.ids, self.counts[:, 0])
        return Candidates(torch.from_numpy(scores), torch.from_numpy(ids), self.limits[:, 1])


class _TorchFinder:
    """Collects the best `size` scores in plain torch. Ignoring the floor keeps shapes fixed, so a GPU never waits."""

    def __init__(self, like: Tensor, rule: CandidateRule) -> None:
        self.size = rule.size
        self.scores = like.new_full((len(like), 1), -torch.inf)
        self.ids = torch.full_like(self.scores, -1, dtype=torch.int64)
        self.cut = like.new_full((len(like),), -torch.inf)

    def add(self, first: int, tile: Tensor) -> None:
        num_held = self.scores.shape[1]
        scores = torch.cat([self.scores, tile], dim=1)
        width = scores.shape[1]
        positions = torch.arange(width, device=tile.device)
        if width <= self.size:
            positions = positions.expand_as(scores)
        else:
            # topk breaks ties arbitrarily, so the first call only finds the value at the cut. The second one has
            # distinct keys: NaNs come first, then scores above the cut, then those at it, earlier positions first.
            without_nan = scores.nan_to_num(torch.inf, torch.inf, -torch.inf)
            self.cut = without_nan.topk(self.size, dim=1, sorted=False).values.amin(dim=1)
            priority = (without_nan >= self.cut[:, None]).int() + (without_nan > self.cut[:, None]) + scores.isnan()
            keys = priority * width - positions.int()
            positions = keys.topk(self.size, dim=1, sorted=False).indices.sort(dim=1).values
        held_ids = self.ids.gather(1, positions.clamp(max=num_held - 1))
        self.ids = torch.where(positions < num_held, held_ids, positions - num_held + first)
        self.scores = scores.gather(1, positions)

    def finish(self) -> Candidates:
        return Candidates(self.scores, self.ids.masked_fill(self.scores == -torch.inf, -1), self.cut)
