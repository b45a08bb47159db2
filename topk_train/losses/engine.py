"""Computes a surrogate's loss and gradient from a source of scores, on one rank or with the labels sharded."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from topk_train.kernels.candidates import Tile
from topk_train.losses.sources import ScoreSource
from topk_train.losses.surrogate import Solution, Surrogate, Targets
from topk_train.losses.view import Block, ScoreView
from topk_train.parallel.ranks import ALONE, Ranks

CAPACITY = 1024  # The most candidates kept for a row. A row that needs more takes further passes over all labels.


@dataclass
class WideRows:
    """The rows whose gradient covers too many labels to store, so that it is recomputed a tile at a time.

    Attributes:
        rows: Their indices in the batch.
        view: All their scores.
        solution: The surrogate's solution on that view.
    """

    rows: Tensor
    view: ScoreView
    solution: Solution

    def gradient_tiles(self, upstream: Tensor) -> Iterator[Tile]:
        """Yield these rows' score gradient times `upstream`, as (first column in the source, tile) pairs."""
        start, scale = 0, upstream[self.rows][:, None]
        for scores, ids in self.view.blocks():
            yield start, self.solution.gradient(scores, ids).to(upstream.dtype).mul_(scale)
            start += scores.shape[1]


@dataclass
class Outcome:
    """Each row's loss, with its gradient with respect to the scores in sparse form.

    Attributes:
        loss: Shape (rows,); 0 for a row without true labels.
        true_scores: The scores of the true labels, shaped like `Targets.ids`.
        ids: The label ids that have a stored gradient, shape (rows, width): the candidates, and then the true labels.
        coefs: The gradient at `ids`. Where an id occurs twice in a row, its two entries add up.
        spill: The rows that have a further gradient, too wide to store; None if there are none.
    """

    loss: Tensor
    true_scores: Tensor
    ids: Tensor
    coefs: Tensor
    spill: WideRows | None

    def pairs(self, source: ScoreSource, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """List the non-zero entries of the stored gradient, times `upstream`, for the labels that `source` holds.

        Returns:
            Three flat tensors, sorted by row: the rows, the columns in the source, and the values.
        """
        rows, positions = ((self.coefs != 0) & source.holds(self.ids)).nonzero(as_tuple=True)
        flat = rows * self.ids.shape[1] + positions
        return rows, self.ids.take(flat) - source.first, self.coefs.take(flat).to(upstream.dtype) * upstream.take(rows)

    def support(self) -> Tensor:
        """Count, for each row, the labels whose scores the gradient pushes down. Shape (rows,)."""
        sizes = (self.coefs > 0).sum(dim=1)
        if self.spill is not None:
            for _, tile in self.spill.gradient_tiles(torch.ones_like(self.loss)):
                sizes[self.spill.rows] += (tile > 0).sum(dim=1)
        return sizes


def _solve(surrogate: Surrogate, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
    """Call the surrogate, with the true labels' scores centred like those of the view."""
    centred = (true_scores.double() - view.peak[:, None]).where(truth.ids >= 0, 0)
    solution = surrogate.solve(view, truth, centred)
    # A NaN or +inf among the scores must show, even where a positive part or a comparison would hide it.
    return solution._replace(loss=solution.loss + 0 * view.peak)


def _all_scores(source: ScoreSource, rows: Tensor | None) -> Iterator[Block]:
    """Yield the scores of `rows` (None for every row) for all labels, as blocks with their label ids."""
    for first, tile in source.tiles(rows):
        yield tile, torch.arange(first, first + tile.shape[1], device=tile.device)[None, :]


def evaluate(
    surrogate: Surrogate, source: ScoreSource, truth: Targets, ranks: Ranks = ALONE, capacity: int = CAPACITY
) -> Outcome:
    """Compute each row's loss and its gradient with respect to the scores, without autograd.

    A sparse surrogate is solved on each row's candidates. The rows whose candidates did not fit in `capacity`, and all
    rows of a dense surrogate, are solved on all their scores, a tile at a time. The result is exact if the source is.

    Args:
        surrogate: The loss.
        source: The scores of this rank's labels.
        truth: Each row's true labels.
        ranks: The processes that share the labels. All must call this together, with the same rows.
        capacity: The most candidates to keep for a row.
    """
    rule = surrogate.keep(capacity)
    candidates = None if rule is None else source.candidates(rule)
    true_scores = ranks.sum(source.scores_of(truth.ids))
    is_labelled = (truth.ids >= 0).any(dim=1)

    if candidates is None:
        loss, truth_gradient = torch.zeros_like(truth.weights[:, 0]), torch.zeros_like(truth.weights)
        ids, coefs, is_wide = truth.ids[:, :0], truth.weights[:, :0], is_labelled
    else:
        view = ScoreView(lambda: [(candidates.scores, candidates.ids)], ranks, torch.float64)
        loss, truth_gradient, gradient, floor = _solve(surrogate, view, truth, true_scores)
        ids, coefs, is_wide = candidates.ids, gradient(*next(view.blocks())), None
        if floor is not None and source.is_exact:
            # The candidates suffice unless a score that was dropped for lack of room may lie above the floor.
            is_wide = is_labelled & (ranks.max(candidates.cut.double()) - view.peak > floor)

    wide_rows = None
    if is_wide is not None and len(rows := is_wide.nonzero()[:, 0]):
        requested_rows = None if len(rows) == len(is_wide) else rows
        dtype = source.dtype if candidates is None else torch.float64
        view = ScoreView(lambda: _all_scores(source, requested_rows), ranks, dtype, centred=surrogate.shift_invariant)
        if rule is not None:
            view.start_from_best(rule.size)
        solution = _solve(surrogate, view, Targets(truth.ids[rows], truth.weights[rows]), true_scores[rows])
        loss[rows], truth_gradient[rows], coefs[rows] = solution.loss, solution.truth_gradient, 0
        wide_rows = WideRows(rows, view, solution)

    coefs = torch.cat([coefs, truth_gradient], dim=1).where(is_labelled[:, None], 0)
    loss = loss.where(is_labelled, 0).to(source.dtype)
    return Outcome(loss, true_scores, torch.cat([ids, truth.ids], dim=1), coefs, wide_rows)
