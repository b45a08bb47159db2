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
                labels = (
                    members[cluster, i] * dim,
                    max(members[cluster, i + 1], 0) * dim,
                    max(members[cluster, i + 2], 0) * dim,
                    max(members[cluster, i + 3], 0) * dim,
                )
                # Each pass over these labels fetches one of the next four.
                at, ahead, last = begin, i + 4, min(i + 8, count)
                while at < end:
                    later = members[cluster, min(ahead, last - 1)] * dim
                    if end - at >= 3 and end - at != 4:
                        three = (rows[at] * dim, rows[at + 1] * dim, rows[at + 2] * dim)
                        outs = (places[at] * size + i, places[at + 1] * size + i, places[at + 2] * size + i)
                        four_dots(weight, labels, hidden, three, out, outs, steps, later)
                        at += 3
                    elif end - at >= 2:
                        two, both = (
                            (rows[at] * dim, rows[at + 1] * dim),
                            (places[at] * size + i, places[at + 1] * size + i),
                        )
                        four_dots(weight, labels, hidden, two, out, both, steps, later)
                        at += 2
                    else:
                        four_dots(
                            weight, labels, hidden, (rows[at] * dim,), out, (places[at] * size + i,), steps, later
                        )
                        at += 1
                    ahead += 1
                for place in range(ahead, last):
                    for j in range(0, dim, LINE):
                        prefetch(weight, members[cluster, place] * dim + j)
            for at in range(begin, end):
                for j in range(steps * DOT_LANES, dim):
                    for i in range(count):
                        out[places[at], i] += hidden[rows[at], j] * weight[members[cluster, i], j]
                for i in range(count, size):
                    out[places[at], i] = -np.inf
