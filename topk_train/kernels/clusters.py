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
    suits_kernels = hidden.dtype == compute_dtype(weight) and routes.numel() > 0
    kind = runtime.checked_backend(weight, "Scoring clusters", try_score_clusters) if suits_kernels else "torch"
    if kind == "torch":
        return _score_clusters_in_torch(hidden, weight, members, routes)
    out = hidden.new_empty(routes.numel(), members.shape[1])
    runtime.launch(kind, "clusters", "score_clusters", hidden, weight, members, routes, out)
    return out.view(len(hidden), -1)


def _score_clusters_in_torch(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor) -> Tensor:
    size = members.shape[1]
    out = hidden.new_empty(len(hidden), routes.shape[1] * size)
    for probe, clusters in enumerate(routes.T):
        labels = members[clusters]
        scores = torch.bmm(embedding(labels.clamp(min=0), weight).to(hidden.dtype), hidden[:, :, None])[:, :, 0]
        out[:, probe * size : (probe + 1) * size] = scores.masked_fill(labels < 0, -torch.inf)
    return out


def try_score_clusters(weight: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The trial of `score_clusters`: clusters that are full, padded and empty, with many visits and with none."""
    sizes = torch.tensor([68, 1, 33, 0, 5])
    members = torch.randperm(len(weight), generator=generator)[: 5 * 68].view(5, 68)
    members = members.masked_fill(torch.arange(68) >= sizes[:, None], -1)
    routes = torch.rand(21, 4, generator=generator).argsort(dim=1)[:, :3]
    hidden = runtime.whole_numbers(generator, weight, 21, weight.shape[1]).to(compute_dtype(weight))
    return [score_clusters(hidden, weight, members.to(weight.device), routes.to(weight.device))]
