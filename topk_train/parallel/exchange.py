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
    """All `total` rows of a batch from each rank's share; the backward pass sums the ranks' gradients."""
    return rows if ranks.size == 1 else _GatherRows.apply(rows, ranks, total)


def sum_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """One all-reduce for all dense gradients. A parameter that no rank used stays without one."""
    if ranks.size == 1 or not parameters:
        return
    gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in parameters]
    is_used = gradients[0].new_tensor([item.grad is not None for item in parameters])
    flat = ranks.sum(torch.cat([*(gradient.reshape(-1) for gradient in gradients), is_used]))
    *sums, users = flat.split([*(item.numel() for item in parameters), len(parameters)])
    for item, gradient, total, count in zip(parameters, gradients, sums, users.tolist(), strict=True):
        item.grad = gradient.copy_(total.view(item.shape)) if count else None


def sum_row_gradients(gradient: RowGradient, table: Tensor, ranks: Ranks) -> RowGradient:
    """The sum over ranks for a replicated table. Only touched ids, their factors and one vector an example travel."""
    if ranks.size == 1:
        return gradient
    sizes = torch.tensor([len(gradient.ids), len(gradient.basis), gradient.dense is not None], device=table.device)
    pairs, examples, has_dense = torch.stack(ranks.gather(sizes)).T.tolist()
    places = ranks.gather_uneven(torch.stack([gradient.ids, gradient.sources], dim=1).int(), pairs)
    lengths = [count + rows * table.shape[1] for count, rows in zip(pairs, examples, strict=True)]
    values = ranks.gather_uneven(torch.cat([gradient.coefs, gradient.basis.reshape(-1)]), lengths)
    dense = None
    if any(has_dense):
        dense = ranks.sum(torch.zeros_like(table) if gradient.dense is None else gradient.dense)
    parts = []
    for rank, (place, value) in enumerate(zip(places, values, strict=True)):
        ids, sources = place.long().unbind(dim=1)
        basis = value[len(ids) :].view(-1, table.shape[1])
        parts.append(RowGradient(ids, sources, value[: len(ids)], basis, None if rank else dense))
    return RowGradient.join(parts)
