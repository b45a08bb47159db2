"""Groups label vectors into clusters of similar size, by spherical k-means, for the shortlist head.

The longest vectors are the likeliest to score near the top, so they get the costlier and much better clustering: in
one level, weighted by length, and continued from the previous one. The others are clustered in two levels, at a far
lower cost.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from topk_train.kernels.clusters import SIZE_MULTIPLE
from topk_train.kernels.rows import sum_rows

MAX_SIZE_RATIO = 1.25  # A cluster may be this much larger than the average.
NUM_LONGEST = 2**15  # This many of the longest vectors are clustered in one level.
LENGTH_POWER = 3  # A vector's weight in its centroid is its length to this power.
SAMPLE_PER_CLUSTER = 32
ITERATIONS = 4
CHUNK_ROWS = 16_384


def _centred(weight: Tensor, ids: Tensor, mean: Tensor) -> Tensor:
    return embedding(ids.to(weight.device), weight).sub_(mean).float()


def _kmeans(sample: Tensor, count: int, seed: int) -> Tensor:
    """Return `count` unit-length centroids of the directions in `sample`."""
    import faiss

    kmeans = faiss.Kmeans(
        sample.shape[1], count, niter=ITERATIONS, spherical=True, seed=seed % 2**31, min_points_per_centroid=1
    )
    kmeans.train(normalize(sample).nan_to_num_().cpu().numpy())
    return torch.from_numpy(kmeans.centroids).to(sample.device)


def _assign_with_capacity(similarity: np.ndarray, free_slots: np.ndarray) -> np.ndarray:
    """Assign each vector to its most similar cluster that has a free slot, and subtract the slots that it takes.

    `similarity` has shape (vectors, clusters). If too many vectors choose a cluster, it takes the most similar ones,
    and the others choose again.
    """
    assigned, waiting = np.empty(len(similarity), np.int64), np.arange(len(similarity))
    while len(waiting):
        if not free_slots.all():
            similarity += np.where(free_slots == 0, -np.inf, 0).astype(np.float32)
        choice = similarity.argmax(axis=1)
        # Sort by the chosen cluster, and within a cluster by decreasing similarity.
        order = np.argsort(-similarity[np.arange(len(choice)), choice])
        order = order[np.argsort(choice[order].astype(np.uint16), kind="stable")]
        demand = np.bincount(choice, minlength=len(free_slots))
        position_in_cluster = np.arange(len(order)) - np.repeat(demand.cumsum() - demand, demand)
        fits = position_in_cluster < free_slots[choice[order]]
        assigned[waiting] = choice
        free_slots -= np.minimum(free_slots, demand)
        waiting, similarity = waiting[order[~fits]], similarity[order[~fits]]
    return assigned


def _group_by_centroid(weight: Tensor, ids: Tensor, mean: Tensor, centroids: Tensor, max_size: int) -> list[Tensor]:
    """Split `ids` into a group of at most `max_size` for each centroid, without empty groups. Early ids go first."""
    free_slots = np.full(len(centroids), max_size)
    step = max(1024, min(CHUNK_ROWS, 2**21 // len(centroids)))
    similarities = ((_centred(weight, chunk, mean) @ centroids.T).nan_to_num_(0, 0, 0) for chunk in ids.split(step))
    assigned = np.concatenate([_assign_with_capacity(part.cpu().numpy(), free_slots) for part in similarities])
    by_cluster = ids[torch.from_numpy(assigned).argsort(stable=True)]
    return [group for group in by_cluster.split((max_size - free_slots).tolist()) if len(group)]


def _split_by_kmeans(weight: Tensor, ids: Tensor, mean: Tensor, count: int, max_size: int, seed: int) -> list[Tensor]:
    """Split `ids` into up to `count` groups of at most `max_size`, around centroids fitted to a sample."""
    if count == 1:
        return [ids]
    sample = ids[:: max(1, len(ids) // (count * SAMPLE_PER_CLUSTER))]
    return _group_by_centroid(weight, ids, mean, _kmeans(_centred(weight, sample, mean), count, seed), max_size)


def _centred_lengths(weight: Tensor, mean: Tensor) -> Tensor:
    """Compute the length of each weight[i] - mean, without a centred copy of the table."""
    squares = torch.linalg.vector_norm(weight, dim=1).square_() - 2 * (weight @ mean) + mean @ mean
    return squares.clamp_(min=0).sqrt_()


def cluster_labels(weight: Tensor, size: int, seed: int, earlier: Tensor | None = None) -> Tensor:
    """Partition the label vectors into clusters of similar direction and size.

    The vectors are centred first, since the part that they share moves all of a row's scores alike.

    Args:
        weight: The label vectors, shape (labels, dim).
        size: The average number of labels in a cluster.
        seed: The seed of k-means.
        earlier: The centroids of the previous clustering, to continue from. Its first clusters, like this one's, are
            those of the longest vectors.

    Returns:
        Each cluster's rows of `weight` in increasing order, shape (clusters, largest allowed size), padded with -1.
    """
    mean = weight.mean(dim=0)
    by_length = _centred_lengths(weight, mean).argsort(descending=True, stable=True).cpu()
    longest, others = by_length[:NUM_LONGEST], by_length[NUM_LONGEST:]
    max_size = SIZE_MULTIPLE * math.ceil(size * MAX_SIZE_RATIO / SIZE_MULTIPLE)
    count = math.ceil(len(longest) / size)
    if earlier is not None and len(earlier) >= count:
        clusters = _group_by_centroid(weight, longest, mean, normalize(earlier[:count].float()), max_size)
    else:
        clusters = _split_by_kmeans(weight, longest, mean, count, max_size, seed)
    if len(others):
        count = max(1, round(math.sqrt(len(others) / size)))
        for ids in _split_by_kmeans(weight, others, mean, count, math.ceil(2 * len(others) / count), seed):
            clusters += _split_by_kmeans(weight, ids, mean, math.ceil(len(ids) / size), max_size, seed)
    members = np.full((len(clusters), max_size), -1, np.int64)
    for row, cluster in zip(members, clusters, strict=True):
        row[: len(cluster)] = np.sort(cluster.numpy())
    return torch.from_numpy(members).to(weight.device)


def routing_centroids(weight: Tensor, members: Tensor) -> Tensor:
    """Compute the vectors, shape (clusters, dim), whose inner products with a row choose its clusters.

    Each has its cluster's mean direction and its members' root-mean-square length, since longer vectors score higher.
    `members` is the result of `cluster_labels`.
    """
    is_member = members >= 0
    sizes, ids = is_member.sum(dim=1), members[is_member]
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    mean = weight.mean(dim=0)
    lengths = _centred_lengths(weight, mean)[members].masked_fill_(~is_member, 0)
    shares = (lengths / lengths.amax(dim=1, keepdim=True).clamp(min=1e-12)) ** LENGTH_POWER
    directions = sum_rows(weight, ids, shares[is_member], offsets) - shares.sum(dim=1, keepdim=True) * mean
    return normalize(directions) * (lengths.square().sum(dim=1, keepdim=True) / sizes[:, None]).sqrt()
