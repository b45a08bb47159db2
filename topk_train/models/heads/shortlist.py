"""The approximate head, which scores each row against a few clusters of labels and the batch's true labels.

A row's "support" is the set of labels that the exact loss would push down. The head works well when the labels that
it scores include most of the support, and it measures that share on a few rows now and then (an "audit").
"""

import math

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.precision import compute_dtype
from topk_train.losses.engine import CAPACITY, evaluate
from topk_train.losses.sources import LinearSource
from topk_train.losses.surrogate import Surrogate, Targets
from topk_train.models.heads.clustering import cluster_labels, routing_centroids
from topk_train.models.heads.exact import Head
from topk_train.models.heads.shortlist_source import ShortlistSource
from topk_train.parallel.ranks import ALONE, Ranks
from topk_train.parallel.tally import Reading, Tally

AUDIT_ROWS = 32  # An audit scores this many rows against all labels.
PROBE_GROWTH = 1.25  # An audit that finds too little multiplies the probes by this.
MAX_CLUSTER_SHRINKAGE = 4  # Sharding divides the cluster size by the number of shards, but by no more than this.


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
        self._audit_sums: Reading | None = None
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
        """Return the batch's shortlisted scores."""
        if not surrogate.is_sparse:
            raise UserError(f"head=shortlist needs a sparse loss, and every score counts in {surrogate.name}")
        source = ShortlistSource(self, hidden, truth) if self.labels else self.exact_source(hidden)
        source.is_exact = False  # A shard without labels needs this too, to make the same collective calls.
        return source

    def audit(self, surrogate: Surrogate, source: LinearSource, truth: Targets, tally: Tally | None) -> None:
        """If it is due, measure the share of the exact gradient that falls on shortlisted labels."""
        if not self._audit_is_due:
            return
        self._audit_is_due = False
        exact = self.exact_source(source.hidden[:AUDIT_ROWS])
        exact.is_exact = False  # The best candidates stand in for a wider support, which saves further passes.
        some_truth = Targets(truth.ids[:AUDIT_ROWS], truth.weights[:AUDIT_ROWS])
        outcome = evaluate(surrogate, exact, some_truth, self.shards, CAPACITY, tally=tally)
        sums: list[Tensor | float] = [0, 0, 0, 0]
        if isinstance(source, ShortlistSource):
            pushes = outcome.coefs.clamp(min=0)
            num_scored = (self.members >= 0).sum(dim=1)[source.routes].sum() + (~source.shared_is_routed()).sum()
            found = pushes.where(source.covers_ids(outcome.ids), 0)
            sums = [found.sum(), pushes.sum(), num_scored, len(source.hidden) * len(self.labels)]
        own_tally = tally or Tally(self.job, source.hidden.device)
        self._audit_sums = own_tally.share(sums)
        if tally is None:
            own_tally.settle()
            self.conclude()

    def conclude(self) -> None:
        """Note the result of this step's audit, if it had one, and add probes if too little was found."""
        if self._audit_sums is None:
            return
        found, support, scored, labels = self._audit_sums.values.sum(axis=0).tolist()
        self._audit_sums = None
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
            self.centroids = state["centroids"].to(self.members.device, compute_dtype(self.table.weight))
