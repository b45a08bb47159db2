"""The compiled product, Lk solver and shortlist selection, against plain torch."""

import pytest
import torch
from torch.testing import assert_close

from topk_train.kernels import matmul
from topk_train.kernels.runtime import torch_twins
from topk_train.losses import Lk, ranked_lk
from topk_train.losses.engine import evaluate
from topk_train.losses.sources import MatrixSource
from topk_train.losses.targets import to_truth
from topk_train.models.heads.shortlist import ShortlistHead


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rows, labels, dim", [(1, 64, 1), (7, 65, 15), (13, 200, 16), (301, 127, 37), (6, 1000, 130)])
def test_products_of_odd_sizes(rows, labels, dim, threads, monkeypatch):
    monkeypatch.setattr(matmul, "LEAST_PRODUCT", 0)
    generator = torch.Generator().manual_seed(rows)
    hidden, weight = (torch.randint(-9, 9, (size, dim), generator=generator).float() for size in (rows, labels))
    guarded = torch.full((rows + 2, labels), torch.nan)
    assert torch.equal(matmul.inner_products(hidden, weight, guarded[1:-1]), hidden @ weight.T)
    assert guarded[[0, -1]].isnan().all()
    ids = torch.randint(-1, labels + 20, (rows, 3), generator=generator)
    padded = torch.nn.functional.pad(hidden @ weight.T, (10, 11))
    assert torch.equal(matmul.chosen_products(hidden, weight, ids, first=10), padded.gather(1, ids % padded.shape[1]))


def random_truth(rows, labels, generator):
    target = torch.rand(rows, labels, generator=generator) < 2 / labels
    return to_truth(target, target.shape[:1], labels, -100, average=True)


def score_gradient(outcome, labels):
    return torch.zeros(len(outcome.ids), labels + 1).double().scatter_add_(1, outcome.ids + 1, outcome.coefs)[:, 1:]


@pytest.mark.parametrize("loss", [Lk(1), Lk(4), ranked_lk(5), Lk(3, [1, 2, 0])])
@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_the_lk_kernel_agrees_with_the_formula_in_torch(loss, spread, threads):
    generator = torch.Generator().manual_seed(0)
    truth, scores = random_truth(70, 90, generator), 100 + spread * torch.randn(70, 90, generator=generator)
    scores[:9, 2:] = -torch.inf  # These rows have fewer labels than k.
    truth.ids[:9] = truth.ids[:9].clamp(max=1)
    found = evaluate(loss, MatrixSource(scores), truth, capacity=20)
    with torch_twins():
        expected = evaluate(loss, MatrixSource(scores), truth, capacity=20)
    assert_close((found.loss, score_gradient(found, 90)), (expected.loss, score_gradient(expected, 90)))
    assert (found.spill is None) == (spread > 0.01)


def test_a_subclass_of_lk_gets_its_own_formula():
    class Doubled(Lk):
        def solve(self, view, truth, true_scores):
            return super().solve(view, truth._replace(weights=2 * truth.weights), true_scores)

    source, truth = MatrixSource(torch.rand(4, 9)), random_truth(4, 9, torch.Generator().manual_seed(0))
    assert_close(evaluate(Doubled(2), source, truth).loss, 2 * evaluate(Lk(2), source, truth).loss)


@pytest.mark.parametrize("most_shared", [7, 2048])
@pytest.mark.parametrize("max_candidates", [6, 500])
def test_the_shortlist_kernel_agrees_with_its_twin(max_candidates, most_shared, threads, monkeypatch):
    monkeypatch.setattr("topk_train.models.heads.shortlist_source.MAX_SHARED_LABELS", most_shared)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(50, 20, generator=generator) / 9, torch.randn(400, 20, generator=generator)
    options = {"cluster_size": 12, "probes": 3, "max_probes": 3, "min_support_found": 0}
    options |= {"max_candidates": max_candidates, "recluster_every": 9, "refresh_every": 9, "audit_every": 9}
    head, truth = ShortlistHead(weight, 400, **options), random_truth(50, 400, generator)
    head.prepare(1)
    loss, found = head(ranked_lk(3), hidden, truth)
    with torch_twins():
        expected_loss, expected = head(ranked_lk(3), hidden, truth)
    assert_close((loss, score_gradient(found, 400)), (expected_loss, score_gradient(expected, 400)))
