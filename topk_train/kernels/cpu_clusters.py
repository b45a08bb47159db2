"""The compiled scoring of each row against the label clusters that it is routed to."""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import DOT_LANES, LINE, four_dots, prefetch

CHUNKS = 16


@njit(cache=True)
def _visits_by_cluster(routes: np.ndarray, clusters: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort of the flat places in `routes`: each cluster's range, the places, and their rows."""
    starts = np.zeros(clusters + 2, np.int64)
    for row in range(len(routes)):
        for probe in range(routes.shape[1]):
            starts[routes[row, probe] + 2] += 1
    for cluster in range(clusters):
        starts[cluster + 2] += starts[cluster + 1]
    places, rows = np.empty(routes.size, np.int64), np.empty(routes.size, np.int64)
    for row in range(len(routes)):
        for probe in range(routes.shape[1]):
            at = starts[routes[row, probe] + 1]
            places[at], rows[at] = row * routes.shape[1] + probe, row
            starts[routes[row, probe] + 1] += 1
    return starts, places, rows


@njit(cache=True, parallel=True)
def score_clusters(
    hidden: np.ndarray, weight: np.ndarray, members: np.ndarray, routes: np.ndarray, out: np.ndarray
) -> None:
    """out[row · probes + probe, i] = hidden[row] · weight[members[routes[row, probe], i]].

    Goes a cluster at a time, so that each label vector is read from memory once.
    """
    clusters, size = members.shape
    dim = weight.shape[1]
    steps = dim // DOT_LANES
    starts, places, rows = _visits_by_cluster(routes, clusters)
    for chunk in prange(CHUNKS):
        for cluster in range(np.int64(chunk), clusters, CHUNKS):
            begin, end = starts[cluster], starts[cluster + 1]
            count = size if begin < end else 0
            while count and members[cluster, count - 1] < 0:
                count -= 1
            for i in range(0, count, 4):
                for ahead in range(i + 4, min(i + 8, count)):
                    for j in range(0, dim, LINE):
                        prefetch(weight, members[cluster, ahead] * dim + j)
                labels = (
                    members[cluster, i] * dim,
                    max(members[cluster, i + 1], 0) * dim,
                    max(members[cluster, i + 2], 0) * dim,
                    max(members[cluster, i + 3], 0) * dim,
                )
                at = begin
                while at + 3 <= end:
                    three = (rows[at] * dim, rows[at + 1] * dim, rows[at + 2] * dim)
                    outs = (places[at] * size + i, places[at + 1] * size + i, places[at + 2] * size + i)
                    four_dots(weight, labels, hidden, three, out, outs, steps)
                    at += 3
                for last in range(at, end):
                    four_dots(weight, labels, hidden, (rows[last] * dim,), out, (places[last] * size + i,), steps)
            for at in range(begin, end):
                for j in range(steps * DOT_LANES, dim):
                    for i in range(count):
                        out[places[at], i] += hidden[rows[at], j] * weight[members[cluster, i], j]
                for i in range(count, size):
                    out[places[at], i] = -np.inf
