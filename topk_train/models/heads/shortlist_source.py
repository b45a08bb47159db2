"""The scores that a training step of the shortlist head sees."""

import math
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule, Candidates, find_candidates
from topk_train.kernels.clusters import score_clusters
from topk_train.kernels.matmul import inner_products
from topk_train.losses.sources import LinearSource
from topk_train.losses.surrogate import Targets
from topk_train.models.table import Table
from topk_train.parallel.ranks import Ranks

MAX_SHARED_LABELS = 2048  # With this limit, the cost of a step stays linear in its rows.


class ClusteredLabels(Protocol):
    """What a `ShortlistSource` reads of its head."""

    table: Table
    labels: range
    shards: Ranks
    members: Tensor
    cluster_of: Tensor
    centroids: Tensor
    probes: int


class ShortlistSource(LinearSource):
    """Scores each row against three sets of labels, with the current weights.

    - Routed: the members of the clusters whose centroids score highest for the row.
    - Shared: the true labels of the whole batch, or an evenly spaced sample of MAX_SHARED_LABELS of them.
    - Own: the row's own true labels.
    """

    is_exact = False

    def __init__(self, head: ClusteredLabels, hidden: Tensor, truth: Targets) -> None:
        super().__init__(hidden, head.table.weight, first=head.labels.start)
        self.members, self.cluster_of, self.truth = head.members, head.cluster_of, truth
        rule = CandidateRule(min(head.probes, len(head.members)))
        self.routes = find_candidates([(0, inner_products(self.hidden, head.centroids))], rule).ids.clamp(min=0)
        self.true_scores = super().scores_of(truth.ids)
        self.shared = self._shared_columns(MAX_SHARED_LABELS / head.shards.size)

    def _shared_columns(self, limit: float) -> Tensor:
        """List the shared labels in order. To keep a fixed shape, the torch form repeats some and pads with `width`."""
        if runtime.is_compiled(self.hidden):
            all_columns = self.truth.ids.numpy().ravel() - self.first
            held = all_columns[(all_columns >= 0) & (all_columns < self.width)]
            held = np.sort(held[:: max(1, math.ceil(len(held) / limit))])
            return torch.from_numpy(held[np.diff(held, prepend=-1) > 0])
        is_held = self.holds(self.truth.ids).flatten()
        keep_every = (is_held.sum(dtype=torch.float64) / limit).ceil().long().clamp(min=1)
        is_shared = is_held & ((is_held.cumsum(0) - 1) % keep_every == 0)
        return (self.truth.ids.flatten() - self.first).where(is_shared, self.width).sort().values[: math.ceil(limit)]

    @cached_property
    def is_routed(self) -> Tensor:
        """Whether each row is routed to each cluster. Shape (rows, clusters)."""
        return self.routes.new_zeros(len(self.routes), len(self.members), dtype=torch.bool).scatter_(1, self.routes, 1)

    def scores_of(self, ids: Tensor) -> Tensor:
        return self.true_scores if ids is self.truth.ids else super().scores_of(ids)

    def covers(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return, for each (rows[i], columns[i]) pair, whether that label is a routed or shared label of that row."""
        is_shared = torch.searchsorted(self.shared, columns, right=True) > torch.searchsorted(self.shared, columns)
        return self.is_routed[rows, self.cluster_of[columns]] | is_shared

    def covers_ids(self, ids: Tensor) -> Tensor:
        """Return `covers` for label ids of shape (rows, any). The result is arbitrary for ids that are not held."""
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        return self.covers(rows, (ids - self.first).clamp(0, self.width - 1))

    def shared_is_routed(self) -> Tensor:
        """Return whether each entry of `shared` is in a row's routed clusters, or is padding. Shape (rows, shared)."""
        is_padding = (self.shared == self.width) | (pad(self.shared, (1, 0), value=-1).diff() == 0)
        clusters = self.cluster_of[self.shared.clamp(max=self.width - 1)]
        return self.is_routed.gather(1, clusters.expand(len(self.hidden), -1)) | is_padding

    def candidates(self, keep: CandidateRule) -> Candidates:
        """Find each row's best scores among its routed, shared and own labels."""
        routed = score_clusters(self.hidden, self.weight, self.members, self.routes)
        shared_vectors = embedding(self.shared.clamp(max=self.width - 1), self.weight).to(self.dtype)
        shared = inner_products(self.hidden, shared_vectors)
        if not runtime.is_compiled(self.hidden):
            return self._select(routed, shared, keep)
        labels = (self.members, self.routes, self.truth.ids.contiguous(), self.shared, self.cluster_of, self.first)
        rule = keep.size, float(keep.radius), float(keep.reach)
        found = runtime.run("cpu_shortlist", "select", routed, shared, self.true_scores, *labels, rule)
        return Candidates(*map(torch.from_numpy, found))

    def _select(self, routed: Tensor, shared: Tensor, keep: CandidateRule) -> Candidates:
        """Pick the candidates in plain torch, from the scores of the routed and of the shared labels."""
        # A label must not be a candidate twice, so each set masks the labels that an earlier set has scored.
        shared.masked_fill_(self.shared_is_routed(), -torch.inf)
        own = self.true_scores.where(self.holds(self.truth.ids) & ~self.covers_ids(self.truth.ids), -torch.inf)
        shared_start, own_start = routed.shape[1], routed.shape[1] + shared.shape[1]
        scores, positions, cut = find_candidates([(0, torch.cat([routed, shared, own], dim=1))], keep)

        # Translate positions in the three sets, laid end to end, back into label ids.
        size, in_routed = self.members.shape[1], positions.clamp(0, shared_start - 1)
        probes = in_routed // size
        ids = self.members.take((self.routes.gather(1, probes) - probes) * size + in_routed)
        in_shared = (positions - shared_start).clamp(0, len(self.shared) - 1)
        ids = ids.where(positions < shared_start, self.shared.take(in_shared)) + self.first
        ids = ids.where(positions < own_start, self.truth.ids.gather(1, (positions - own_start).clamp(min=0)))
        return Candidates(scores, ids.masked_fill_(positions < 0, -1), cut)
