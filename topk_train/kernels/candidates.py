"""Finds each row's candidates in a stream of score tiles."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from topk_train.kernels import runtime

Tile = tuple[int, Tensor]  # The id of its first label, and (rows, labels) scores.


class CandidateRule(NamedTuple):
    """At most the best `size` scores; with a `radius`, only those over max(τ, best - reach).

    τ solves Σ (u - τ)₊ = radius. It only rises as labels are added, so a dropped score is never needed again.
    """

    size: int
    radius: float = 0.0
    reach: float = 0.0


class Candidates(NamedTuple):
    """Each row's kept scores in the order of their ids; unused places hold -inf and id -1."""

    scores: Tensor
    ids: Tensor
    cut: Tensor  # No score that was dropped for lack of room is above this; -inf if none was.


def find_candidates(tiles: Iterable[Tile], keep: CandidateRule) -> Candidates:
    """Tiles come in order of id, at least one; ties go to the lowest id. A NaN is always kept."""
    finder: _CompiledFinder | _TorchFinder | None = None
    for first, tile in tiles:
        finder = finder or (_CompiledFinder if runtime.is_compiled(tile) else _TorchFinder)(tile, keep)
        if tile.shape[1]:
            finder.add(first, tile)
    assert finder is not None
    return finder.finish()


def best_first(scores: Tensor, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Exactly `count` columns in decreasing order of score, equal scores in their given order."""
    if (missing := count - scores.shape[1]) > 0:
        scores = torch.nn.functional.pad(scores, (0, missing), value=-torch.inf)
        ids = torch.nn.functional.pad(ids, (0, missing), value=-1)
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    return ordered[:, :count], ids.gather(1, order[:, :count])


class _CompiledFinder:
    def __init__(self, like: Tensor, keep: CandidateRule) -> None:
        from topk_train.kernels.cpu_scan import BLOCK, SLACK

        rows, room = len(like), 2 * keep.size + SLACK + BLOCK
        self.keep = keep
        self.scores = like.new_empty(rows, room)
        self.ids = torch.empty(rows, room, dtype=torch.int64)
        self.counts = torch.zeros(rows, 2, dtype=torch.int64)
        self.limits = like.new_full((rows, 2), -torch.inf)

    def add(self, first: int, tile: Tensor) -> None:
        count, radius, reach = self.keep
        state = (self.scores, self.ids, self.counts, self.limits)
        runtime.run("cpu_scan", "scan", tile.contiguous(), first, *state, count, float(radius), float(reach))

    def finish(self) -> Candidates:
        self.add(0, self.scores.new_empty(len(self.scores), 0))
        width = int(self.counts.numpy()[:, 0].max(initial=1))
        return Candidates(self.scores[:, :width], self.ids[:, :width], self.limits[:, 1])


class _TorchFinder:
    """Keeps the best `count` regardless of the floor: fixed shapes, and no wait for the device."""

    def __init__(self, like: Tensor, keep: CandidateRule) -> None:
        self.count = keep.size
        self.scores = like.new_full((len(like), 1), -torch.inf)
        self.ids = torch.full_like(self.scores, -1, dtype=torch.int64)
        self.cut = like.new_full((len(like),), -torch.inf)

    def add(self, first: int, tile: Tensor) -> None:
        held = self.scores.shape[1]
        scores = torch.cat([self.scores, tile], dim=1)
        width = scores.shape[1]
        places = torch.arange(width, device=tile.device)
        if width <= self.count:
            places = places.expand_as(scores)
        else:
            # topk breaks ties as it likes, so use it for the cut alone, and then rank by (side of the cut, place).
            ranked = scores.nan_to_num(torch.inf, torch.inf, -torch.inf)
            self.cut = ranked.topk(self.count, dim=1, sorted=False).values.amin(dim=1)
            side = (ranked >= self.cut[:, None]).int() + (ranked > self.cut[:, None]) + scores.isnan()
            places = (side * width - places.int()).topk(self.count, dim=1, sorted=False).indices.sort(dim=1).values
        self.ids = torch.where(places < held, self.ids.gather(1, places.clamp(max=held - 1)), places - held + first)
        self.scores = scores.gather(1, places)

    def finish(self) -> Candidates:
        return Candidates(self.scores, self.ids.masked_fill(self.scores == -torch.inf, -1), self.cut)
