"""Balanced spherical k-means of label vectors."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from topk_train.kernels.clusters import SIZE_MULTIPLE

ROOM = 1.25  # A cluster may be this much larger than the average.
FLAT_CLUSTERS = 128  # More are found in two levels, which costs about the square root.
SAMPLE_PER_CLUSTER = 48
ITERATIONS = 6
CHUNK_ROWS = 16_384


def _directions(weight: Tensor, ids: Tensor, mean: Tensor) -> Tensor:
    return embedding(ids.to(weight.device), weight).sub_(mean).float()


def _centroids(sample: Tensor, count: int, seed: int) -> Tensor:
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
        similarity[:, room == 0] = -np.inf
        wish = similarity.argmax(axis=1)
        order = np.argsort(-similarity[np.arange(len(wish)), wish], kind="stable")
        order = order[np.argsort(wish[order].astype(np.int16), kind="stable")]
        demand = np.bincount(wish, minlength=len(room))
        fits = np.arange(len(order)) - np.repeat(demand.cumsum() - demand, demand) < room[wish[order]]
        assigned[waiting] = wish
        room -= np.minimum(room, demand)
        waiting, similarity = waiting[order[~fits]], similarity[order[~fits]]
    return assigned


def _split(weight: Tensor, ids: Tensor, mean: Tensor, count: int, most: int, seed: int) -> list[Tensor]:
    """`ids`, which come shuffled, in up to `count` groups of at most `most`."""
    if count == 1:
        return [ids]
    centroids = _centroids(_directions(weight, ids[: count * SAMPLE_PER_CLUSTER], mean), count, seed)
    room = np.full(count, most)
    similarities = (_directions(weight, chunk, mean) @ centroids.T for chunk in ids.split(CHUNK_ROWS))
    assigned = torch.from_numpy(
        np.concatenate([_assign(part.nan_to_num_().cpu().numpy(), room) for part in similarities])
    )
    return [group for group in ids[assigned.argsort(stable=True)].split((most - room).tolist()) if len(group)]


def cluster_labels(weight: Tensor, size: int, seed: int) -> Tensor:
    """(clusters, most) row ids of `weight`, about `size` a cluster, padded with -1.

    The vectors are centred first: what they share moves all of a row's scores alike.
    """
    mean = weight.mean(dim=0)
    groups = [torch.randperm(len(weight), generator=torch.Generator().manual_seed(seed))]
    if len(weight) > FLAT_CLUSTERS * size:
        count = round(math.sqrt(len(weight) / size))
        groups = _split(weight, groups[0], mean, count, math.ceil(2 * len(weight) / count), seed)
    most = SIZE_MULTIPLE * math.ceil(size * ROOM / SIZE_MULTIPLE)
    clusters = [part for ids in groups for part in _split(weight, ids, mean, math.ceil(len(ids) / size), most, seed)]
    members = np.full((len(clusters), most), -1, np.int64)
    for row, cluster in zip(members, clusters, strict=True):
        row[: len(cluster)] = np.sort(cluster.numpy())
    return torch.from_numpy(members).to(weight.device)
