"""The compiled scoring of each row against the label clusters that it is routed to."""

import numpy as np
from numba import njit, prange

LANES = 16


@njit(cache=True, inline="always", fastmath={"reassoc", "contract"})
def _four_by_two(w0, w1, w2, w3, h0, h1, out0, out1, at):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """Eight inner products at once, so that each loaded value is used several times."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
    for j in range(len(h0)):
        x, y = h0[j], h1[j]
        a0, a1, a2, a3 = a0 + w0[j] * x, a1 + w1[j] * x, a2 + w2[j] * x, a3 + w3[j] * x
        b0, b1, b2, b3 = b0 + w0[j] * y, b1 + w1[j] * y, b2 + w2[j] * y, b3 + w3[j] * y
    out0[at], out0[at + 1], out0[at + 2], out0[at + 3] = a0, a1, a2, a3
    out1[at], out1[at + 1], out1[at + 2], out1[at + 3] = b0, b1, b2, b3


@njit(cache=True, parallel=True, fastmath={"reassoc", "contract"})
def score_clusters(
    hidden: np.ndarray, weight: np.ndarray, members: np.ndarray, routes: np.ndarray, out: np.ndarray
) -> None:
    """out[row, probe · size + i] = hidden[row] · weight[members[routes[row, probe], i]], a cluster at a time."""
    clusters, size = members.shape
    probes = routes.shape[1]
    flat = routes.ravel()
    starts = np.zeros(clusters + 2, np.int64)
    for cluster in flat:
        starts[cluster + 2] += 1
    for cluster in range(clusters):
        starts[cluster + 2] += starts[cluster + 1]
    visitors = np.empty(len(flat), np.int64)
    for visit in range(len(flat)):
        visitors[starts[flat[visit] + 1]] = visit
        starts[flat[visit] + 1] += 1

    for lane in prange(LANES):
        for cluster in range(np.int64(lane), clusters, LANES):
            begin, end, labels = starts[cluster], starts[cluster + 1], members[cluster]
            count = size if begin < end else 0
            while count and labels[count - 1] < 0:
                count -= 1
            for i in range(0, count, 4):
                w0, w1 = weight[labels[i]], weight[labels[min(i + 1, count - 1)]]
                w2, w3 = weight[labels[min(i + 2, count - 1)]], weight[labels[min(i + 3, count - 1)]]
                for at in range(begin, end, 2):
                    row0, probe0 = divmod(visitors[at], probes)
                    row1, probe1 = divmod(visitors[min(at + 1, end - 1)], probes)
                    out0, out1 = out[row0, probe0 * size :], out[row1, probe1 * size :]
                    _four_by_two(w0, w1, w2, w3, hidden[row0], hidden[row1], out0, out1, i)
            for at in range(begin, end):
                row0, probe0 = divmod(visitors[at], probes)
                for i in range(count, size):
                    out[row0, probe0 * size + i] = -np.inf
