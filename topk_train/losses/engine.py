"""Computes a surrogate's loss and gradient from a source of scores, on one rank or with the labels sharded."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule, Candidates
from topk_train.losses.outcome import Outcome, WideRows
from topk_train.losses.sources import ScoreSource
from topk_train.losses.surrogate import Solution, SparseSolution, Surrogate, Targets
from topk_train.losses.view import Block, ScoreView
from topk_train.parallel.ranks import ALONE, Ranks
from topk_train.parallel.tally import Tally

CAPACITY = 1024  # The most candidates kept for a row. A row that needs more takes further passes over all labels.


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


def _best_of_all_ranks(
    source: ScoreSource, rule: CandidateRule, truth: Targets, ranks: Ranks, tally: Tally | None
) -> tuple[Candidates, Tensor]:
    """Find the candidates and the true labels' scores. Those of several ranks travel in one message.

    Each rank's candidates then take `rule.size` columns, in order of rank.
    """
    own, true_scores = source.candidates(rule), source.scores_of(truth.ids)
    if ranks.size == 1:
        return own, true_scores
    padding = (0, rule.size - own.ids.shape[1])
    message = [pad(own.scores, padding, value=-torch.inf), pad(own.ids.int(), padding, value=-1), own.cut, true_scores]
    scores, ids, cuts, true_scores = (tally or ranks).gather_all(message)
    scores, ids = (part.transpose(0, 1).flatten(1) for part in (scores, ids))
    return Candidates(scores, ids.long(), cuts.amax(dim=0)), true_scores.sum(dim=0)


def _on_candidates(surrogate: Surrogate, candidates: Candidates, truth: Targets, true_scores: Tensor) -> SparseSolution:
    if runtime.is_compiled(candidates.scores) and (solved := surrogate.solve_compiled(candidates, truth, true_scores)):
        return solved
    view = ScoreView(lambda: [(candidates.scores, candidates.ids)], ALONE, torch.float64)
    loss, truth_gradient, gradient, floor = _solve(surrogate, view, truth, true_scores)
    is_labelled = (truth.ids >= 0).any(dim=1)
    coefs = torch.cat([gradient(*next(view.blocks())), truth_gradient], dim=1).where(is_labelled[:, None], 0)
    is_wide = None if floor is None else is_labelled & (candidates.cut.double() - view.peak > floor)
    return SparseSolution(loss.where(is_labelled, 0), coefs, is_wide)


def _evaluate_sparse(
    surrogate: Surrogate, source: ScoreSource, truth: Targets, ranks: Ranks, rule: CandidateRule, tally: Tally | None
) -> Outcome:
    candidates, true_scores = _best_of_all_ranks(source, rule, truth, ranks, tally)
    loss, coefs, is_wide = _on_candidates(surrogate, candidates, truth, true_scores)
    ids, all_coefs = candidates.ids, coefs if ranks.size > 1 else None
    if ranks.size > 1:
        own = slice(ranks.rank * rule.size, (ranks.rank + 1) * rule.size)
        ids, coefs = ids[:, own], torch.cat([coefs[:, own], coefs[:, ids.shape[1] :]], dim=1)
    wide_rows = unsolved = None
    if is_wide is not None and source.is_exact:
        if tally is not None and not tally.may_wait:
            unsolved = is_wide.sum()
        elif len(rows := is_wide.nonzero()[:, 0]):
            chosen = None if len(rows) == len(loss) else rows
            view = ScoreView(lambda: _all_scores(source, chosen), ranks, loss.dtype, centred=surrogate.shift_invariant)
            view.start_from_best(rule.size)
            solution = _solve(surrogate, view, Targets(truth.ids[rows], truth.weights[rows]), true_scores[rows])
            loss[rows], coefs[rows] = solution.loss, pad(solution.truth_gradient, (ids.shape[1], 0))
            wide_rows, all_coefs = WideRows(rows, view, solution), None
    ids = torch.cat([ids, truth.ids], dim=1)
    return Outcome(loss.to(source.dtype), true_scores, ids, coefs, wide_rows, unsolved, all_coefs=all_coefs)


def _evaluate_dense(
    surrogate: Surrogate, source: ScoreSource, truth: Targets, ranks: Ranks, capacity: int, tally: Tally | None
) -> Outcome:
    is_labelled, count, best = (truth.ids >= 0).any(dim=1), surrogate.warm_start, None
    if has_fixed_shapes := _has_fixed_shapes(truth, tally):
        rows, count = torch.arange(len(is_labelled), device=is_labelled.device), count and max(count, capacity)
    else:
        rows = is_labelled.nonzero()[:, 0]
    if ranks.size > 1:
        candidates, true_scores = _best_of_all_ranks(source, CandidateRule(max(1, count)), truth, ranks, tally)
        best = candidates.scores[rows], candidates.ids[rows]
    else:
        true_scores = source.scores_of(truth.ids)
    loss, coefs = torch.zeros_like(truth.weights[:, 0]), torch.zeros_like(truth.weights)
    if not len(rows):
        return Outcome(loss.to(source.dtype), true_scores, truth.ids, coefs, None)

    def read() -> Iterator[Block]:
        return _all_scores(source, None if len(rows) == len(loss) else rows)

    may_wait = tally is None or tally.may_wait
    view = ScoreView(read, ranks, source.dtype, centred=surrogate.shift_invariant, best=best, may_wait=may_wait)
    if count:
        view.start_from_best(count)
    solution = _solve(surrogate, view, Targets(truth.ids[rows], truth.weights[rows]), true_scores[rows])
    loss[rows], coefs[rows] = solution.loss, solution.truth_gradient
    wide_rows = WideRows(rows, view, solution, is_labelled if has_fixed_shapes else None)
    unsolved = None if view.is_unsolved is None else (view.is_unsolved & is_labelled[rows]).sum()
    return Outcome(loss.where(is_labelled, 0).to(source.dtype), true_scores, truth.ids, coefs, wide_rows, unsolved)


def _has_fixed_shapes(truth: Targets, tally: Tally | None) -> bool:
    """A training step on a device keeps them even when it may wait, so that waiting never changes a result's bits."""
    return tally is not None and not truth.ids.is_cpu


def evaluate(
    surrogate: Surrogate,
    source: ScoreSource,
    truth: Targets,
    ranks: Ranks = ALONE,
    capacity: int = CAPACITY,
    *,
    tally: Tally | None = None,
) -> Outcome:
    """Compute each row's loss and its gradient with respect to the scores, without autograd.

    A sparse surrogate is solved on each row's candidates. The rows whose candidates did not fit in `capacity`, and all
    rows of a dense surrogate, are solved on all their scores, a tile at a time. The result is exact if the source is.

    Args:
        surrogate: The loss.
        source: The scores of this rank's labels.
        truth: Each row's true labels.
        ranks: The processes that share the labels. All must call this together, with the same rows.
        capacity: The most candidates to keep for a row, on each rank.
        tally: That of a training step. If it forbids waiting, the caller must check `Outcome.unsolved`.
    """
    if (rule := surrogate.keep(capacity)) is None:
        outcome = _evaluate_dense(surrogate, source, truth, ranks, capacity, tally)
    else:
        outcome = _evaluate_sparse(surrogate, source, truth, ranks, rule, tally)
    outcome.has_fixed_shapes = _has_fixed_shapes(truth, tally)
    return outcome
