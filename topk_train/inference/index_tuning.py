"""Finds the cheapest search that reaches a recall target.

Costs are counted, not timed, so that the same weights always give the same index.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from topk_train.inference.faiss_index import CodeIndex

MIN_CANDIDATES, CANDIDATE_STEP = 32, 1.2
# Standard errors to spare, so that the target also holds on new queries. It is wide because misses are rare and come in
# clumps, and because the cheapest of many settings tends to be a lucky one.
CONFIDENCE = 3.0
MISSES_LEFT_TO_PROBING = (0.55, 0.25, 0.0)  # Shares of the allowed misses to try; the codes get the rest.
# In units of one byte of codes scanned.
COST_PER_CANDIDATE, COST_PER_CANDIDATE_DIM, COST_PER_PROBE = 5000, 40, 4000
COST_PER_LABEL = 64  # Of exact search, beside one unit for each entry of the table.


@dataclass(frozen=True)
class Effort:
    """The work of one search: the inverted lists that it scans, and the candidates that it scores exactly."""

    probes: int
    candidates: int

    def cost(self, labels_scanned: float, code_bytes: int, dim: int) -> float:
        """Its cost, given how many labels those lists hold."""
        scanning = self.probes * COST_PER_PROBE + labels_scanned * code_bytes
        return scanning + self.candidates * (COST_PER_CANDIDATE + COST_PER_CANDIDATE_DIM * dim)


def exact_cost(labels: int, dim: int) -> float:
    """The cost of scoring every label for one query, in the units of `Effort.cost`."""
    return labels * (dim + COST_PER_LABEL)


def _candidate_counts(k: int, labels: int) -> list[int]:
    """The numbers of candidates to try, in a rising geometric series."""
    most = min(labels, max(1024, 16 * k))
    counts = [min(most, max(MIN_CANDIDATES, 2 * k))]
    while counts[-1] < most:
        counts.append(min(most, round(counts[-1] * CANDIDATE_STEP)))
    return counts


def _places(codes: "CodeIndex", queries: np.ndarray, wanted: np.ndarray, count: int) -> np.ndarray:
    """Where each wanted id stands among its query's `count` proposals, or `count` if it is absent; 0 for id -1."""
    places = np.where(wanted < 0, 0, count)
    for row, proposed in enumerate(codes.propose_for_all(queries, count)):
        columns, found = np.nonzero((wanted[row, :, None] == proposed) & (proposed >= 0))
        places[row, columns] = found
    return places


def _surely_reaches(found: np.ndarray, target: float) -> bool:
    """Whether the recall in the boolean (queries, k) array `found` exceeds the target by more than chance explains."""
    recalls = found.mean(axis=1)
    margin = CONFIDENCE * recalls.std() / len(recalls) ** 0.5
    return bool(recalls.mean() - margin >= target)


def tune(codes: "CodeIndex", labels: int, queries: np.ndarray, wanted: np.ndarray, target: float) -> Effort:
    """The cheapest effort that reaches a recall, or the greatest effort if none does.

    Args:
        codes: The index to tune. Its number of probes is changed.
        labels: The number of labels.
        queries: Shape (rows, dim).
        wanted: The ids that each query should find, shape (rows, k). An id of -1 counts as found.
        target: The share of `wanted` that the candidates must hold.
    """
    counts = _candidate_counts(wanted.shape[1], labels)
    probes_needed, labels_scanned = codes.probing(queries, wanted)
    probes_needed[wanted < 0] = 1

    def cost(effort: Effort) -> float:
        return effort.cost(labels_scanned[effort.probes - 1], codes.code_bytes, queries.shape[1])

    best = Effort(codes.lists, counts[-1])
    coverages = 1 - (1 - target) * np.array(MISSES_LEFT_TO_PROBING)
    fewest_probes = max(1, codes.lists // 256)  # Nearly free, and a hedge when there are few queries to tune on.
    probes_to_try = np.unique(np.quantile(probes_needed, coverages, method="higher").clip(fewest_probes))
    for probes in probes_to_try.tolist():
        affordable = [count for count in counts if cost(Effort(probes, count)) < cost(best)]
        if affordable and _surely_reaches(probes_needed <= probes, target):
            codes.set_probes(probes)
            places = _places(codes, queries, wanted, affordable[-1])
            sufficient = (Effort(probes, count) for count in affordable if _surely_reaches(places < count, target))
            best = next(sufficient, best)
    return best
