"""Scores rows against the label clusters that they are routed to."""

import torch
from torch import Tensor

from topk_train.kernels import runtime

SIZE_MULTIPLE = 4  # The compiled kernel scores this many labels at once.


def score_clusters(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor) -> Tensor:
    """Score each row against the labels of its chosen clusters.

    Args:
        hidden: Shape (rows, dim).
        weight: The label vectors, shape (labels, dim).
        members: Each cluster's rows of `weight`, shape (clusters, size), padded at the end with -1. `size` is a
            multiple of SIZE_MULTIPLE.
        routes: Each row's chosen clusters, shape (rows, probes).

    Returns:
        The scores of the labels `members[routes]`, shape (rows, probes · size), with -inf at the padding.
    """
    size = members.shape[1]
    out = hidden.new_empty(len(hidden), routes.shape[1] * size)
    if runtime.is_compiled(weight):
        runtime.run("cpu_clusters", "score_clusters", hidden, weight, members, routes.contiguous(), out.view(-1, size))
        return out
    for probe, clusters in enumerate(routes.T):
        labels = members[clusters]
        scores = torch.bmm(weight[labels.clamp(min=0)], hidden[:, :, None])[:, :, 0]
        out[:, probe * size : (probe + 1) * size] = scores.masked_fill(labels < 0, -torch.inf)
    return out
