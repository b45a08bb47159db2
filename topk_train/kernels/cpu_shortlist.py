"""The numba kernel that picks each row's candidates among the labels that the shortlist head has scored for it.

Its torch twin is in `ShortlistSource`, which explains the routed, shared and own labels.
"""

import numpy as np
import torch

from topk_train.kernels.cpu_scan import prune, set_initial_threshold
from topk_train.kernels.jit import claim, helper, join, team_kernel
from topk_train.kernels.simd import MASK_LANES, above_mask, lowest_bit

TASK_ROWS = 8


@helper()
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(source)):
        target[j] = source[j]


@helper()
def _is_covered(label: int, routes: np.ndarray, shared: np.ndarray, groups: tuple[np.ndarray, ...]) -> bool:
    """Return whether a label is in one of the clusters `routes`, or is shared."""
    cluster_of, by_cluster, starts = groups
    cluster, is_covered = cluster_of[label], False
    for route in routes:
        is_covered |= route == cluster
    for at in range(starts[cluster], starts[cluster + 1]):
        is_covered |= shared[by_cluster[at]] == label
    return is_covered


@team_kernel()
def _select(
    team: np.ndarray,
    scores: tuple[np.ndarray, ...],
    labels: tuple[np.ndarray, ...],
    shared: np.ndarray,
    groups: tuple[np.ndarray, ...],
    first: int,
    rule: tuple[int, float, float],
    floats: np.ndarray,
    all_places: np.ndarray,
    results: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    worker = join(team)
    if worker < 0:
        return
    (routed_scores, shared_scores, own_scores), (members, routes, true_ids) = scores, labels
    (cluster_of, by_cluster, starts), (max_kept, radius, max_gap), (best, best_ids, cuts) = groups, rule, results
    line, values, work, limits = floats[worker, 0], floats[worker, 1], floats[worker, 2], floats[worker, 3]
    places, size, shared_start = all_places[worker], members.shape[1], routed_scores.shape[1]
    own_start = shared_start + shared_scores.shape[1]
    while True:
        start = claim(team) * TASK_ROWS
        if start >= len(routes):
            return
        for row in range(start, min(start + TASK_ROWS, len(routes))):
            # The three sets lie end to end in `line`, and each masks the labels that an earlier set has scored.
            _copy(routed_scores[row], line)
            _copy(shared_scores[row], line[shared_start:])
            for cluster in routes[row]:
                for at in range(starts[cluster], starts[cluster + 1]):
                    line[shared_start + by_cluster[at]] = -np.inf
            for j in range(true_ids.shape[1]):
                label = true_ids[row, j] - first
                is_new = 0 <= label < len(cluster_of) and not _is_covered(label, routes[row], shared, groups)
                line[own_start + j] = own_scores[row, j] if is_new else -np.inf

            limits[0], limits[1], count = -np.inf, -np.inf, 0
            set_initial_threshold(line, limits, max_kept, radius, max_gap)
            for block in range(0, len(line), MASK_LANES):
                hits = above_mask(line, block, limits[0])
                while hits:
                    place = block + lowest_bit(hits)
                    values[count], places[count] = line[place], place
                    count, hits = count + 1, hits & (hits - 1)
            count = prune(values, places, limits, count, work, max_kept, radius, max_gap)

            cuts[row], probe = limits[1], 0
            for j in range(count):
                place = places[j]
                if place < shared_start:
                    while place >= (probe + 1) * size:
                        probe += 1
                    label = members[routes[row, probe], place - probe * size] + first
                elif place < own_start:
                    label = shared[place - shared_start] + first
                else:
                    label = true_ids[row, place - own_start]
                best[row, j], best_ids[row, j] = values[j], label
            for j in range(count, best.shape[1]):
                best[row, j], best_ids[row, j] = -np.inf, -1


def select(
    routed_scores: np.ndarray,
    shared_scores: np.ndarray,
    own_scores: np.ndarray,
    members: np.ndarray,
    routes: np.ndarray,
    true_ids: np.ndarray,
    shared: np.ndarray,
    cluster_of: np.ndarray,
    first: int,
    rule: tuple[int, float, float],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of the `Candidates` under `rule`.

    Args:
        routed_scores: The scores of the labels `members[routes]`, shape (rows, probes · cluster size).
        shared_scores: Those of the distinct labels `shared`, shape (rows, shared labels).
        own_scores: Those of `true_ids`, and of the same shape.
        cluster_of: The cluster of each of this shard's labels.
        first: The id of the shard's first label. `true_ids` and the result count from 0, and the others from here.
    """
    clusters = cluster_of[shared]
    by_cluster = clusters.argsort()
    groups = cluster_of, by_cluster, np.searchsorted(clusters[by_cluster], np.arange(len(members) + 1))
    scores, dtype, rows = (routed_scores, shared_scores, own_scores), routed_scores.dtype, len(routes)
    length = -(-sum(part.shape[1] for part in scores) // MASK_LANES) * MASK_LANES
    threads, width = torch.get_num_threads(), min(rule[0], length)
    scratch = np.full((threads, 4, length), -np.inf, dtype), np.empty((threads, length), np.int64)
    results = np.empty((rows, width), dtype), np.empty((rows, width), np.int64), np.empty(rows, dtype)
    _select(scores, (members, routes, true_ids), shared, groups, first, rule, *scratch, results)
    return results
