"""Sparse gradients of an embedding table, and the optimiser step that updates only the rows they touch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from topk_train.kernels import runtime

ADAGRAD_EPSILON = 1e-10


def sum_rows(table: Tensor, ids: Tensor, coefs: Tensor, offsets: Tensor) -> Tensor:
    """Compute weighted sums of table rows, as `embedding_bag` does.

    Args:
        table: Shape (table rows, dim).
        ids: The rows to sum, shape (entries,).
        coefs: Their weights, shape (entries,).
        offsets: Where each sum's entries start, and then where the last one ends; shape (sums + 1,).

    Returns:
        Shape (sums, dim), in the dtype of `coefs`.
    """
    if table.dtype != coefs.dtype:  # Of a half-precision table, convert only the rows in use.
        used, ids = ids.unique(return_inverse=True)
        table = table[used].to(coefs.dtype)
    if not len(ids):
        return coefs.new_zeros(len(offsets) - 1, table.shape[1])
    return embedding_bag(ids, table.detach(), offsets, mode="sum", per_sample_weights=coefs, include_last_offset=True)


@dataclass(frozen=True)
class RowGradient:
    """The gradient of a table in factored form: row ids[i] gets coefs[i] · basis[sources[i]].

    `basis` has one vector for each example, so this form is far smaller than the touched rows themselves.

    Attributes:
        ids: Table rows, shape (entries,). The entries of a repeated row add up.
        sources: Rows of `basis`, shape (entries,).
        coefs: Factors, shape (entries,).
        basis: Shape (examples, dim). For the label table these are the hidden vectors.
        dense: A further gradient for the whole table, shape (table rows, dim), or None.

    >>> ids, sources, coefs = torch.tensor([2, 2]), torch.tensor([0, 1]), torch.tensor([1.0, 3.0])
    >>> RowGradient(ids, sources, coefs, basis=torch.eye(2)).rows()
    (tensor([2]), tensor([[1., 3.]]))
    """

    ids: Tensor
    sources: Tensor
    coefs: Tensor
    basis: Tensor
    dense: Tensor | None = None

    @staticmethod
    def join(parts: Sequence["RowGradient"]) -> "RowGradient":
        """Return the sum of several gradients of one table."""
        if len(parts) == 1:
            return parts[0]
        sources, start = [], 0
        for part in parts:
            sources.append(part.sources + start)
            start += len(part.basis)
        dense = [part.dense for part in parts if part.dense is not None]
        return RowGradient(
            torch.cat([part.ids for part in parts]),
            torch.cat(sources),
            torch.cat([part.coefs for part in parts]),
            torch.cat([part.basis for part in parts]),
            sum(dense[1:], dense[0]) if dense else None,
        )

    def scaled(self, factor: float | Tensor) -> "RowGradient":
        """Return this gradient times a scalar."""
        return replace(self, coefs=self.coefs * factor, dense=None if self.dense is None else self.dense * factor)

    def _summed_pairs(self) -> tuple[Tensor, Tensor]:
        ids, order = self.ids.sort(stable=True)
        rows, counts = ids.unique_consecutive(return_counts=True)
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return rows, sum_rows(self.basis, self.sources[order], self.coefs[order], offsets)

    def to_dense(self, table_rows: int) -> Tensor:
        """Return the gradient as a tensor of shape (table_rows, dim)."""
        dense = self.basis.new_zeros(table_rows, self.basis.shape[1]) if self.dense is None else self.dense.clone()
        return dense.index_add_(0, *self._summed_pairs())

    def rows(self) -> tuple[Tensor, Tensor]:
        """Return the distinct touched rows in increasing order, and their gradients of shape (touched, dim)."""
        if self.dense is None:
            return self._summed_pairs()
        dense = self.to_dense(len(self.dense))
        rows = dense.any(dim=1).nonzero().squeeze(1)
        return rows, dense if len(rows) == len(dense) else dense[rows]


def descend(weight: Tensor, squares: Tensor | None, gradient: RowGradient, rate: float, decay: float) -> None:
    """Take one optimiser step in place, on the rows that `gradient` touches.

    Args:
        weight: The table, shape (table rows, dim).
        squares: Adagrad's accumulators, one for each table row, which are updated too. None gives plain SGD.
        gradient: The table's gradient.
        rate: The learning rate.
        decay: Decoupled weight decay, which also applies to the touched rows alone.
    """
    if runtime.is_compiled(weight):
        if gradient.dense is not None:
            rows, values = gradient.rows()
            gradient = RowGradient(rows, torch.arange(len(rows)), values.new_ones(len(rows)), values)
        pairs = (gradient.ids, gradient.sources, gradient.coefs, gradient.basis)
        state = (weight, weight.new_empty(0) if squares is None else squares)
        settings = (float(rate), float(decay), ADAGRAD_EPSILON)
        runtime.run("cpu_rows", "descend", *state, *(part.contiguous() for part in pairs), *settings)
        return
    rows, values = gradient.rows()
    if squares is not None:
        squares[rows] += values.square().mean(dim=1)
        values = values / (squares[rows].sqrt() + ADAGRAD_EPSILON)[:, None]
    weight[rows] = weight[rows] * (1 - rate * decay) - rate * values
