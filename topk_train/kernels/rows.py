"""Sparse gradients of an embedding table, and the optimiser step that updates only the rows they touch.

An id of -1 is padding, and is ignored. So a caller can keep its shapes fixed, and a GPU need not wait for the host:
nothing here does, except `RowGradient.rows`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from topk_train.kernels import runtime
from topk_train.kernels.precision import compute_dtype, round_stochastically

ADAGRAD_EPSILON = 1e-10
PADDING_PER_SUM = 1024
DENSE_BLOCK_ENTRIES = 2**24  # A gradient for a whole table is applied in blocks of this size.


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
    if not len(ids) or not len(table) or len(offsets) == 1:
        return coefs.new_zeros(len(offsets) - 1, table.shape[1])
    kind = runtime.checked_backend(table, "Bags", try_sum_rows) if coefs.dtype == compute_dtype(table) else "torch"
    if kind == "torch" or (kind == "numba" and table.dtype == coefs.dtype):  # torch's CPU kernel is as fast as memory.
        return _sum_rows_in_torch(table.detach(), ids, coefs, offsets)
    out = coefs.new_empty(len(offsets) - 1, table.shape[1])
    runtime.launch(kind, "rows", "sum_rows", table, ids.long(), coefs, offsets.long(), out)
    return out


def _sum_rows_in_torch(table: Tensor, ids: Tensor, coefs: Tensor, offsets: Tensor) -> Tensor:
    if not runtime.may_wait(ids) or ids.numpy().min() < 0:
        ids, coefs = ids.clamp(min=0), coefs.masked_fill(ids < 0, 0)
    if table.dtype != coefs.dtype:
        if len(ids) < len(table):  # Of a half-precision table, convert only the rows in use.
            table, ids = embedding(ids, table), torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
        table = table.to(coefs.dtype)
    return embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=coefs, include_last_offset=True)


@dataclass(frozen=True)
class RowGradient:
    """The gradient of a table in factored form: row ids[i] gets coefs[i] · basis[sources[i]].

    `basis` has one vector for each example, so this form is far smaller than the touched rows themselves.

    Attributes:
        ids: Table rows, shape (entries,). The entries of a repeated row add up, and those of -1 are ignored.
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
        if len(dense) > 1:
            dense = [reduce(Tensor.add_, dense[2:], dense[0] + dense[1])]
        return RowGradient(
            torch.cat([part.ids for part in parts]),
            torch.cat(sources),
            torch.cat([part.coefs for part in parts]),
            torch.cat([part.basis for part in parts]),
            dense[0] if dense else None,
        )

    def scaled(self, factor: float | Tensor) -> "RowGradient":
        """Return this gradient times a scalar."""
        return replace(self, coefs=self.coefs * factor, dense=None if self.dense is None else self.dense * factor)

    def scale_(self, factor: float | Tensor) -> "RowGradient":
        """Like `scaled`, but `dense` is changed in place, which saves a copy of the table's size."""
        return replace(self, coefs=self.coefs * factor, dense=None if self.dense is None else self.dense.mul_(factor))

    def _summed_entries(self, table_rows: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the entries' distinct rows in increasing order, and their sums. Both are padded, with -1 and 0."""
        last = torch.iinfo(self.ids.dtype).max
        ids, order = self.ids.masked_fill(self.ids < 0, last).sort(stable=True)
        ids = torch.cat([ids, ids.new_full((1,), last)])
        group = torch.cat([ids.new_zeros(1), (ids.diff() > 0).cumsum(0)])  # The padding is the last group.
        most_rows = len(order) if table_rows is None else min(len(order), table_rows)
        if runtime.may_wait(ids):
            most_rows = int(group[-1])
        offsets = torch.searchsorted(group, torch.arange(most_rows + 1, device=ids.device).minimum(group[-1]))
        rows = ids[offsets[:-1]]
        # Every entry has to be in some sum, and a GPU makes each sum serially. So the padding is spread over many.
        parts = 1 + len(order) // PADDING_PER_SUM
        padding = offsets[-1] + (len(order) - offsets[-1]) * torch.arange(1, parts + 1, device=ids.device) // parts
        sums = sum_rows(self.basis, self.sources[order], self.coefs[order], torch.cat([offsets, padding]))
        return rows.masked_fill(rows == last, -1), sums[:most_rows]

    def blocks(self, table_rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield distinct rows, with -1 for any that is not touched, and their gradients, in blocks of bounded size."""
        if self.dense is None:
            if len(self.ids) and table_rows:
                yield self._summed_entries(table_rows)
            return
        step = max(1, DENSE_BLOCK_ENTRIES // self.dense.shape[1])
        for start in range(0, table_rows, step):
            block = self.dense[start : start + step]
            ids = (self.ids - start).where((self.ids >= start) & (self.ids < start + step), -1)
            values = replace(self, ids=ids, dense=block).to_dense(len(block))
            yield torch.arange(start, start + len(block), device=ids.device).where(values.any(dim=1), -1), values

    def to_dense(self, table_rows: int) -> Tensor:
        """Return the gradient as a tensor of shape (table_rows, dim)."""
        dense = self.basis.new_zeros(table_rows, self.basis.shape[1]) if self.dense is None else self.dense.clone()
        rows, sums = self._summed_entries(table_rows)
        return dense.index_add_(0, rows.clamp(min=0), sums)

    def squared_norm(self, table_rows: int | None = None) -> Tensor:
        """Return the sum of the gradient's squares, as a float64 scalar. Giving `table_rows` can save memory."""
        bound = len(self.dense) if self.dense is not None else table_rows or len(self.ids)
        squares = (torch.linalg.vector_norm(values).double().square() for _, values in self.blocks(bound))
        return sum(squares, self.coefs.new_zeros((), dtype=torch.float64))

    def rows(self) -> tuple[Tensor, Tensor]:
        """Return the distinct touched rows in increasing order, and their gradients of shape (touched, dim)."""
        if self.dense is None:
            rows, sums = self._summed_entries()
            count = int((rows >= 0).sum())
            return rows[:count], sums[:count]
        dense = self.to_dense(len(self.dense))
        rows = dense.any(dim=1).nonzero().squeeze(1)
        return rows, dense if len(rows) == len(dense) else dense[rows]


def write_rows(table: Tensor, rows: Tensor, values: Tensor, seed: int = 0) -> None:
    """Set table[rows] = values, for distinct rows or -1. A bfloat16 table is rounded to stochastically, by `seed`."""
    if not len(rows):
        return
    values = round_stochastically(values, rows, seed) if table.dtype == torch.bfloat16 else values.to(table.dtype)
    if runtime.may_wait(rows) and rows.numpy().min() >= 0:
        table.index_copy_(0, rows.long(), values)
        return
    # Skipping the padding would take a wait for the host. So it repeats the write of one real row, if there is any.
    last_row, last = rows.max(dim=0, keepdim=True)
    places = torch.arange(len(rows), device=rows.device).where(rows >= 0, last)
    values = values[places]
    values = values.where((last_row >= 0).view((1,) * values.ndim), table[:1])
    table.index_put_((rows[places].clamp(min=0),), values)


def descend(
    weight: Tensor, squares: Tensor | None, gradient: RowGradient, rate: float, decay: float, seed: int = 0
) -> None:
    """Take one optimiser step in place, on the rows that `gradient` touches.

    Args:
        weight: The table, shape (table rows, dim).
        squares: Adagrad's accumulators, one for each table row, which are updated too. None gives plain SGD.
        gradient: The table's gradient. For a bfloat16 table, it and `squares` are float32.
        rate: The learning rate.
        decay: Decoupled weight decay, which also applies to the touched rows alone.
        seed: Of the stochastic rounding to a bfloat16 table, from 0 to 2³¹ - 1. Each step needs another.
    """
    has_usual_dtypes = gradient.coefs.dtype == gradient.basis.dtype == compute_dtype(weight)
    suits_kernels = has_usual_dtypes and weight.is_contiguous()
    kind = runtime.checked_backend(weight, "The row update", try_descend) if suits_kernels else "torch"
    if kind == "torch":
        _descend_in_torch(weight, squares, gradient, rate, decay, seed)
    elif gradient.dense is not None:
        for rows, values in gradient.blocks(len(weight)):
            block = RowGradient(rows, torch.arange(len(rows), device=rows.device), values.new_ones(len(rows)), values)
            descend(weight, squares, block, rate, decay, seed)
    elif len(gradient.ids):
        entries = (gradient.ids.long(), gradient.sources.long(), gradient.coefs, gradient.basis)
        state = (weight, gradient.coefs.new_empty(0) if squares is None else squares)
        settings = (float(rate), float(decay), ADAGRAD_EPSILON, seed)
        runtime.launch(kind, "rows", "descend", *state, *entries, *settings)


def _descend_in_torch(
    weight: Tensor, squares: Tensor | None, gradient: RowGradient, rate: float, decay: float, seed: int
) -> None:
    for rows, values in gradient.blocks(len(weight)):
        places, steps = rows.clamp(min=0), values.to(compute_dtype(weight))
        if squares is not None:
            new_squares = squares[places] + torch.linalg.vector_norm(steps, dim=1).square_() / steps.shape[1]
            write_rows(squares, rows, new_squares)
            steps.div_((new_squares.sqrt() + ADAGRAD_EPSILON)[:, None])
        new_rows = embedding(places, weight).to(steps.dtype).mul_(1 - rate * decay).sub_(steps.mul_(rate))
        write_rows(weight, rows, new_rows, seed)


def try_sum_rows(table: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The trial of `sum_rows`: bags that are empty, short and long, with padding."""
    offsets = torch.tensor([0, 0, 1, 8, 300, 300]).to(table.device)
    ids = runtime.whole_numbers(generator, offsets, 300, least=-20, below=len(table)).clamp(min=-1)
    coefs = runtime.whole_numbers(generator, table, 300).to(compute_dtype(table))
    return [sum_rows(table, ids, coefs, offsets)]


def try_descend(table: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The trial of `descend`, with Adagrad and with SGD: rows with one entry and with many, and padding."""
    ids = torch.tensor([0, len(table) - 1, *[7] * 40, *range(8, 14), -1, -1]).to(table.device)
    ids = ids[torch.randperm(len(ids), generator=generator).to(ids.device)]
    floats = table.new_empty(0, dtype=compute_dtype(table))
    sources = runtime.whole_numbers(generator, ids, len(ids), least=0, below=9)
    coefs, basis = (runtime.whole_numbers(generator, floats, *shape) for shape in ([len(ids)], [9, table.shape[1]]))
    gradient, squares, by_sgd = RowGradient(ids, sources, coefs, basis), floats.new_ones(len(table)), table.clone()
    descend(table, squares, gradient, rate=0.25, decay=0.5, seed=1)
    descend(by_sgd, None, gradient, rate=2.0**-7, decay=0.0, seed=2)
    # SGD's arithmetic is exact here, so even its stochastic rounding has to agree to the bit.
    return [table, squares, by_sgd.double()]
