"""Where scores come from: a matrix, or a product that is computed a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

from topk_train.kernels.candidates import CandidateRule, Candidates, Tile, find_candidates

CPU_TILE_SCORES = 2**20  # Stays in the last-level cache between the product and the scan.
GPU_TILE_SCORES = 2**24


def working_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


class ScoreSource(ABC):
    """The scores of some rows for the labels `first` … `first + width - 1`."""

    dtype: torch.dtype
    first = 0
    width: int
    is_exact = True  # If not, `candidates` is all that a loss gets to see.

    @abstractmethod
    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        """At least one tile, of all rows or of the given ones. A tile is valid until the next is asked for."""

    @abstractmethod
    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor: ...

    def candidates(self, keep: CandidateRule) -> Candidates:
        return find_candidates(self.tiles(), keep._replace(size=min(keep.size, self.width + 1)))

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.first) & (ids < self.first + self.width)

    def scores_of(self, ids: Tensor) -> Tensor:
        """The scores of (rows, any) label ids; 0 for an id that lies elsewhere."""
        scores = torch.zeros_like(ids, dtype=self.dtype)
        rows, places = self.holds(ids).nonzero(as_tuple=True)
        return scores.index_put_((rows, places), self._scores_at(rows, ids[rows, places] - self.first))


class MatrixSource(ScoreSource):
    def __init__(self, scores: Tensor) -> None:
        self.dtype = working_dtype(scores)
        self.scores = scores.to(self.dtype)
        self.width = scores.shape[1]

    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        yield 0, self.scores if rows is None else self.scores[rows]

    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.scores[rows, columns]


class LinearSource(ScoreSource):
    """hidden · weightᵀ + bias. `tile_scores` bounds the size of a tile; math.inf builds all scores at once."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        first: int = 0,
        tile_scores: float | None = None,
    ) -> None:
        self.dtype = working_dtype(hidden, weight)
        self.hidden = hidden.detach().to(self.dtype).contiguous()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.first, self.width = first, len(weight)
        self.tile_scores = tile_scores or (CPU_TILE_SCORES if hidden.is_cpu else GPU_TILE_SCORES)
        self._whole: Tensor | None = None

    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        if self._whole is not None:
            yield self.first, self._whole if rows is None else self._whole[rows]
            return
        hidden = self.hidden if rows is None else self.hidden[rows]
        # A half-precision table is widened a tile at a time, so its tiles are bounded too.
        height = max(1, len(hidden), 0 if self.weight.dtype == self.dtype else hidden.shape[1])
        step = max(1, int(min(self.width, max(64, self.tile_scores / height))))
        buffer = hidden.new_empty(len(hidden) * step)
        for start in range(0, max(1, self.width), step):
            weight = self.weight[start : start + step].to(self.dtype)
            tile = torch.mm(hidden, weight.T, out=buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight)))
            if self.bias is not None:
                tile += self.bias[start : start + step]
            if rows is None and step >= self.width:
                self._whole = tile
            yield self.first + start, tile

    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        if self._whole is not None:
            return self._whole[rows, columns]
        # Soft targets can be as wide as the label set, so gather a bounded number of vectors at a time.
        step = max(1, CPU_TILE_SCORES // self.hidden.shape[1])
        parts = [
            embedding(some_rows, self.hidden).mul_(embedding(labels, self.weight)).sum(dim=1)
            for some_rows, labels in zip(rows.split(step), columns.split(step), strict=True)
        ]
        return torch.cat(parts) if self.bias is None else torch.cat(parts) + self.bias[columns].to(self.dtype)
