"""Backward passes that carry an `Outcome`'s gradient to the scores, or to the hidden vectors and the weight."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from topk_train.kernels.rows import RowGradient, sum_rows
from topk_train.losses.outcome import Outcome
from topk_train.losses.sources import LinearSource, MatrixSource


def linear_gradients(
    source: LinearSource, outcome: Outcome, upstream: Tensor, *, add_to: Tensor | None = None
) -> tuple[Tensor, RowGradient, RowGradient | None]:
    """Compute the gradients of Σ upstream · loss, where the scores are hidden · weightᵀ + bias.

    Args:
        source: The source that `outcome` was evaluated on.
        outcome: The losses and their gradient with respect to the scores.
        upstream: The gradient with respect to each row's loss, shape (rows,).
        add_to: An earlier dense gradient of the weight. It then takes the dense part of this one, which saves memory.

    Returns:
        The gradients of the hidden vectors, shape (rows, dim), of the weight, and of the bias (None without one).
    """
    hidden, weight = source.hidden, source.weight
    rows, columns, coefs = outcome.pairs(source, upstream)
    offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(hidden) + 1, device=rows.device))
    hidden_gradient = sum_rows(weight, columns, coefs, offsets)
    dense_weight = dense_bias = None
    if (wide := outcome.spill) is not None:
        wide_hidden = hidden[wide.rows]
        wide_gradient = torch.zeros_like(wide_hidden)
        # An empty text has a zero vector: every label ties, yet no label vector has to move.
        if add_to is None and (outcome.has_fixed_shapes or wide_hidden.any()):
            dense_weight = hidden.new_empty(weight.shape)
        dense_bias = None if source.bias is None else hidden.new_empty(len(weight), 1)
        for start, tile in wide.gradient_tiles(upstream):
            labels = slice(start, start + tile.shape[1])
            wide_gradient.addmm_(tile, weight[labels].to(source.dtype))
            if dense_weight is not None:
                torch.mm(tile.T, wide_hidden, out=dense_weight[labels])
            elif add_to is not None:
                add_to[labels].addmm_(tile.T, wide_hidden)
            if dense_bias is not None:
                dense_bias[labels, 0] = tile.sum(dim=0)
        hidden_gradient[wide.rows] += wide_gradient
    entries = (columns, rows, coefs)
    bias_gradient = None if source.bias is None else RowGradient(*entries, hidden.new_ones(len(hidden), 1), dense_bias)
    return hidden_gradient, RowGradient(*entries, hidden, dense_weight), bias_gradient


class MatrixLoss(torch.autograd.Function):
    """Connects losses that are already computed to their matrix of scores in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, source: MatrixSource, outcome: Outcome) -> Tensor:
        ctx.source, ctx.outcome, ctx.dtype = source, outcome, scores.dtype
        return outcome.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        source, wide = ctx.source, ctx.outcome.spill
        if wide is not None and len(wide.rows) == len(upstream):
            gradient = next(wide.gradient_tiles(upstream))[1]
        else:
            gradient = upstream.new_zeros(len(upstream), source.width)
            if wide is not None:
                gradient[wide.rows] = next(wide.gradient_tiles(upstream))[1]
        rows, columns, coefs = ctx.outcome.pairs(source, upstream)
        return gradient.index_put_((rows, columns), coefs, accumulate=True).to(ctx.dtype), None, None


def _as_tensor(gradient: RowGradient, like: Tensor, sparse: bool) -> Tensor:
    """Convert a `RowGradient` to a dense or sparse tensor with the shape and dtype of `like`."""
    if not sparse:
        return gradient.to_dense(len(like)).view(like.shape).to(like.dtype)
    rows, values = gradient.rows()
    values = values.view(-1, *like.shape[1:]).to(like.dtype)
    return torch.sparse_coo_tensor(rows[None], values, like.shape, is_coalesced=True, check_invariants=False)


class LinearLoss(torch.autograd.Function):
    """Connects losses that are already computed to the hidden vectors, weight and bias in the autograd graph."""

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
            weight_gradient = _as_tensor(to_weight, weight, ctx.sparse) if ctx.needs_input_grad[1] else None
            bias_gradient = _as_tensor(to_bias, bias, ctx.sparse) if to_bias and ctx.needs_input_grad[2] else None
            return to_hidden.to(hidden.dtype), weight_gradient, bias_gradient, None, None, None
