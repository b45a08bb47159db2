"""Balanced spherical k-means of label vectors.

The longest vectors make up most of the support, so they get the costlier and much better clustering: flat, weighted
by length, and continued from the last one. The others are clustered in two levels, at a far lower cost.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from topk_train.kernels.clusters import SIZE_MULTIPLE
from topk_train.kernels.rows import sum_rows

ROOM = 1.25  # A cluster may be this much larger than the average.
LEADING_LABELS = 2**15
LENGTH_POWER = 3  # A vector's weight in its centroid is its length to this power.
SAMPLE_PER_CLUSTER = 32
ITERATIONS = 4
CHUNK_ROWS = 16_384


def _centred(weight: Tensor, ids: Tensor, mean: Tensor) -> Tensor:
    return embedding(ids.to(weight.device), weight).sub_(mean).float()


def _kmeans(sample: Tensor, count: int, seed: int) -> Tensor:
    import faiss

    kmeans = faiss.Kmeans(
        sample.shape[1], count, niter=ITERATIONS, spherical=True, seed=seed % 2**31, min_points_per_centroid=1
    )
    kmeans.train(normalize(sample).nan_to_num_().cpu().numpy())
    return torch.from_numpy(kmeans.centroids).to(sample.device)


def _assign(similarity: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Each row asks for its best cluster with room left; an overfull one takes the closest rows. Uses up `room`."""
    assigned, waiting = np.empty(len(similarity), np.int64), np.arange(len(similarity))
    while len(waiting):
        if not room.all():
            similarity += np.where(room == 0, -np.inf, 0).astype(np.float32)
        wish = similarity.argmax(axis=1)
        order = np.argsort(-similarity[np.arange(len(wish)), wish])
        order = order[np.argsort(wish[order].astype(np.uint16), kind="stable")]
        demand = np.bincount(wish, minlength=len(room))
        fits = np.arange(len(order)) - np.repeat(demand.cumsum() - demand, demand) < room[wish[order]]
        assigned[waiting] = wish
        room -= np.minimum(room, demand)
        waiting, similarity = waiting[order[~fits]], similarity[order[~fits]]
    return assigned


def _group(weight: Tensor, ids: Tensor, mean: Tensor, centroids: Tensor, most: int) -> list[Tensor]:
    """`ids` in up to one group a centroid, of at most `most`; earlier ids choose first."""
    room = np.full(len(centroids), most)
    step = max(1024, min(CHUNK_ROWS, 2**21 // len(centroids)))
    similarities = ((_centred(weight, chunk, mean) @ centroids.T).nan_to_num_(0, 0, 0) for chunk in ids.split(step))
    assigned = torch.from_numpy(np.concatenate([_assign(part.cpu().numpy(), room) for part in similarities]))
    return [group for group in ids[assigned.argsort(stable=True)].split((most - room).tolist()) if len(group)]


def _split(weight: Tensor, ids: Tensor, mean: Tensor, count: int, most: int, seed: int) -> list[Tensor]:
    if count == 1:
        return [ids]
    sample = ids[:: max(1, len(ids) // (count * SAMPLE_PER_CLUSTER))]
    return _group(weight, ids, mean, _kmeans(_centred(weight, sample, mean), count, seed), most)


def _centred_lengths(weight: Tensor, mean: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(weight, dim=1).square_() - 2 * (weight @ mean) + mean @ mean
    return squares.clamp_(min=0).sqrt_()


def cluster_labels(weight: Tensor, size: int, seed: int, earlier: Tensor | None = None) -> Tensor:
    """(clusters, most) row ids of `weight`, about `size` a cluster, padded with -1.

    The vectors are centred first: what they share moves all of a row's scores alike. `earlier` holds the centroids of
    the last clustering, whose first clusters, like this one's, are those of the longest vectors.
    """
    mean = weight.mean(dim=0)
    by_length = _centred_lengths(weight, mean).argsort(descending=True, stable=True).cpu()
    leading, others = by_length[:LEADING_LABELS], by_length[LEADING_LABELS:]
    most, count = SIZE_MULTIPLE * math.ceil(size * ROOM / SIZE_MULTIPLE), math.ceil(len(leading) / size)
    if earlier is not None and len(earlier) >= count:
        clusters = _group(weight, leading, mean, normalize(earlier[:count].float()), most)
    else:
        clusters = _split(weight, leading, mean, count, most, seed)
    if len(others):
        count = max(1, round(math.sqrt(len(others) / size)))
        for ids in _split(weight, others, mean, count, math.ceil(2 * len(others) / count), seed):
            clusters += _split(weight, ids, mean, math.ceil(len(ids) / size), most, seed)
    members = np.full((len(clusters), most), -1, np.int64)
    for row, cluster in zip(members, clusters, strict=True):
        row[: len(cluster)] = np.sort(cluster.numpy())
    return torch.from_numpy(members).to(weight.device)


def routing_centroids(weight: Tensor, members: Tensor) -> Tensor:
    """Each cluster's direction, at its members' typical length, since longer vectors score higher."""
    is_member = members >= 0
    sizes, ids = is_member.sum(dim=1), members[is_member]
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    mean = weight.mean(dim=0)
    lengths = _centred_lengths(weight, mean)[members].masked_fill_(~is_member, 0)
    shares = (lengths / lengths.amax(dim=1, keepdim=True).clamp(min=1e-12)) ** LENGTH_POWER
    directions = sum_rows(weight, ids, shares[is_member], offsets) - shares.sum(dim=1, keepdim=True) * mean
    return normalize(directions) * (lengths.square().sum(dim=1, keepdim=True) / sizes[:, None]).sqrt()
