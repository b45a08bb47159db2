"""The Triton kernel behind `clusters.score_clusters`. A "visit" is one probe of one row."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from topk_train.kernels.precision import allows_tf32

BLOCK_LABELS, BLOCK_DIM = 64, 32
MAX_TURNS = 4  # A cluster's visits are dealt to up to so many programs, since a few clusters get most of them.
INFINITY = tl.constexpr(math.inf)


@triton.jit(do_not_specialize=["probes", "size"])
def _score_clusters(
    hidden: tl.tensor,
    weight: tl.tensor,
    members: tl.tensor,
    visits: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    probes: int,
    size: int,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_VISITS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Multiply a block of one cluster's labels with the rows that visit it, which are visits[starts[cluster] :]."""
    cluster = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK_LABELS + tl.arange(0, BLOCK_LABELS)
    begin, end = tl.load(starts + cluster), tl.load(starts + cluster + 1)
    label = tl.load(members + cluster * size + place, place < size, -1).to(tl.int64)
    along = tl.arange(0, BLOCK_DIM)
    right = weight + label[None, :] * DIM + along[:, None]
    for first in range(begin + tl.program_id(2) * BLOCK_VISITS, end, tl.num_programs(2) * BLOCK_VISITS):
        at = first + tl.arange(0, BLOCK_VISITS)
        visit = tl.load(visits + at, at < end, 0)
        left = hidden + (visit // probes)[:, None] * DIM + along[None, :]
        scores = tl.zeros((BLOCK_VISITS, BLOCK_LABELS), tl.float32)
        for start in range(0, DIM, BLOCK_DIM):
            some_hidden = tl.load(left + start, along[None, :] < DIM - start, 0.0)
            some_weight = tl.load(right + start, (along[:, None] < DIM - start) & (label >= 0)[None, :], 0.0)
            scores = tl.dot(some_hidden, some_weight.to(tl.float32), scores, input_precision=PRECISION)
        scores = tl.where((label >= 0)[None, :], scores, -INFINITY)
        tl.store(out + visit[:, None] * size + place[None, :], scores, (at < end)[:, None] & (place < size)[None, :])


def score_clusters(hidden: Tensor, weight: Tensor, members: Tensor, routes: Tensor, out: Tensor) -> None:
    """Set out[row · probes + probe, i] = hidden[row] · weight[members[routes[row, probe], i]].

    The visits are grouped by cluster, which makes each cluster one small product for the tensor cores.
    """
    clusters, size = members.shape
    visited, visits = routes.flatten().int().sort(stable=True)
    starts = torch.searchsorted(visited, torch.arange(clusters + 1, dtype=torch.int32, device=routes.device))
    block_visits = min(64, max(16, triton.next_power_of_2(len(visits) // clusters)))
    grid = (clusters, triton.cdiv(size, BLOCK_LABELS), min(MAX_TURNS, triton.cdiv(len(routes), block_visits)))
    constants = (weight.shape[1], "tf32" if allows_tf32() else "ieee", block_visits, BLOCK_LABELS, BLOCK_DIM)
    _score_clusters[grid](hidden, weight, members, visits, starts, out, routes.shape[1], size, *constants)
