"""Moves embeddings and gradients between ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topk_train.kernels.rows import RowGradient
from topk_train.parallel.ranks import Ranks


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, total: int) -> Tensor:
        ctx.ranks, ctx.own = ranks, ranks.share(total)
        return torch.cat(ranks.gather_uneven(rows, [len(ranks.share(total, rank)) for rank in range(ranks.size)]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ranks.sum(upstream.clone())[ctx.own.start : ctx.own.stop], None, None


def gather_rows(rows: Tensor, ranks: Ranks, total: int) -> Tensor:
    """Collect a batch's rows from all ranks, differentiably. The backward pass sums the ranks' gradients.

    Args:
        rows: This rank's part of the batch, `ranks.share(total)`, with shape (own rows, dim).
        ranks: The processes that split the batch.
        total: The number of rows in the whole batch.

    Returns:
        Shape (total, dim).
    """
    return rows if ranks.size == 1 else _GatherRows.apply(rows, ranks, total)


def sum_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """Sum each parameter's `grad` over the ranks, in one all-reduce. One that no rank used keeps `grad=None`."""
    if ranks.size == 1 or not parameters:
        return
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    is_used = gradients[0].new_tensor([parameter.grad is not None for parameter in parameters])
    flat = ranks.sum(torch.cat([*(gradient.reshape(-1) for gradient in gradients), is_used]))
    *sums, use_counts = flat.split([*(parameter.numel() for parameter in parameters), len(parameters)])
    for parameter, gradient, total, count in zip(parameters, gradients, sums, use_counts.tolist(), strict=True):
        parameter.grad = gradient.copy_(total.view(parameter.shape)) if count else None


def sum_row_gradients(gradient: RowGradient, table: Tensor, ranks: Ranks) -> RowGradient:
    """Sum the ranks' gradients of a `table` that each of them holds in full.

    Only the factored form travels: the touched ids, their coefficients and one vector for each example.
    """
    if ranks.size == 1:
        return gradient
    sizes = torch.tensor([len(gradient.ids), len(gradient.basis), gradient.dense is not None], device=table.device)
    entry_counts, basis_rows, has_dense = torch.stack(ranks.gather(sizes)).T.tolist()
    # Each rank sends two messages: its integers (ids and sources), and its floats (coefs, and then the basis).
    all_indices = ranks.gather_uneven(torch.stack([gradient.ids, gradient.sources], dim=1).int(), entry_counts)
    lengths = [count + rows * table.shape[1] for count, rows in zip(entry_counts, basis_rows, strict=True)]
    all_floats = ranks.gather_uneven(torch.cat([gradient.coefs, gradient.basis.reshape(-1)]), lengths)
    dense = None
    if any(has_dense):
        dense = ranks.sum(torch.zeros_like(table) if gradient.dense is None else gradient.dense)
    parts = []
    for rank, (indices, floats) in enumerate(zip(all_indices, all_floats, strict=True)):
        ids, sources = indices.long().unbind(dim=1)
        basis = floats[len(ids) :].view(-1, table.shape[1])
        parts.append(RowGradient(ids, sources, floats[: len(ids)], basis, None if rank else dense))
    return RowGradient.join(parts)
