"""What evaluating a loss gives: each row's loss, and its gradient in a sparse and a recomputed part."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from topk_train.kernels import runtime
from topk_train.kernels.candidates import Tile
from topk_train.losses.sources import ScoreSource
from topk_train.losses.surrogate import Solution
from topk_train.losses.view import ScoreView


@dataclass
class WideRows:
    """The rows whose gradient covers too many labels to store, so that it is recomputed a tile at a time.

    Attributes:
        rows: Their indices in the batch.
        view: All their scores.
        solution: The surrogate's solution on that view.
        is_labelled: Which of the rows count. None if all do.
    """

    rows: Tensor
    view: ScoreView
    solution: Solution
    is_labelled: Tensor | None = None

    def gradient_tiles(self, upstream: Tensor) -> Iterator[Tile]:
        """Yield these rows' score gradient times `upstream`, as (first column in the source, tile) pairs."""
        start, scale = 0, upstream[self.rows][:, None]
        if self.is_labelled is not None:
            scale = scale * self.is_labelled[:, None]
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
        unsolved: The number of rows whose loss and gradient are wrong, because their candidates did not suffice and
            the step was not to wait for the device. None if that cannot have happened.
        has_fixed_shapes: Whether the backward pass has to do without waiting for the device too.
        all_coefs: On a shard, `coefs` for the candidates of all shards. None if there is a `spill`.
    """

    loss: Tensor
    true_scores: Tensor
    ids: Tensor
    coefs: Tensor
    spill: WideRows | None
    unsolved: Tensor | None = None
    has_fixed_shapes: bool = False
    all_coefs: Tensor | None = None

    def pairs(self, source: ScoreSource, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """List the non-zero entries of the stored gradient, times `upstream`, for the labels that `source` holds.

        Returns:
            Three flat tensors, sorted by row: the rows, the columns in the source, and the values. With
            `has_fixed_shapes`, the other entries stay among them, with the column -1 and the value 0.
        """
        if self.has_fixed_shapes:
            is_kept = (self.coefs != 0) & source.holds(self.ids)
            rows = torch.arange(len(self.ids), device=self.ids.device)[:, None].expand_as(self.ids)
            values = (self.coefs.to(upstream.dtype) * upstream[:, None]).where(is_kept, 0)
            return rows.flatten(), (self.ids - source.first).where(is_kept, -1).flatten(), values.flatten()
        if runtime.is_compiled(upstream):
            places, values = self.ids.new_empty(2, self.ids.numel()), upstream.new_empty(self.ids.numel())
            given = (part.contiguous() for part in (self.ids, self.coefs, upstream))
            count = runtime.run("cpu_lk", "list_entries", *given, source.first, source.width, places, values)
            return places[0, :count], places[1, :count], values[:count]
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
