"""Groups label vectors into clusters of similar size, by spherical k-means, for the shortlist head.

The longest vectors are the likeliest to score near the top, so they get the costlier and much better clustering: in
one level, weighted by length, and continued from the previous one. The others are clustered in two levels, at a far
lower cost.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from topk_train.kernels.clusters import SIZE_MULTIPLE
from topk_train.kernels.matmul import inner_products
from topk_train.kernels.precision import compute_dtype, float_blocks
from topk_train.kernels.rows import sum_rows
from topk_train.models.heads.kmeans import assign_with_capacity, kmeans

MAX_SIZE_RATIO = 1.25  # A cluster may be this much larger than the average.
NUM_LONGEST = 2**15  # This many of the longest vectors are clustered in one level.
LENGTH_POWER = 3  # A vector's weight in its centroid is its length to this power.
SAMPLE_PER_CLUSTER = 32
CHUNK_ROWS = 16_384  # At most this many vectors compete for the free slots at once.
CHUNK_SIMILARITIES = 2**21
DEVICE_CHUNK_FACTOR = 16  # Each chunk waits for the device a few times, so it gets larger ones.


def _centred(weight: Tensor, ids: Tensor, mean: Tensor) -> Tensor:
    return embedding(ids, weight).to(mean.dtype).sub_(mean).float()


def _assign_to_centroids(weight: Tensor, ids: Tensor, mean: Tensor, centroids: Tensor, max_size: int) -> Tensor:
    """Choose a centroid for each of `ids`, and none more than `max_size` times. Early ids go first."""
    free_slots = ids.new_full((len(centroids),), max_size)
    step = max(1024, min(CHUNK_ROWS, CHUNK_SIMILARITIES // len(centroids))) * (1 if ids.is_cpu else DEVICE_CHUNK_FACTOR)
    similarities = (inner_products(_centred(weight, chunk, mean), centroids) for chunk in ids.split(step))
    return torch.cat([assign_with_capacity(part.nan_to_num_(0, 0, 0), free_slots) for part in similarities])


def _assign_by_kmeans(weight: Tensor, ids: Tensor, mean: Tensor, count: int, max_size: int, seed: int) -> Tensor:
    """Choose one of `count` groups of at most `max_size` for each of `ids`, around centroids fitted to a sample."""
    if count == 1:
        return torch.zeros_like(ids)
    sample = ids[:: max(1, len(ids) // (count * SAMPLE_PER_CLUSTER))]
    return _assign_to_centroids(weight, ids, mean, kmeans(_centred(weight, sample, mean), count, seed), max_size)


def _mean_and_lengths(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mean vector, and the length of each vector minus that mean, without a copy of the table."""
    # Results go into place. In a list, they would lie between the freed blocks and keep the heap from reusing those.
    mean = weight.new_zeros(weight.shape[1], dtype=compute_dtype(weight))
    for _, block in float_blocks(weight):
        mean += block.sum(dim=0)
    mean /= len(weight)
    squares = mean.new_empty(len(weight))
    for rows, block in float_blocks(weight):
        squares[rows] = block.norm(dim=1).square_() - 2 * (block @ mean)
    return mean, squares.add_(mean @ mean).clamp_(min=0).sqrt_()


def _member_lists(cluster_of: Tensor, max_size: int) -> Tensor:
    """List the labels of each cluster that has any, in increasing order and padded with -1."""
    clusters, labels = cluster_of.sort(stable=True)
    _, clusters, sizes = clusters.unique_consecutive(return_inverse=True, return_counts=True)
    places = torch.arange(len(labels), device=labels.device) - (sizes.cumsum(0) - sizes)[clusters]
    return labels.new_full((len(sizes), max_size), -1).index_put_((clusters, places), labels)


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
    mean, lengths = _mean_and_lengths(weight)
    by_length = lengths.argsort(descending=True, stable=True)
    longest, others = by_length[:NUM_LONGEST], by_length[NUM_LONGEST:]
    max_size = SIZE_MULTIPLE * math.ceil(size * MAX_SIZE_RATIO / SIZE_MULTIPLE)
    cluster_of, total = torch.empty_like(by_length), math.ceil(len(longest) / size)
    if earlier is not None and len(earlier) >= total:
        cluster_of[longest] = _assign_to_centroids(weight, longest, mean, normalize(earlier[:total].float()), max_size)
    else:
        cluster_of[longest] = _assign_by_kmeans(weight, longest, mean, total, max_size, seed)
    if len(others):
        count = max(1, round(math.sqrt(len(others) / size)))
        groups = _assign_by_kmeans(weight, others, mean, count, math.ceil(2 * len(others) / count), seed)
        for ids in others[groups.argsort(stable=True)].split(groups.bincount().tolist()):
            if count := math.ceil(len(ids) / size):
                cluster_of[ids] = total + _assign_by_kmeans(weight, ids, mean, count, max_size, seed)
                total += count
    return _member_lists(cluster_of, max_size)


def routing_centroids(weight: Tensor, members: Tensor) -> Tensor:
    """Compute the vectors, shape (clusters, dim), whose inner products with a row choose its clusters.

    Each has its cluster's mean direction and its members' root-mean-square length, since longer vectors score higher.
    `members` is the result of `cluster_labels`.
    """
    mean, lengths = _mean_and_lengths(weight)
    lengths = lengths[members].masked_fill_(members < 0, 0)
    shares = (lengths / lengths.amax(dim=1, keepdim=True).clamp(min=1e-12)) ** LENGTH_POWER
    offsets = torch.arange(len(members) + 1, device=members.device) * members.shape[1]
    directions = sum_rows(weight, members.flatten(), shares.flatten(), offsets) - shares.sum(dim=1, keepdim=True) * mean
    return normalize(directions) * (lengths.square().sum(dim=1) / (members >= 0).sum(dim=1)).sqrt()[:, None]
