"""The numba kernel behind `clusters.score_clusters`. A "visit" is one probe of one row."""

import numpy as np

from topk_train.kernels.cpu_groups import ENTRY_MASK, ID_SHIFT, group_entries, group_start
from topk_train.kernels.jit import claim, join, team_kernel
from topk_train.kernels.simd import four_dots
from topk_train.kernels.simd_rows import prefetch_row

VISITS_PER_CLAIM = 96


@team_kernel()
def _score_clusters(
    team: np.ndarray,
    hidden: np.ndarray,
    weight: np.ndarray,
    members: np.ndarray,
    visits: np.ndarray,
    row_of: np.ndarray,
    out: np.ndarray,
) -> None:
    if join(team) < 0:
        return
    size = members.shape[1]
    part = claim(team)
    while part * VISITS_PER_CLAIM < len(visits):
        end, last = group_start(visits, part * VISITS_PER_CLAIM), group_start(visits, (part + 1) * VISITS_PER_CLAIM)
        while end < last:
            begin, end = end, group_start(visits, end + 1)
            labels, count = members[visits[begin] >> ID_SHIFT], size
            while count and labels[count - 1] < 0:
                count -= 1
            for i in range(0, count, 4):
                four_labels = (labels[i], labels[i + 1], labels[i + 2], labels[i + 3])
                # Each call of four_dots also prefetches one of the next four label vectors.
                at, upcoming = begin, i + 4
                while at < end:
                    ahead = labels[upcoming if upcoming < i + 8 and upcoming < count else i]
                    a = visits[at] & ENTRY_MASK
                    if end - at >= 3 and end - at != 4:  # The last four rows go as two pairs.
                        b, c = visits[at + 1] & ENTRY_MASK, visits[at + 2] & ENTRY_MASK
                        four_dots(
                            weight, four_labels, hidden, (row_of[a], row_of[b], row_of[c]), out, (a, b, c), i, ahead
                        )
                        at += 3
                    elif end - at >= 2:
                        b = visits[at + 1] & ENTRY_MASK
                        four_dots(weight, four_labels, hidden, (row_of[a], row_of[b]), out, (a, b), i, ahead)
                        at += 2
                    else:
                        four_dots(weight, four_labels, hidden, (row_of[a],), out, (a,), i, ahead)
                        at += 1
                    upcoming += 1
                while upcoming < i + 8 and upcoming < count:
                    prefetch_row(weight, labels[upcoming])
                    upcoming += 1
            for at in range(begin, end):
                for i in range(count, size):
                    out[visits[at] & ENTRY_MASK, i] = -np.inf
        part = claim(team)


def score_clusters(
    hidden: np.ndarray, weight: np.ndarray, members: np.ndarray, routes: np.ndarray, out: np.ndarray
) -> None:
    """Set out[row · probes + probe, i] = hidden[row] · weight[members[routes[row, probe], i]].

    It works through one cluster at a time, so that each label vector is read from memory once.
    """
    visits = group_entries(routes.reshape(-1), len(members))
    _score_clusters(hidden, weight, members, visits, np.arange(len(routes)).repeat(routes.shape[1]), out)
