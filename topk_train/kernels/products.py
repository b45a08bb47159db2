"""Finds each row's candidates among the scores hidden · weightᵀ + bias, without storing those scores."""

import torch
from torch import Tensor

from topk_train.kernels import runtime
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
    suits_kernel = hidden.dtype in runtime.TRITON_DTYPES and len(hidden) > 0 and len(weight) > 0
    if suits_kernel and runtime.checked_backend(weight, "Product and selection", try_product_candidates) == "triton":
        rule = (keep.size, float(keep.radius), float(keep.reach))
        return Candidates(*runtime.launch("triton", "products", "product_candidates", hidden, weight, bias, *rule))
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


def try_product_candidates(weight: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The trial of `product_candidates`: the best few with many ties, and the scores over a floor."""
    # The rows fill more than one of the blocks that training uses, which would take the interpreter too long.
    hidden = runtime.whole_numbers(generator, weight, 3 if runtime.is_interpreting_triton() else 130, weight.shape[1])
    hidden[0] = 0
    best = product_candidates(hidden, weight, None, CandidateRule(9))
    # A kernel may keep scores under the floor too, so only the excess over it is compared.
    bias = runtime.whole_numbers(generator, best.scores, len(weight)) / 4
    scores, ids, _ = product_candidates(hidden / 32, weight, bias, CandidateRule(200, radius=64.0, reach=0.25))
    excess = (scores - scores.amax(dim=1, keepdim=True) + 0.25).clamp(min=0)
    return [*best, excess.new_zeros(len(hidden), len(weight)).scatter_add_(1, ids.clamp(min=0), excess)]
