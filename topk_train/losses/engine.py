"""Evaluates any surrogate on any source of scores, on one rank or on several that share the labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from topk_train.kernels.candidates import Tile
from topk_train.losses.sources import ScoreSource
from topk_train.losses.surrogate import Solution, Surrogate, Targets
from topk_train.losses.view import Block, ScoreView
from topk_train.parallel.ranks import ALONE, Ranks

CAPACITY = 1024  # Candidates a row. A row that needs more takes further passes over the labels.


@dataclass
class WideRows:
    """The rows whose gradient is too wide to store, and is recomputed a tile at a time."""

    rows: Tensor
    view: ScoreView
    solution: Solution

    def gradient_tiles(self, upstream: Tensor) -> Iterator[Tile]:
        """Tiles of the rows' gradient, placed from the source's first label."""
        start, scale = 0, upstream[self.rows][:, None]
        for scores, ids in self.view.blocks():
            yield start, self.solution.gradient(scores, ids).to(upstream.dtype).mul_(scale)
            start += scores.shape[1]


@dataclass
class Outcome:
    """A loss per row, and its gradient on this source's labels: `coefs` at `ids`, plus any spill."""

    loss: Tensor
    true_scores: Tensor
    ids: Tensor
    coefs: Tensor
    spill: WideRows | None

    def pairs(self, source: ScoreSource, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The non-zero entries of the stored gradient, in order of row: rows, the source's columns, values."""
        rows, places = ((self.coefs != 0) & source.holds(self.ids)).nonzero(as_tuple=True)
        flat = rows * self.ids.shape[1] + places
        return rows, self.ids.take(flat) - source.first, self.coefs.take(flat).to(upstream.dtype) * upstream.take(rows)

    def support(self) -> Tensor:
        """Per row, the labels of this source that the gradient pushes down."""
        sizes = (self.coefs > 0).sum(dim=1)
        if self.spill is not None:
            for _, tile in self.spill.gradient_tiles(torch.ones_like(self.loss)):
                sizes[self.spill.rows] += (tile > 0).sum(dim=1)
        return sizes


def _solve(surrogate: Surrogate, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
    centred = (true_scores.double() - view.peak[:, None]).where(truth.ids >= 0, 0)
    solution = surrogate.solve(view, truth, centred)
    # A NaN or +inf among the scores must show, even where a positive part or a comparison would hide it.
    return solution._replace(loss=solution.loss + 0 * view.peak)


def _stream(source: ScoreSource, rows: Tensor | None) -> Iterator[Block]:
    for first, tile in source.tiles(rows):
        yield tile, torch.arange(first, first + tile.shape[1], device=tile.device)[None, :]


def evaluate(
    surrogate: Surrogate, source: ScoreSource, truth: Targets, ranks: Ranks = ALONE, capacity: int = CAPACITY
) -> Outcome:
    """Solve on candidates where the surrogate allows it, and on all scores for the rows where they fall short."""
    keep = surrogate.keep(capacity)
    found = None if keep is None else source.candidates(keep)
    true_scores = ranks.sum(source.scores_of(truth.ids))
    is_labelled = (truth.ids >= 0).any(dim=1)

    if found is None:
        loss, truth_gradient = torch.zeros_like(truth.weights[:, 0]), torch.zeros_like(truth.weights)
        ids, coefs, spills = truth.ids[:, :0], truth.weights[:, :0], is_labelled
    else:
        view = ScoreView(lambda: [(found.scores, found.ids)], ranks, torch.float64)
        loss, truth_gradient, gradient, floor = _solve(surrogate, view, truth, true_scores)
        ids, coefs, spills = found.ids, gradient(*next(view.blocks())), None
        if floor is not None and source.is_exact:
            # The certificate: nothing that was cut for lack of room lies above the floor.
            spills = is_labelled & (ranks.max(found.cut.double()) - view.peak > floor)

    spill = None
    if spills is not None and len(rows := spills.nonzero()[:, 0]):
        picked = None if len(rows) == len(spills) else rows
        dtype = source.dtype if found is None else torch.float64
        view = ScoreView(lambda: _stream(source, picked), ranks, dtype, centred=surrogate.shift_invariant)
        if keep is not None:
            view.start_from_best(keep.size)
        solution = _solve(surrogate, view, Targets(truth.ids[rows], truth.weights[rows]), true_scores[rows])
        loss[rows], truth_gradient[rows], coefs[rows] = solution.loss, solution.truth_gradient, 0
        spill = WideRows(rows, view, solution)

    coefs = torch.cat([coefs, truth_gradient], dim=1).where(is_labelled[:, None], 0)
    loss = loss.where(is_labelled, 0).to(source.dtype)
    return Outcome(loss, true_scores, torch.cat([ids, truth.ids], dim=1), coefs, spill)
