"""The numba kernel behind `clusters.score_clusters`."""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import CACHE_LINE_FLOATS, DOT_LANES, four_dots, prefetch

PARALLEL_CHUNKS = 16


@njit(cache=True)
def _visits_by_cluster(routes: np.ndarray, clusters: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the (row, probe) pairs of `routes`, here called visits, by their cluster with a counting sort.

    Returns:
        Where each cluster's visits start; and for each visit its row of the output, and its row of the batch.
    """
    starts = np.zeros(clusters + 2, np.int64)
    for row in range(len(routes)):
        for probe in range(routes.shape[1]):
            starts[routes[row, probe] + 2] += 1
    for cluster in range(clusters):
        starts[cluster + 2] += starts[cluster + 1]
    out_rows, rows = np.empty(routes.size, np.int64), np.empty(routes.size, np.int64)
    for row in range(len(routes)):
        for probe in range(routes.shape[1]):
            at = starts[routes[row, probe] + 1]
            out_rows[at], rows[at] = row * routes.shape[1] + probe, row
            starts[routes[row, probe] + 1] += 1
    return starts, out_rows, rows


@njit(cache=True, parallel=True)
def score_clusters(
    hidden: np.ndarray, weight: np.ndarray, members: np.ndarray, routes: np.ndarray, out: np.ndarray
) -> None:
    """Set out[row · probes + probe, i] = hidden[row] · weight[members[routes[row, probe], i]].

    It works through one cluster at a time, so that each label vector is read from memory once. Four labels are scored
    against up to three rows at once.
    """
    clusters, size = members.shape
    dim = weight.shape[1]
    steps = dim // DOT_LANES
    starts, out_rows, rows = _visits_by_cluster(routes, clusters)
    for chunk in prange(PARALLEL_CHUNKS):
        for cluster in range(np.int64(chunk), clusters, PARALLEL_CHUNKS):
            begin, end = starts[cluster], starts[cluster + 1]
            count = size if begin < end else 0
            while count and members[cluster, count - 1] < 0:
                count -= 1
            for i in range(0, count, 4):
                label_starts = (
                    members[cluster, i] * dim,
                    max(members[cluster, i + 1], 0) * dim,
                    max(members[cluster, i + 2], 0) * dim,
                    max(members[cluster, i + 3], 0) * dim,
                )
                # Each call of four_dots also prefetches one of the next four label vectors.
                visit, next_label, prefetch_end = begin, i + 4, min(i + 8, count)
                while visit < end:
                    prefetch_start = members[cluster, min(next_label, prefetch_end - 1)] * dim
                    row_start, out_start = rows[visit] * dim, out_rows[visit] * size + i
                    if end - visit >= 3 and end - visit != 4:  # The last four rows go as two pairs.
                        three_rows = (row_start, rows[visit + 1] * dim, rows[visit + 2] * dim)
                        three_outs = (out_start, out_rows[visit + 1] * size + i, out_rows[visit + 2] * size + i)
                        four_dots(weight, label_starts, hidden, three_rows, out, three_outs, steps, prefetch_start)
                        visit += 3
                    elif end - visit >= 2:
                        two_rows = (row_start, rows[visit + 1] * dim)
                        two_outs = (out_start, out_rows[visit + 1] * size + i)
                        four_dots(weight, label_starts, hidden, two_rows, out, two_outs, steps, prefetch_start)
                        visit += 2
                    else:
                        four_dots(weight, label_starts, hidden, (row_start,), out, (out_start,), steps, prefetch_start)
                        visit += 1
                    next_label += 1
                for member in range(next_label, prefetch_end):
                    for j in range(0, dim, CACHE_LINE_FLOATS):
                        prefetch(weight, members[cluster, member] * dim + j)
            # Add the dimensions that do not fill a SIMD vector, and mask the cluster's padding.
            for visit in range(begin, end):
                for j in range(steps * DOT_LANES, dim):
                    for i in range(count):
                        out[out_rows[visit], i] += hidden[rows[visit], j] * weight[members[cluster, i], j]
                for i in range(count, size):
                    out[out_rows[visit], i] = -np.inf
