"""Scores rows against the label clusters that they are routed to."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from topk_train.kernels import runtime
from topk_train.kernels.precision import compute_dtype

SIZE_MULTIPLE = 4  # The compiled kernel scores this many labels at once.


def score_clusters(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor) -> Tensor:
    """Score each row against the labels of its chosen clusters.

    Args:
        hidden: Shape (rows, dim).
        weight: The label vectors, shape (labels, dim). They may be bfloat16 beside a float32 `hidden`.
        members: Each cluster's rows of `weight`, shape (clusters, size), padded at the end with -1. `size` is a
            multiple of SIZE_MULTIPLE.
        routes: Each row's chosen clusters, shape (rows, probes).

    Returns:
        The scores of the labels `members[routes]`, shape (rows, probes · size), with -inf at the padding.
    """
    kind = runtime.backend(weight) if hidden.dtype == compute_dtype(weight) else "torch"
    if kind == "numba":
        size = members.shape[1]
        out = hidden.new_empty(len(hidden), routes.shape[1] * size)
        operands = (part.contiguous() for part in (hidden, weight, members, routes))
        runtime.run("cpu_clusters", "score_clusters", *operands, out.view(-1, size))
        return out
    return _score_clusters_in_torch(hidden, weight, members, routes)


def _score_clusters_in_torch(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor) -> Tensor:
    size = members.shape[1]
    out = hidden.new_empty(len(hidden), routes.shape[1] * size)
    for probe, clusters in enumerate(routes.T):
        labels = members[clusters]
        scores = torch.bmm(embedding(labels.clamp(min=0), weight).to(hidden.dtype), hidden[:, :, None])[:, :, 0]
        out[:, probe * size : (probe + 1) * size] = scores.masked_fill(labels < 0, -torch.inf)
    return out
