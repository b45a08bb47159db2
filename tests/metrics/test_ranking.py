import numpy as np
import pytest
import scipy.sparse
import torch

from topk_train.errors import UserError
from topk_train.metrics import LabelMetrics, RankingMetrics, drop_pairs, propensity_weights
from topk_train.ragged import Ragged


def measure(rankings, truths, ks, weights=(1,) * 8):
    metrics = RankingMetrics(ks, np.array(weights))
    metrics.update(np.array(rankings), Ragged.from_lists(truths))
    return metrics.compute()


def ranking_of(scores, k, dtype=torch.float32):
    from topk_train.losses import linear_topk

    return linear_topk(torch.tensor([scores], dtype=dtype), torch.eye(len(scores), dtype=dtype), k)[1].numpy()


def random_rows(seed, rows=200, labels=40, width=6):
    rng = np.random.default_rng(seed)
    rankings = np.array([rng.permutation(labels)[:width] for _ in range(rows)])
    return rankings, [rng.permutation(labels)[: rng.integers(0, 12)].tolist() for _ in range(rows)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_cutoffs_below_the_largest_k_see_the_best_labels_in_any_float_type(dtype):
    results = measure(ranking_of([0.2, 0.9, 0.5, 0.1], 3, dtype), [[1]], [1, 3])
    assert (results["p@1"], results["p@3"], results["ndcg@3"], results["top1_error"]) == (1, 1 / 3, 1, 0)


def test_nan_scores_are_an_error_and_never_a_hit():
    with pytest.raises(ValueError):
        measure(ranking_of([np.nan] * 3, 1), [[0]], [1])


def test_psp_is_a_ratio_of_sums_however_rows_are_split():
    weights, rankings, truths = np.array([2, 4, 10, 1.5]), [[0, 1], [3, 0]], [[0, 1, 2], [3]]
    together = measure(rankings, truths, [2], weights)
    assert together["psp@2"] == pytest.approx(3.75 / 7.75)

    ranks = [RankingMetrics([2], weights) for _ in range(3)]  # The third rank has no rows.
    for rank, ranking, truth in zip(ranks, rankings, truths, strict=False):
        rank.update(np.array([ranking]), Ragged.from_lists([truth]))
    ranks[2].update(np.empty((0, 2), np.int64), Ragged.from_lists([]))
    ranks[0].sums = sum(rank.sums for rank in ranks)
    assert ranks[0].compute() == pytest.approx(together)


def test_propensity_depends_on_explicit_constants_alone():
    assert propensity_weights(np.array([10]), 1000)[0] == pytest.approx(3.5521, abs=1e-4)
    assert propensity_weights(np.array([10]), 1000, a=0.6, b=2.6)[0] == pytest.approx(3.7860, abs=1e-4)
    assert propensity_weights(np.array([0, 1]), 1).tolist() == [1, 1]
    with pytest.raises(UserError, match="b > 0"):
        propensity_weights(np.array([0]), 10, b=0)


def test_a_row_without_labels_scores_zero_and_is_counted():
    results = measure([[0], [1]], [[0], []], [1])
    assert (results["r@1"], results["ndcg@1"], results["top1_error"]) == (0.5, 0.5, 0.5)
    assert (results["rows"], results["unlabelled_rows"]) == (2, 1)
    assert measure([[0]], [[]], [1])["psp@1"] == 0


@pytest.mark.parametrize("ranking", [[2, 0, 1], [2, 0, 1, -1, -1]])
def test_places_beyond_the_label_count_are_misses(ranking):
    results = measure([ranking], [[1]], [1, 5], weights=[1, 1, 1])
    assert (results["top5_error"], results["p@5"], results["r@5"], results["ndcg@5"]) == (0, 0.2, 1, 0.5)


def test_padding_never_matches_a_label_of_the_row_before():
    assert measure([[0], [-1]], [[2**31 - 1], [7]], [1])["p@1"] == 0


def test_an_unknown_label_is_a_miss_without_propensity():
    results = measure([[0, 1]], [[0, 9]], [2], weights=[3, 5])
    assert (results["r@2"], results["psp@2"]) == (0.5, 1)


def test_filtered_pairs_are_removed_before_the_cut():
    ranking = ranking_of([-1.0, -2.0, -3.0, -4.0], 4)
    filtered = drop_pairs(ranking, Ragged.from_lists([[0]]))
    assert filtered[0, :3].tolist() == [1, 2, 3]
    assert measure(filtered, [[1]], [1])["p@1"] == 1
    assert measure(drop_pairs(ranking, Ragged.from_lists([[]])), [[1]], [1])["p@1"] == 0


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="must be integers"):
        measure([[0.9, 0.1]], [[0]], [1])
    with pytest.raises(UserError, match="no rows"):
        RankingMetrics([1], np.ones(2)).compute()
    with pytest.raises(UserError, match="1 or more"):
        RankingMetrics([0], np.ones(2))


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_napkinxc(seed):
    reference = pytest.importorskip("napkinxc.metrics")
    rankings, truths = random_rows(seed)
    train = np.random.default_rng(seed).random((500, 40)) < np.linspace(0.005, 0.4, 40)
    weights = propensity_weights(train.sum(axis=0), len(train))
    their_weights = reference.Jain_et_al_inverse_propensity(scipy.sparse.csr_matrix(train, dtype=np.float64))
    assert weights == pytest.approx(their_weights)

    results, shown = measure(rankings, truths, range(1, 7), weights), rankings.tolist()
    for name, expected in {
        "p": reference.precision_at_k(truths, shown, k=6),
        "r": reference.recall_at_k(truths, shown, k=6),
        "ndcg": reference.ndcg_at_k(truths, shown, k=6),
        "psp": reference.psprecision_at_k(truths, shown, their_weights, k=6),
    }.items():
        assert [results[f"{name}@{k}"] for k in range(1, 7)] == pytest.approx(expected), name

    by_label = LabelMetrics(2, train.sum(axis=0))
    by_label.update(rankings, Ragged.from_lists(truths))
    assert by_label.compute()["coverage@2"] == pytest.approx(reference.coverage_at_k(truths, shown, k=2)[1])
    assert by_label.compute()["macro_f1@2"] == pytest.approx(reference.macro_f1_measure_at_k(truths, shown, k=2)[1])
