"""Scores rows against the label clusters that they are routed to."""

import torch
from torch import Tensor

from topk_train.kernels import runtime

SIZE_MULTIPLE = 4  # The compiled kernel scores this many labels at once.


def score_clusters(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor) -> Tensor:
    """(rows, probes · size) scores of the labels `members[routes]`; -inf for the -1 that pads a cluster's end."""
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
