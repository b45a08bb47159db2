"""Weighted sums of a table's rows."""

from typing import Any

import torch
from torch import Tensor

from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient, sum_rows
from topk_train.models.inputs import Inputs
from topk_train.models.table import Table


class _EmbedBags(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, table: Table, offsets: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        ctx.table, ctx.bags = table, (offsets, ids, values)
        return sum_rows(table.weight, ids, values, offsets)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        offsets, ids, values = ctx.bags
        sources = torch.repeat_interleave(offsets.diff(), output_size=len(ids))
        ctx.table.pending.append(RowGradient(ids, sources, values, upstream.to(values.dtype)))
        return (None,) * 5


def embed_bags(table: Table, inputs: Inputs) -> Tensor:
    """Sum each row's feature vectors, weighted by the features' values.

    In training mode, the backward pass leaves the gradient of the touched vectors with the table.

    Args:
        table: One vector for each feature, (features, dim).
        inputs: A batch that has bags.

    Returns:
        The sums, (rows, dim).
    """
    assert inputs.offsets is not None and inputs.ids is not None and inputs.values is not None
    values = inputs.values.to(compute_dtype(table.weight))
    if not (table.training and torch.is_grad_enabled()):
        return sum_rows(table.weight, inputs.ids, values, inputs.offsets)
    # Autograd only calls a backward pass for an input that wants a gradient.
    anchor = values.new_empty(0).requires_grad_()
    return _EmbedBags.apply(anchor, table, inputs.offsets, inputs.ids, values)
