"""A batch's scores as a surrogate sees them: through maxima, sums and counts alone.

That is what lets one formula serve a dense matrix, a buffer of candidates, a stream of tiles and a set of shards.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from topk_train.kernels.candidates import CandidateRule, best_first, find_candidates
from topk_train.parallel.ranks import ALONE, Ranks

# (rows, labels) scores and their ids. Among equal scores, ids increase along a row and from block to block.
Block = tuple[Tensor, Tensor]


class ScoreView:
    """Scores less their row's `peak`, so that rounding cannot empty a set such as {u > max - 1}."""

    def __init__(
        self, read: Callable[[], Iterable[Block]], ranks: Ranks, dtype: torch.dtype, *, centred: bool = True
    ) -> None:
        self.ranks = ranks
        self.dtype = dtype
        self.subset: ScoreView | None = None  # The best few scores: a head start for thresholds.
        self._read = read
        self._only: Block | None = None
        peaks = []
        for block in read():
            scores = block[0]
            peaks.append(scores.amax(dim=1) if scores.shape[1] else scores.new_full((len(scores),), -torch.inf))
        peak = ranks.max(reduce(torch.maximum, peaks).to(dtype))
        self.peak = peak.masked_fill(peak == -torch.inf, 0) if centred else torch.zeros_like(peak)
        if len(peaks) == 1:
            self._only = (self.centre(block[0]), block[1])

    def centre(self, scores: Tensor) -> Tensor:
        return scores.to(self.dtype) - self.peak[:, None]

    def blocks(self) -> Iterator[Block]:
        if self._only is not None:
            yield self._only
        else:
            yield from ((self.centre(scores), ids) for scores, ids in self._read())

    def total(self, per_row: Callable[[Tensor], Tensor]) -> Tensor:
        """Add up, over blocks and ranks and in float64, a function from a block's scores to sums per row."""
        return self.ranks.sum(reduce(torch.add, (per_row(scores).double() for scores, _ in self.blocks())))

    def tail(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """The sum and the count of each row's scores above its level."""

        def per_row(scores: Tensor) -> Tensor:
            above = scores > level.to(self.dtype)[:, None]
            return torch.stack([scores.where(above, 0).sum(dim=1), above.sum(dim=1, dtype=self.dtype)])

        sums = self.total(per_row)
        return sums[0], sums[1]

    def start_from_best(self, count: int) -> None:
        """Spend one pass on finding a `subset`, which spares thresholds most of theirs."""
        best = self.top(count)
        self.subset = ScoreView(lambda: [best], ALONE, torch.float64, centred=False)

    def top(self, count: int) -> Block:
        """The best `count` scores in order, with their ids; ties go to the lowest id; the padding is -inf."""
        tops = (_block_top(scores, ids, count) for scores, ids in self.blocks())
        scores, ids = reduce(lambda a, b: _merge([a[0], b[0]], [a[1], b[1]], count), tops)
        if self.ranks.size > 1:
            # One exchange for both: a float64 holds any id exactly.
            parts = self.ranks.gather(torch.stack([scores.double(), ids.double()]))
            scores, ids = _merge([part[0] for part in parts], [part[1].long() for part in parts], count=count)
        return scores.double(), ids


def _merge(scores: list[Tensor], ids: list[Tensor], count: int) -> Block:
    return best_first(torch.cat(scores, dim=1), torch.cat(ids, dim=1), count)


def _block_top(scores: Tensor, ids: Tensor, count: int) -> Block:
    ids = ids.expand_as(scores)
    if count == 1 and scores.shape[1]:
        best, places = scores.max(dim=1, keepdim=True)
        return best, ids.gather(1, places)
    if scores.shape[1] > 2 * count:
        scores, places, _ = find_candidates([(0, scores)], CandidateRule(count))
        ids = ids.gather(1, places.clamp(min=0)).masked_fill(places < 0, -1)
    return best_first(scores, ids, count)
