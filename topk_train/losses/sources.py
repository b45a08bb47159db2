"""Sources of scores for a loss: a stored matrix, or a matrix product that is computed a tile at a time.

A tile holds the scores of all rows for a run of consecutive labels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule, Candidates, Tile, find_candidates
from topk_train.kernels.matmul import chosen_products, inner_products
from topk_train.kernels.products import product_candidates

CPU_TILE_SCORES = 2**20  # A tile of this size stays in the last-level cache between the product and the scan.
GPU_TILE_SCORES = 2**24


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype that losses compute in: float64 if any of the tensors has it, and otherwise float32."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


class ScoreSource(ABC):
    """Supplies a batch's scores for the labels `first` … `first + width - 1`, which may be one rank's shard.

    A "column" is a label id minus `first`.
    """

    dtype: torch.dtype
    first = 0
    width: int
    is_exact = True  # When this is False, a loss sees the `candidates` alone and never asks for all scores.

    @abstractmethod
    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        """Yield at least one tile, for `rows` or else for all rows. The next tile may overwrite the last."""

    @abstractmethod
    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the score of each (rows[i], columns[i]) pair."""

    def candidates(self, keep: CandidateRule) -> Candidates:
        """Find each row's best scores under the rule `keep`."""
        return find_candidates(self.tiles(), keep._replace(size=min(keep.size, self.width + 1)))

    def holds(self, ids: Tensor) -> Tensor:
        """Return, for each label id, whether this source has its scores."""
        return (ids >= self.first) & (ids < self.first + self.width)

    def scores_of(self, ids: Tensor) -> Tensor:
        """Look up the scores of label `ids`, shape (rows, any). An id that this source does not hold gets 0."""
        scores = torch.zeros_like(ids, dtype=self.dtype)
        if not self.width:
            return scores
        if not ids.is_cpu:  # Picking out the ids that are held would wait for the device.
            rows = torch.arange(len(ids), device=ids.device)[:, None].expand_as(ids)
            found = self._scores_at(rows.flatten(), (ids - self.first).clamp(0, self.width - 1).flatten())
            return found.view(ids.shape).where(self.holds(ids), 0)
        rows, positions = self.holds(ids).nonzero(as_tuple=True)
        return scores.index_put_((rows, positions), self._scores_at(rows, ids[rows, positions] - self.first))


class MatrixSource(ScoreSource):
    """Scores that are already stored as a (rows, labels) tensor."""

    def __init__(self, scores: Tensor) -> None:
        self.dtype = working_dtype(scores)
        self.scores = scores.to(self.dtype)
        self.width = scores.shape[1]

    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        yield 0, self.scores if rows is None else self.scores[rows]

    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.scores[rows, columns]


class LinearSource(ScoreSource):
    """The scores hidden · weightᵀ + bias, computed a tile at a time.

    Args:
        hidden: Shape (rows, dim).
        weight: The vectors of this source's labels, shape (width, dim).
        bias: Shape (width,).
        first: The label id of `weight[0]`.
        tile_scores: The most scores in a tile. With math.inf, all scores are computed once and kept.
    """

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
        self._given_hidden = hidden.detach()  # A GPU multiplies faster if both factors are bfloat16.
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.first, self.width = first, len(weight)
        self.tile_scores = tile_scores or (CPU_TILE_SCORES if hidden.is_cpu else GPU_TILE_SCORES)
        self._all_scores: Tensor | None = None

    def tiles(self, rows: Tensor | None = None) -> Iterator[Tile]:
        if self._all_scores is not None:
            yield self.first, self._all_scores if rows is None else self._all_scores[rows]
            return
        hidden = self.hidden if rows is None else self.hidden[rows]
        # A half-precision weight is converted a tile at a time, so the converted part has to fit in a tile too.
        values_per_label = max(1, len(hidden), 0 if self.weight.dtype == self.dtype else hidden.shape[1])
        labels_per_tile = max(1, int(min(self.width, max(64, self.tile_scores / values_per_label))))
        if labels_per_tile < self.width:
            labels_per_tile -= labels_per_tile % 64  # The product works on whole panels of labels.
        buffer = hidden.new_empty(len(hidden) * labels_per_tile)
        for start in range(0, max(1, self.width), labels_per_tile):
            weight = self.weight[start : start + labels_per_tile].to(self.dtype)
            tile = inner_products(hidden, weight, buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight)))
            if self.bias is not None:
                tile += self.bias[start : start + labels_per_tile]
            if rows is None and labels_per_tile >= self.width:
                self._all_scores = tile
            yield self.first + start, tile

    def candidates(self, keep: CandidateRule) -> Candidates:
        if runtime.backend(self.weight) != "triton" or math.isinf(self.tile_scores):
            return super().candidates(keep)
        keep = keep._replace(size=min(keep.size, self.width + 1))
        scores, ids, cut = product_candidates(self._given_hidden, self.weight, self.bias, keep)
        return Candidates(scores, (ids + self.first).where(ids >= 0, -1), cut)

    def scores_of(self, ids: Tensor) -> Tensor:
        if self._all_scores is not None and self.width:
            return self._all_scores.gather(1, (ids - self.first).clamp_(0, self.width - 1)).where(self.holds(ids), 0)
        if self.bias is None and self.weight.dtype == self.dtype and runtime.is_compiled(self.weight):
            return chosen_products(self.hidden, self.weight, ids, self.first)
        return super().scores_of(ids)

    def _scores_at(self, rows: Tensor, columns: Tensor) -> Tensor:
        # Soft targets can be as wide as the label set, so gather a bounded number of vectors at a time.
        pairs_per_chunk = max(1, (CPU_TILE_SCORES if rows.is_cpu else GPU_TILE_SCORES) // self.hidden.shape[1])
        parts = [
            embedding(some_rows, self.hidden).mul_(embedding(labels, self.weight)).sum(dim=1)
            for some_rows, labels in zip(rows.split(pairs_per_chunk), columns.split(pairs_per_chunk), strict=True)
        ]
        return torch.cat(parts) if self.bias is None else torch.cat(parts) + self.bias[columns].to(self.dtype)
