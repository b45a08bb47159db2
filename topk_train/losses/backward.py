"""Closed-form backward passes, from an outcome to the scores or to the factors of their product."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from topk_train.kernels.rows import RowGradient, sum_rows
from topk_train.losses.engine import Outcome
from topk_train.losses.sources import LinearSource, MatrixSource


def linear_gradients(
    source: LinearSource, outcome: Outcome, upstream: Tensor
) -> tuple[Tensor, RowGradient, RowGradient | None]:
    """The gradients of Σ upstream · loss for the source's hidden vectors, weight and bias."""
    hidden, weight = source.hidden, source.weight
    rows, columns, coefs = outcome.pairs(source, upstream)
    offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(hidden) + 1, device=rows.device))
    hidden_gradient = sum_rows(weight, columns, coefs, offsets)
    dense_weight = dense_bias = None
    if (spill := outcome.spill) is not None:
        spilled = hidden[spill.rows]
        spilled_gradient = torch.zeros_like(spilled)
        # An empty text has a zero vector: every label ties, yet no label vector has to move.
        dense_weight = hidden.new_empty(weight.shape) if spilled.any() else None
        dense_bias = None if source.bias is None else hidden.new_empty(len(weight), 1)
        for start, tile in spill.gradient_tiles(upstream):
            labels = slice(start, start + tile.shape[1])
            spilled_gradient.addmm_(tile, weight[labels].to(source.dtype))
            if dense_weight is not None:
                torch.mm(tile.T, spilled, out=dense_weight[labels])
            if dense_bias is not None:
                dense_bias[labels, 0] = tile.sum(dim=0)
        hidden_gradient[spill.rows] += spilled_gradient
    weight_gradient = RowGradient(columns, rows, coefs, hidden, dense_weight)
    if source.bias is None:
        return hidden_gradient, weight_gradient, None
    return (
        hidden_gradient,
        weight_gradient,
        RowGradient(columns, rows, coefs, hidden.new_ones(len(hidden), 1), dense_bias),
    )


class MatrixLoss(torch.autograd.Function):
    """Ties an outcome to the scores that it came from."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, source: MatrixSource, outcome: Outcome) -> Tensor:
        ctx.source, ctx.outcome, ctx.dtype = source, outcome, scores.dtype
        return outcome.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        source, spill = ctx.source, ctx.outcome.spill
        if spill is not None and len(spill.rows) == len(upstream):
            gradient = next(spill.gradient_tiles(upstream))[1]
        else:
            gradient = upstream.new_zeros(len(upstream), source.width)
            if spill is not None:
                gradient[spill.rows] = next(spill.gradient_tiles(upstream))[1]
        rows, columns, coefs = ctx.outcome.pairs(source, upstream)
        return gradient.index_put_((rows, columns), coefs, accumulate=True).to(ctx.dtype), None, None


def _as_tensor(gradient: RowGradient, like: Tensor, sparse: bool) -> Tensor:
    if not sparse:
        return gradient.to_dense(len(like)).view(like.shape).to(like.dtype)
    rows, values = gradient.rows()
    values = values.view(-1, *like.shape[1:]).to(like.dtype)
    return torch.sparse_coo_tensor(rows[None], values, like.shape, is_coalesced=True, check_invariants=False)


class LinearLoss(torch.autograd.Function):
    """Ties an outcome to the factors of its scores."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        source: LinearSource,
        outcome: Outcome,
        sparse: bool,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.source, ctx.outcome, ctx.sparse = source, outcome, sparse
        return outcome.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        with torch.autocast(upstream.device.type, enabled=False):
            to_hidden, to_weight, to_bias = linear_gradients(ctx.source, ctx.outcome, upstream)
            return (
                to_hidden.to(hidden.dtype),
                _as_tensor(to_weight, weight, ctx.sparse) if ctx.needs_input_grad[1] else None,
                _as_tensor(to_bias, bias, ctx.sparse) if to_bias is not None and ctx.needs_input_grad[2] else None,
                None,
                None,
                None,
            )
