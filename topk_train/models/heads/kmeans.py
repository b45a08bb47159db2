"""Spherical k-means, and assignment to clusters of limited size. Both run on the device of their vectors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from topk_train.kernels.matmul import inner_products
from topk_train.kernels.rows import sum_rows

ITERATIONS = 4


def _row_maxima(similarity: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's largest entry, and its first position."""
    if not similarity.is_cpu:
        return similarity.max(dim=1)
    positions = torch.from_numpy(similarity.numpy().argmax(axis=1))  # Unlike torch's, this argmax is vectorised.
    return similarity.gather(1, positions[:, None])[:, 0], positions


def _draw_distinct(total: int, count: int, seed: int) -> list[int]:
    """Draw `count` of range(total), by the first steps of a Fisher-Yates shuffle. Seeded runs depend on this stream."""
    draws = np.random.RandomState(seed % 2**31 + 1).randint(2**32, size=count, dtype=np.uint32)
    moved: dict[int, int] = {}
    for place, draw in enumerate(draws.tolist()):
        other = place + draw % (total - place)
        moved[place], moved[other] = moved.get(other, other), moved.get(place, place)
    return [moved[place] for place in range(count)]


def kmeans(sample: Tensor, count: int, seed: int) -> Tensor:
    """Return `count` unit-length centroids of the directions in `sample`, which has at least as many rows."""
    directions = normalize(sample).nan_to_num_()
    centroids = directions[torch.tensor(_draw_distinct(len(sample), count, seed)).to(sample.device, non_blocking=True)]
    ones, bounds = directions.new_ones(len(sample)), torch.arange(count + 1, device=sample.device)
    for _ in range(ITERATIONS):
        # Sums over sorted rows have a fixed order, which the atomic additions of a GPU's `index_add` lack.
        clusters, rows = _row_maxima(inner_products(directions, centroids))[1].sort(stable=True)
        sums = sum_rows(directions, rows, ones, torch.searchsorted(clusters, bounds))
        centroids = normalize(sums).where(sums.any(dim=1, keepdim=True), centroids)
    return centroids


def assign_with_capacity(similarity: Tensor, free_slots: Tensor) -> Tensor:
    """Assign each vector to its most similar cluster that has a free slot, and subtract the slots that it takes.

    `similarity` is finite, has the shape (vectors, clusters), and is overwritten. If too many vectors choose a cluster,
    it takes the most similar ones, and the others choose again.
    """
    waiting = torch.arange(len(similarity), device=similarity.device)
    assigned = torch.empty_like(waiting)
    while len(waiting):
        best, choice = _row_maxima(similarity.add_(torch.where(free_slots == 0, -torch.inf, 0)))
        assigned[waiting] = choice
        demand = torch.bincount(choice, minlength=len(free_slots))
        # Sort the vectors that compete for slots by their cluster, and within it by decreasing similarity.
        rivals = (demand > free_slots)[choice].nonzero()[:, 0]
        rivals = rivals[best[rivals].argsort(descending=True, stable=True)]
        clusters, order = choice[rivals].sort(stable=True)
        places = torch.arange(len(order), device=order.device) - torch.searchsorted(clusters, clusters)
        refused = rivals[order[places >= free_slots[clusters]]]
        free_slots -= torch.minimum(free_slots, demand)
        waiting, similarity = waiting[refused], similarity.index_select(0, refused)
    return assigned
