"""The interface through which a loss reads a batch's scores: maxima, sums and counts for each row.

With it, one formula serves a dense matrix, a buffer of candidates, a stream of tiles and labels sharded over ranks.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from topk_train.kernels.candidates import CandidateRule, best_first, find_candidates
from topk_train.parallel.ranks import ALONE, Ranks

# A block is (rows, labels) scores with their label ids.
# Among equal scores, ids increase along a row and from block to block.
Block = tuple[Tensor, Tensor]
SORTED_WIDTH = 128  # The best scores of a block this narrow are found by sorting it.


class ScoreView:
    """A batch's scores, centred by subtracting each row's maximum, `peak`.

    Centring keeps rounding from emptying a set such as {u > max - 1} when the scores are large.

    Args:
        read: Returns this rank's blocks of scores. It is called once for each pass over them.
        ranks: The processes that hold the other labels. All must call each method together.
        dtype: The dtype of the centred scores.
        centred: With False, `peak` is 0 and the scores stay as they are.
        best: Each row's best raw scores on all ranks, in order of id, if they are known. It saves passes and messages.
        may_wait: With False, thresholds are solved on `subset` alone, and `is_unsolved` marks where that is too little.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Block]],
        ranks: Ranks,
        dtype: torch.dtype,
        *,
        centred: bool = True,
        best: Block | None = None,
        may_wait: bool = True,
    ) -> None:
        self.ranks = ranks
        self.dtype = dtype
        self.subset: ScoreView | None = None  # `start_from_best` puts the best few scores here.
        self.may_wait = may_wait
        self.is_unsolved: Tensor | None = None
        self._read, self._best = read, best
        self._single_block: Block | None = None
        peaks = []
        for block in read() if best is None else [best]:
            scores = block[0]
            peaks.append(scores.amax(dim=1) if scores.shape[1] else scores.new_full((len(scores),), -torch.inf))
        peak = reduce(torch.maximum, peaks).to(dtype)
        peak = ranks.max(peak) if best is None else peak
        self.peak = peak.masked_fill(peak == -torch.inf, 0) if centred else torch.zeros_like(peak)
        if len(peaks) == 1 and best is None:
            self._single_block = (self.centre(block[0]), block[1])

    @property
    def stored_scores(self) -> Tensor | None:
        """All centred scores, if they are in one tensor on this rank."""
        return self._single_block[0] if self._single_block is not None and self.ranks.size == 1 else None

    def centre(self, scores: Tensor) -> Tensor:
        """Subtract each row's `peak` from raw scores of shape (rows, any)."""
        return scores.to(self.dtype) - self.peak[:, None]

    def blocks(self) -> Iterator[Block]:
        """Yield this rank's centred scores with their ids, a block at a time."""
        if self._single_block is not None:
            yield self._single_block
        else:
            yield from ((self.centre(scores), ids) for scores, ids in self._read())

    def total(self, per_row: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum `per_row(scores)` over all blocks and ranks, in float64. `per_row` reduces a block's label axis."""
        return self.ranks.sum(reduce(torch.add, (per_row(scores).double() for scores, _ in self.blocks())))

    def tail(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum and the count of each row's scores above its `level`. All three have shape (rows,)."""

        def per_row(scores: Tensor) -> Tensor:
            above = scores > level.to(self.dtype)[:, None]
            return torch.stack([scores.where(above, 0).sum(dim=1), above.sum(dim=1, dtype=self.dtype)])

        sums = self.total(per_row)
        return sums[0], sums[1]

    def start_from_best(self, count: int) -> None:
        """Store the best `count` scores as `subset`. Thresholds are solved on it first, which saves passes over all."""
        known = self._best
        best = self.top(count) if known is None else best_first(self.centre(known[0]), known[1], count)
        self.subset = ScoreView(lambda: [best], ALONE, torch.float64, centred=False)

    def subset_suffices(self, level: Tensor) -> bool:
        """Whether `subset` holds every score above each row's `level`. A view that may not wait assumes so."""
        assert self.subset is not None and self.subset.stored_scores is not None
        is_short = self.subset.stored_scores[:, -1] > level
        if self.may_wait:
            return not is_short.any()
        self.is_unsolved = is_short if self.is_unsolved is None else self.is_unsolved | is_short
        return True

    def top(self, count: int) -> Block:
        """Return each row's best `count` scores and their ids, best first, over all ranks.

        Both have shape (rows, count). Ties go to the lowest id, and the padding is -inf with id -1.
        """
        tops = (_block_top(scores, ids, count) for scores, ids in self.blocks())
        scores, ids = reduce(lambda a, b: _merge([a[0], b[0]], [a[1], b[1]], count), tops)
        if self.ranks.size > 1:
            # A float64 holds any id exactly, so one exchange carries both the scores and the ids.
            parts = self.ranks.gather(torch.stack([scores.double(), ids.double()]))
            scores, ids = _merge([part[0] for part in parts], [part[1].long() for part in parts], count=count)
        return scores.double(), ids


def _merge(scores: list[Tensor], ids: list[Tensor], count: int) -> Block:
    return best_first(torch.cat(scores, dim=1), torch.cat(ids, dim=1), count)


def _block_top(scores: Tensor, ids: Tensor, count: int) -> Block:
    ids = ids.expand_as(scores)
    if count == 1 and scores.shape[1]:
        best, positions = scores.max(dim=1, keepdim=True)
        return best, ids.gather(1, positions)
    if scores.shape[1] > max(2 * count, SORTED_WIDTH):
        scores, positions, _ = find_candidates([(0, scores)], CandidateRule(count))
        ids = ids.gather(1, positions.clamp(min=0)).masked_fill(positions < 0, -1)
    return best_first(scores, ids, count)
