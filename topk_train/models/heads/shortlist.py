"""The approximate head, which scores each row against a few clusters of labels and the batch's true labels.

A row's "support" is the set of labels that the exact loss would push down. The head works well when the labels that
it scores include most of the support, and it measures that share on a few rows now and then (an "audit").
"""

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

AUDIT_ROWS = 32  # An audit scores this many rows against all labels.
MAX_SHARED_LABELS = 2048  # With this limit, the cost of a step stays linear in its rows.
PROBE_GROWTH = 1.25  # An audit that finds too little multiplies the probes by this.
MAX_CLUSTER_SHRINKAGE = 4  # Sharding divides the cluster size by the number of shards, but by no more than this.


class ShortlistSource(LinearSource):
    """Scores each row against three sets of labels, with the current weights.

    - Routed: the members of the clusters whose centroids score highest for the row.
    - Shared: the true labels of the whole batch, or an evenly spaced sample of MAX_SHARED_LABELS of them.
    - Own: the row's own true labels.
    """

    is_exact = False

    def __init__(self, head: "ShortlistHead", hidden: Tensor, truth: Targets) -> None:
        super().__init__(hidden, head.table.weight, first=head.labels.start)
        self.members, self.cluster_of = head.members, head.cluster_of
        probes = min(head.probes, len(head.members))
        self.routes = find_candidates([(0, self.hidden @ head.centroids.T)], CandidateRule(probes)).ids.clamp(min=0)
        self.is_routed = torch.zeros(len(hidden), len(head.members), dtype=torch.bool, device=hidden.device)
        self.is_routed.scatter_(1, self.routes, True)
        self.true_rows, self.true_positions = self.holds(truth.ids).nonzero(as_tuple=True)
        self.true_columns = truth.ids[self.true_rows, self.true_positions] - self.first
        self.true_scores = self._scores_at(self.true_rows, self.true_columns)
        self.truth = truth
        keep_every = math.ceil(len(self.true_columns) * head.shards.size / MAX_SHARED_LABELS)
        self.shared = self.true_columns[:: max(1, keep_every)].unique()

    def _in_target_shape(self, values: Tensor, elsewhere: float) -> Tensor:
        """Place one value for each of this shard's true labels in a tensor shaped like `truth.ids`."""
        return values.new_full(self.truth.ids.shape, elsewhere).index_put_(
            (self.true_rows, self.true_positions), values
        )

    def scores_of(self, ids: Tensor) -> Tensor:
        return self._in_target_shape(self.true_scores, 0) if ids is self.truth.ids else super().scores_of(ids)

    def covers(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return, for each (rows[i], columns[i]) pair, whether that label is a routed or shared label of that row."""
        return self.is_routed[rows, self.cluster_of[columns]] | torch.isin(columns, self.shared)

    def shared_is_routed(self) -> Tensor:
        """Return whether each shared label is also in a row's routed clusters. Shape (rows, shared labels)."""
        return self.is_routed.gather(1, self.cluster_of[self.shared].expand(len(self.hidden), -1))

    def candidates(self, keep: CandidateRule) -> Candidates:
        """Find each row's best scores among its routed, shared and own labels."""
        routed = score_clusters(self.hidden, self.weight, self.members, self.routes)
        # A label must not be a candidate twice, so each set masks the labels that an earlier set has scored.
        shared = (self.hidden @ embedding(self.shared, self.weight).T).masked_fill_(self.shared_is_routed(), -torch.inf)
        is_scored = self.covers(self.true_rows, self.true_columns)
        own = self._in_target_shape(self.true_scores.masked_fill(is_scored, -torch.inf), -torch.inf)
        shared_start, own_start = routed.shape[1], routed.shape[1] + shared.shape[1]
        scores, positions, cut = find_candidates([(0, routed), (shared_start, shared), (own_start, own)], keep)

        # Translate positions in the three sets, laid end to end, back into label ids.
        size, in_routed = self.members.shape[1], positions.clamp(0, shared_start - 1)
        probes = in_routed // size
        ids = self.members.take((self.routes.gather(1, probes) - probes) * size + in_routed) + self.first
        if len(self.shared):
            in_shared = (positions - shared_start).clamp(0, len(self.shared) - 1)
            ids = ids.where(positions < shared_start, self.shared.take(in_shared) + self.first)
        ids = ids.where(positions < own_start, self.truth.ids.gather(1, (positions - own_start).clamp(min=0)))
        return Candidates(scores, ids.masked_fill_(positions < 0, -1), cut)


class ShortlistHead(Head):
    """A head that trains on the labels of each row's best clusters, and so needs a loss with a sparse gradient.

    Args:
        weight: The vectors of this rank's labels, shape (labels, dim).
        num_labels: The number of labels on all shards together.
        shards: The ranks that share the labels.
        cluster_size: The labels in an average cluster.
        probes: The clusters scored for each row at the start, on each shard.
        max_probes: The most probes that audits may raise that to.
        min_support_found: An audit that finds less than this share of the exact support raises the probes.
        max_candidates: The most labels that one row pushes down.
        recluster_every, refresh_every, audit_every: The steps between clusterings, centroid updates and audits.
        seed: The seed of the clustering.
        job: All ranks of the job, which must agree on when to raise the probes.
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
        # into clusters of the full size would miss much of the support. Past the limit, a shard has fewer clusters,
        # so that choosing among them gets cheaper too.
        self.cluster_size = math.ceil(cluster_size / min(shards.size, MAX_CLUSTER_SHRINKAGE))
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
        """Before a training step, cluster the labels again or update the centroids, if either is due."""
        self._audit_is_due = step % self.audit_every == 0
        if not self.labels:
            return
        weight = self.table.weight
        with torch.autocast(weight.device.type, enabled=False):
            # The vectors move fastest at the start, so the first interval is split up.
            early = (self.recluster_every // 4, self.recluster_every // 2)
            is_reclustering = self.members is None or step % self.recluster_every == 0 or step in early
            if is_reclustering:
                self._set_members(cluster_labels(weight, self.cluster_size, self.seed + step, self.centroids))
            if is_reclustering or step % self.refresh_every == 0:
                self.centroids = routing_centroids(weight, self.members)

    def _set_members(self, members: Tensor) -> None:
        clusters, positions = (members >= 0).nonzero(as_tuple=True)
        self.members = members
        self.cluster_of = members.new_empty(len(self.labels)).index_put_((members[clusters, positions],), clusters)

    def training_source(self, surrogate: Surrogate, hidden: Tensor, truth: Targets) -> LinearSource:
        """Return the batch's shortlisted scores, and audit them if that is due."""
        if not surrogate.is_sparse:
            raise UserError(f"head=shortlist needs a sparse loss, and every score counts in {surrogate.name}")
        source = ShortlistSource(self, hidden, truth) if self.labels else self.exact_source(hidden)
        source.is_exact = False  # A shard without labels needs this too, to make the same collective calls.
        if self._audit_is_due:
            self._audit_is_due = False
            self._audit(surrogate, source, truth)
        return source

    def _audit(self, surrogate: Surrogate, source: LinearSource, truth: Targets) -> None:
        """Measure the share of the exact gradient that falls on shortlisted labels, and add probes if it is low."""
        exact = self.exact_source(source.hidden[:AUDIT_ROWS])
        exact.is_exact = False  # The best candidates stand in for a wider support, which saves further passes.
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
            self.probes = min(self.max_probes, math.ceil(self.probes * PROBE_GROWTH))

    def statistics(self) -> dict[str, float]:
        """Return the last audit's share of labels scored, share of the support found, and number of probes."""
        return {f"shortlist/{name}": value for name, value in self._statistics.items()}

    def routing_state(self) -> dict[str, Tensor]:
        """Return the probes, clusters and centroids, for a checkpoint."""
        state = {"probes": torch.tensor(self.probes)}
        return state if self.members is None else {**state, "members": self.members, "centroids": self.centroids}

    def load_routing_state(self, state: dict[str, Tensor]) -> None:
        """Restore what `routing_state` returned."""
        self.probes = int(state.get("probes", self.probes))
        if "members" in state:
            self._set_members(state["members"].to(self.table.weight.device))
            self.centroids = state["centroids"].to(self.table.weight)
