"""The approximate head: each row is scored against a few clusters of labels, and the batch's true labels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule, Candidates, find_candidates
from topk_train.kernels.clusters import score_clusters
from topk_train.losses.engine import evaluate
from topk_train.losses.sources import LinearSource
from topk_train.losses.surrogate import Surrogate, Targets
from topk_train.models.heads.clustering import cluster_labels, routing_centroids
from topk_train.models.heads.exact import Head
from topk_train.parallel.ranks import ALONE, Ranks

AUDIT_ROWS = 32
SHARED_LABELS = 2048
WIDENING = 1.25
MOST_THINNING = 4


class ShortlistSource(LinearSource):
    """A row's candidates, scored with live weights: its routed clusters, the batch's shared labels, and its own.

    The shared labels are true labels of the batch, thinned to SHARED_LABELS so that a step is linear in its rows.
    """

    is_exact = False

    def __init__(self, head: "ShortlistHead", hidden: Tensor, truth: Targets) -> None:
        super().__init__(hidden, head.table.weight, first=head.labels.start)
        self.members, self.cluster_of = head.members, head.cluster_of
        probes = min(head.probes, len(head.members))
        self.routes = find_candidates([(0, self.hidden @ head.centroids.T)], CandidateRule(probes)).ids.clamp(min=0)
        self.is_routed = torch.zeros(len(hidden), len(head.members), dtype=torch.bool, device=hidden.device)
        self.is_routed.scatter_(1, self.routes, True)
        self.true_rows, self.true_places = self.holds(truth.ids).nonzero(as_tuple=True)
        self.true_columns = truth.ids[self.true_rows, self.true_places] - self.first
        self.true_scores = self._scores_at(self.true_rows, self.true_columns)
        self.truth = truth
        stride = math.ceil(len(self.true_columns) * head.shards.size / SHARED_LABELS)
        self.shared = self.true_columns[:: max(1, stride)].unique()

    def _at_truth(self, values: Tensor, elsewhere: float) -> Tensor:
        return values.new_full(self.truth.ids.shape, elsewhere).index_put_((self.true_rows, self.true_places), values)

    def scores_of(self, ids: Tensor) -> Tensor:
        return self._at_truth(self.true_scores, 0) if ids is self.truth.ids else super().scores_of(ids)

    def covers(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Whether the routed and the shared labels include each of these."""
        return self.is_routed[rows, self.cluster_of[columns]] | torch.isin(columns, self.shared)

    def shared_is_routed(self) -> Tensor:
        return self.is_routed.gather(1, self.cluster_of[self.shared].expand(len(self.hidden), -1))

    def candidates(self, keep: CandidateRule) -> Candidates:
        routed = score_clusters(self.hidden, self.weight, self.members, self.routes)
        # No label may be offered twice.
        shared = (self.hidden @ embedding(self.shared, self.weight).T).masked_fill_(self.shared_is_routed(), -torch.inf)
        is_offered = self.covers(self.true_rows, self.true_columns)
        own = self._at_truth(self.true_scores.masked_fill(is_offered, -torch.inf), -torch.inf)
        shared_start, own_start = routed.shape[1], routed.shape[1] + shared.shape[1]
        scores, places, cut = find_candidates([(0, routed), (shared_start, shared), (own_start, own)], keep)

        size, in_routed = self.members.shape[1], places.clamp(0, shared_start - 1)
        probes = in_routed // size
        ids = self.members.take((self.routes.gather(1, probes) - probes) * size + in_routed) + self.first
        if len(self.shared):
            in_shared = (places - shared_start).clamp(0, len(self.shared) - 1)
            ids = ids.where(places < shared_start, self.shared.take(in_shared) + self.first)
        ids = ids.where(places < own_start, self.truth.ids.gather(1, (places - own_start).clamp(min=0)))
        return Candidates(scores, ids.masked_fill_(places < 0, -1), cut)


class ShortlistHead(Head):
    """Routes by the inner product with the clusters' centroids, and audits itself against the exact support.

    Args:
        cluster_size: Labels in an average cluster.
        probes: Clusters scored per row at the start, on each shard.
        max_probes: The most that widening may reach.
        min_support_found: Widen the search when an audit finds less than this share of the exact support.
        max_candidates: The most labels that one row pushes down.
        recluster_every, refresh_every, audit_every: Steps between clusterings, centroid updates and audits.
        job: All ranks of the job, which must agree on when to widen.
    """

    members: Tensor
    cluster_of: Tensor
    centroids: Tensor

    def __init__(
        self,
        weight: Tensor,
        num_labels: int,
        shards: Ranks = ALONE,
        *,
        cluster_size: int,
        probes: int,
        max_probes: int,
        min_support_found: float,
        max_candidates: int,
        recluster_every: int,
        refresh_every: int,
        audit_every: int,
        seed: int = 0,
        job: Ranks = ALONE,
    ) -> None:
        super().__init__(weight, num_labels, shards)
        # A shard holds a part of every neighbourhood, so it needs as many probes, into smaller clusters. Fewer probes
        # into clusters of the full size would miss much of the support. The limit lets routing get cheaper too.
        self.cluster_size = math.ceil(cluster_size / min(shards.size, MOST_THINNING))
        self.capacity = math.ceil(max_candidates / shards.size)
        self.probes, self.max_probes = probes, max(probes, max_probes)
        self.min_support_found = min_support_found
        self.recluster_every, self.refresh_every, self.audit_every = recluster_every, refresh_every, audit_every
        self.seed, self.job = seed, job
        for name in ("members", "cluster_of", "centroids"):
            self.register_buffer(name, None, persistent=False)
        self._audit_is_due = False
        self._statistics: dict[str, float] = {}

    @torch.no_grad()
    def prepare(self, step: int) -> None:
        self._audit_is_due = step % self.audit_every == 0
        if not self.labels:
            return
        weight = self.table.weight
        with torch.autocast(weight.device.type, enabled=False):
            # The vectors move fastest at the start, so the first interval is split up.
            early = (self.recluster_every // 4, self.recluster_every // 2)
            reclusters = self.members is None or step % self.recluster_every == 0 or step in early
            if reclusters:
                self._set_members(cluster_labels(weight, self.cluster_size, self.seed + step, self.centroids))
            if reclusters or step % self.refresh_every == 0:
                self.centroids = routing_centroids(weight, self.members)

    def _set_members(self, members: Tensor) -> None:
        clusters, places = (members >= 0).nonzero(as_tuple=True)
        self.members = members
        self.cluster_of = members.new_empty(len(self.labels)).index_put_((members[clusters, places],), clusters)

    def training_source(self, surrogate: Surrogate, hidden: Tensor, truth: Targets) -> LinearSource:
        if not surrogate.is_sparse:
            raise UserError(f"head=shortlist needs a sparse loss, and every score counts in {surrogate.name}")
        source = ShortlistSource(self, hidden, truth) if self.labels else self.exact_source(hidden)
        source.is_exact = False  # Also on a shard without labels, which must take the same steps as the others.
        if self._audit_is_due:
            self._audit_is_due = False
            self._audit(surrogate, source, truth)
        return source

    def _audit(self, surrogate: Surrogate, source: LinearSource, truth: Targets) -> None:
        exact = self.exact_source(source.hidden[:AUDIT_ROWS])
        exact.is_exact = False  # The best thousand stand for a wider support: no further passes.
        outcome = evaluate(surrogate, exact, Targets(truth.ids[:AUDIT_ROWS], truth.weights[:AUDIT_ROWS]), self.shards)
        rows, columns, coefs = outcome.pairs(exact, torch.ones_like(outcome.loss))
        sums = torch.zeros(4, dtype=torch.float64, device=coefs.device)
        if isinstance(source, ShortlistSource):
            pushes = coefs.clamp(min=0)
            sums[0], sums[1] = pushes[source.covers(rows, columns)].sum(), pushes.sum()
            sums[2] = (self.members >= 0).sum(dim=1)[source.routes].sum() + (~source.shared_is_routed()).sum()
            sums[3] = len(source.hidden) * len(self.labels)
        found, support, scored, labels = self.job.sum(sums).tolist()
        share_found = found / support if support > 0 else 1.0
        self._statistics = {
            "labels_scored": scored / max(1, labels),
            "support_found": share_found,
            "probes": self.probes,
        }
        if share_found < self.min_support_found:
            self.probes = min(self.max_probes, math.ceil(self.probes * WIDENING))

    def statistics(self) -> dict[str, float]:
        return {f"shortlist/{name}": value for name, value in self._statistics.items()}

    def routing_state(self) -> dict[str, Tensor]:
        state = {"probes": torch.tensor(self.probes)}
        return state if self.members is None else {**state, "members": self.members, "centroids": self.centroids}

    def load_routing_state(self, state: dict[str, Tensor]) -> None:
        self.probes = int(state.get("probes", self.probes))
        if "members" in state:
            self._set_members(state["members"].to(self.table.weight.device))
            self.centroids = state["centroids"].to(self.table.weight)
