"""Finds each row's candidates among the scores hidden · weightᵀ + bias, without storing those scores."""

import torch
from torch import Tensor

from topk_train.kernels.candidates import CandidateRule, Candidates, find_candidates

TILE_SCORES = 2**24


def product_candidates(hidden: Tensor, weight: Tensor, bias: Tensor | None, keep: CandidateRule) -> Candidates:
    """Return what `find_candidates` would for the scores hidden · weightᵀ + bias, with ids from 0.

    Args:
        hidden: Shape (rows, dim). Only if both it and `weight` are bfloat16 does a GPU multiply in bfloat16.
        weight: The label vectors, shape (labels, dim).
        bias: Shape (labels,).
        keep: Which scores to keep.

    >>> product_candidates(torch.tensor([[1.0, -1.0]]), torch.eye(2), None, CandidateRule(1)).ids
    tensor([[0]])
    """
    return _product_candidates_in_tiles(hidden, weight, bias, keep)


def _product_candidates_in_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, keep: CandidateRule
) -> Candidates:
    dtype = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
    hidden, step = hidden.to(dtype), max(1, TILE_SCORES // max(hidden.shape))

    def tile(labels: slice) -> Tensor:
        scores = hidden @ weight[labels].to(dtype).T
        return scores if bias is None else scores.add_(bias[labels])

    return find_candidates(((at, tile(slice(at, at + step))) for at in range(0, max(1, len(weight)), step)), keep)
