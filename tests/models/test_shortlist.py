import pytest
import torch
from torch.testing import assert_close

from tests.losses.reference import SURROGATES, random_target, row_losses, value_and_gradients
from topk_train.losses.targets import to_truth
from topk_train.models.heads import clustering
from topk_train.models.heads.shortlist import ShortlistHead

SPARSE = [name for name, surrogate in SURROGATES.items() if surrogate.is_sparse]


def shortlist(weight, **changes):
    options = {"cluster_size": 10, "probes": 2, "max_probes": 64, "min_support_found": 0.0, "max_candidates": 500}
    options |= {"recluster_every": 100, "refresh_every": 10, "audit_every": 1} | changes
    head = ShortlistHead(weight, len(weight), **options)
    head.prepare(0)
    return head


def case(labels=200):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(12, 9, generator=generator) / 3, torch.randn(labels, 9, generator=generator)
    target = random_target(12, labels, generator)
    return hidden.double(), weight.double(), target, to_truth(target, target.shape[:1], labels, -100, average=True)


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("probes", [2, 64])
def test_loss_is_the_plain_one_on_the_offered_labels(name, probes, kernels):
    hidden, weight, target, truth = case()
    head = shortlist(weight.clone(), probes=probes)
    routes = (hidden @ head.centroids.T).topk(min(probes, len(head.members))).indices
    offered = torch.zeros(12, 201, dtype=torch.bool).scatter_(1, head.members[routes].flatten(1) % 201, True)[:, :200]
    offered[:, target[target >= 0]] = True
    assert offered.all() == (probes == 64)

    def masked(h, w):
        return row_losses(SURROGATES[name], (h @ w.T).masked_fill(~offered, -torch.inf), target)

    found = value_and_gradients(lambda h: head(SURROGATES[name], h, truth)[0], hidden)
    assert_close((*found, head.table.pending[0].to_dense(200)), value_and_gradients(masked, hidden, weight))
    assert head.statistics()["shortlist/labels_scored"] == pytest.approx(offered.float().mean().item())


def test_a_row_keeps_its_own_labels_when_the_shared_ones_are_thinned(monkeypatch):
    monkeypatch.setattr("topk_train.models.heads.shortlist_source.MAX_SHARED_LABELS", 2)
    hidden, weight, _, truth = case()
    found = (
        shortlist(weight)
        .training_source(SURROGATES["lk"], hidden, truth)
        .candidates(SURROGATES["l2"].keep(0)._replace(size=200))
    )
    for ids, scores, true, row in zip(found.ids, found.scores, truth.ids, hidden, strict=True):
        offered = ids[ids >= 0]
        assert set(true[true >= 0].tolist()) <= set(offered.tolist()) and len(offered.unique()) == len(offered) < 40
        assert_close(scores[ids >= 0], weight[offered] @ row)


def test_the_search_widens_until_it_finds_the_support():
    hidden, weight, _, truth = case()
    head, shares = shortlist(weight, probes=1, min_support_found=0.99), []
    for step in range(12):
        head.prepare(step)
        head(SURROGATES["lk"], hidden, truth)
        shares.append(head.statistics()["shortlist/support_found"])
    assert shares[0] < 0.9 < 0.99 <= shares[-1] and 1 < head.probes < 30


@pytest.mark.parametrize(("labels", "leading"), [(3, 100), (500, 1000), (3000, 400)])
@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_clusters_hold_each_label_once_and_are_balanced(labels, leading, spread, monkeypatch):
    monkeypatch.setattr(clustering, "NUM_LONGEST", leading)
    weight = 5 + spread * torch.randn(labels, 4, generator=torch.Generator().manual_seed(0))
    members = clustering.cluster_labels(weight, 16, seed=0)
    for found in (members, clustering.cluster_labels(weight, 16, 1, clustering.routing_centroids(weight, members))):
        assert sorted(found[found >= 0].tolist()) == list(range(labels)) and found.shape[1] == 20


def test_clusters_follow_the_directions_of_centred_vectors():
    groups = torch.arange(400) % 2
    weight = 50 + torch.eye(8)[groups] + torch.randn(400, 8, generator=torch.Generator().manual_seed(0)) / 20
    members = clustering.cluster_labels(weight, 200, seed=0)
    assert sorted(groups[row[row >= 0]].unique().tolist() for row in members) == [[0], [1]]
