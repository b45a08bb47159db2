"""Finds the cheapest search that reaches a recall target.

Costs are counted, not timed, so that the same weights always give the same index.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from topk_train.serving.faiss_index import CodeIndex

MIN_CANDIDATES = 32
CONFIDENCE = 1.645  # One-sided 95%: the target should also hold on queries that the tuning never saw.
# In units of one byte of codes scanned.
COST_PER_CANDIDATE, COST_PER_CANDIDATE_DIM, COST_PER_PROBE = 4000, 12, 4000


@dataclass(frozen=True)
class Effort:
    probes: int
    candidates: int


def _ladder(first: int, last: int, ratio: float) -> list[int]:
    steps = [min(first, last)]
    while steps[-1] < last:
        steps.append(min(last, max(steps[-1] + 1, round(steps[-1] * ratio))))
    return steps


def _places(codes: "CodeIndex", queries: np.ndarray, wanted: np.ndarray, count: int) -> np.ndarray:
    """Where each wanted id stands among its query's `count` proposals, or `count` if it is absent; 0 for id -1."""
    places = np.where(wanted < 0, 0, count)
    for row, query in enumerate(queries):
        columns, found = np.nonzero(wanted[row, :, None] == codes.propose(query, count))
        places[row, columns] = found
    return places


def tune(codes: "CodeIndex", labels: int, queries: np.ndarray, wanted: np.ndarray, target: float) -> Effort:
    """The cheapest effort whose candidates hold `target` of the (queries, k) `wanted` ids, or else the greatest."""
    k, dim = wanted.shape[1], queries.shape[1]
    counts = _ladder(max(MIN_CANDIDATES, 2 * k), min(labels, max(1024, 16 * k)), 1.25)

    def cost(effort: Effort) -> float:
        scanning = effort.probes * (COST_PER_PROBE + labels / codes.lists * codes.code_bytes)
        return scanning + effort.candidates * (COST_PER_CANDIDATE + COST_PER_CANDIDATE_DIM * dim)

    best = Effort(codes.lists, counts[-1])
    for probes in _ladder(max(1, codes.lists // 64), codes.lists, 1.6):
        affordable = [count for count in counts if cost(Effort(probes, count)) < cost(best)]
        if not affordable:
            break
        codes.set_probes(probes)
        # A few queries are enough to dismiss a hopeless setting.
        if (_places(codes, queries[:64], wanted[:64], affordable[-1]) < affordable[-1]).mean() < target - 0.04:
            continue
        places = _places(codes, queries, wanted, affordable[-1])
        for count in affordable:
            recalls = (places < count).mean(axis=1)
            if recalls.mean() - CONFIDENCE * recalls.std() / len(recalls) ** 0.5 >= target:
                best = Effort(probes, count)
                break
    return best
