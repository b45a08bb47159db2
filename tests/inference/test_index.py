import numpy as np
import pytest

from topk_train.errors import UserError
from topk_train.inference.index import LabelIndex, build_index, search_recall


def plain_topk(vectors, queries, k):
    scores = queries.astype(np.float64) @ vectors.astype(np.float64).T
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, ids, axis=1), ids


@pytest.fixture(scope="module")
def trained():
    """Clustered vectors of varied norms, a tenth of them tiny, with a large shared bias; queries; and their index."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((50, 30))
    vectors = centres[rng.integers(50, size=6000)] + rng.standard_normal((6000, 30))
    vectors *= rng.lognormal(0, 0.3, (6000, 1)) * np.where(rng.random((6000, 1)) < 0.1, 1e-3, 1)
    queries = centres[rng.integers(50, size=800)] + rng.standard_normal((800, 30))
    vectors, queries = np.c_[vectors, rng.normal(-60, 1, 6000)], np.c_[queries, np.ones(800)]
    vectors, queries = vectors.astype(np.float32), queries.astype(np.float32)
    return vectors, queries[500:], build_index(vectors, queries[:500], 5)


def test_the_target_holds_on_new_queries_and_scores_are_true(trained):
    vectors, queries, index = trained
    scores, ids = index.search(queries, 5)
    expected = plain_topk(vectors, queries, 5)[1]
    assert "FAISS" in index.description and index.recall >= 0.99 and index.latency_ms > 0
    assert (ids[:, :, None] == expected[:, None]).any(axis=2).mean() >= 0.985
    assert scores == pytest.approx(np.einsum("rkd,rd->rk", vectors[ids], queries), abs=1e-4)
    assert index.vectors is vectors


@pytest.mark.parametrize("exact", [False, True])
def test_answers_do_not_depend_on_the_batch_or_on_a_smaller_k(trained, exact):
    _, queries, index = trained
    scores, ids = index.search(queries[:60], 5, exact=exact)
    for row in range(60):
        alone = index.search(queries[row : row + 1], 3, at_least=4, exact=exact)
        assert (alone[0] == scores[row, :4]).all() and (alone[1] == ids[row, :4]).all()


def test_a_larger_k_searches_further(trained):
    vectors, queries, index = trained
    assert index.probes < index.codes.lists / 2
    found, expected = index.search(queries, 100)[1], plain_topk(vectors, queries, 100)[1]
    assert (found[:, :, None] == expected[:, None]).any(axis=2).mean() >= 0.99


def test_labels_that_training_never_saw_are_seldom_scanned():
    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((8000, 16), np.float32), rng.standard_normal((200, 16), np.float32)
    vectors[rng.random(8000) < 0.9] *= 1e-3
    index = build_index(vectors, queries, 5)
    labels_met = index.codes.probing(queries, np.zeros((200, 1), int))[1]
    assert index.recall >= 0.99 and labels_met[index.probes - 1] < 2000


def test_a_saved_index_answers_alike(trained, tmp_path):
    vectors, queries, index = trained
    loaded = LabelIndex.load(tmp_path, index.save(tmp_path), vectors)
    assert (loaded.search(queries, 5)[1] == index.search(queries, 5)[1]).all()
    assert (loaded.description, loaded.recall) == (index.description, index.recall)


def test_equal_scores_go_to_the_lowest_ids(trained):
    for exact in (False, True):
        assert trained[2].search(np.zeros((1, 31)), 4, exact=exact)[1].tolist() == [[0, 1, 2, 3]]


def test_many_equal_vectors_count_as_found():
    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((10, 8)).repeat(100, axis=0), rng.standard_normal((50, 8))
    assert build_index(vectors, queries, 5, kind="ivfpq").recall == 1


def test_fewer_labels_than_k_gives_fewer_columns():
    index = build_index(np.eye(3), np.eye(3), 5)
    assert index.search([[1, 3, 2]], 5)[1].tolist() == [[1, 2, 0]]


def test_a_probe_that_finds_too_few_is_widened():
    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((400, 8)), rng.standard_normal((20, 8))
    index = build_index(vectors, queries, 60, kind="ivfpq")
    index.codes.set_probes(1)
    assert len(index.codes.propose(queries[0].astype(np.float32), 60)) < 60
    for row in index.search(queries, 60)[1]:
        assert row.min() >= 0 and len(set(row)) == 60


@pytest.mark.parametrize("kind", ["exact", "ivfpq"])
def test_ranks_by_inner_product_and_not_by_distance(kind):
    filler = np.random.default_rng(0).normal(0, 0.1, (300, 3))
    for biases, best in [([0, 0], 1), ([10, 0], 0)]:
        vectors = np.r_[np.c_[[[1, 0], [5, 1]], biases], filler]
        assert build_index(vectors, [[1, 0, 1]], 1, kind=kind).search([[1, 0, 1]], 1)[1].tolist() == [[best]]


@pytest.mark.parametrize(("labels", "kind"), [(12, "auto"), (30, "ivfpq")])
def test_too_few_labels_fall_back_to_exact_search_and_say_so(labels, kind, caplog):
    index = build_index(np.eye(labels), np.eye(labels), 5, kind=kind)
    assert index.description.startswith("exact") and f"{labels} labels are too few" in caplog.text


def test_other_layouts_are_converted_and_other_sizes_refused():
    vectors = np.random.default_rng(0).standard_normal((4, 6)).T
    index = build_index(vectors, vectors, 2)
    assert (index.search(vectors, 2)[1] == plain_topk(vectors, vectors, 2)[1]).all()
    with pytest.raises(UserError, match=r"size 4.*\(1, 5\)"):
        index.search(np.ones((1, 5)), 2)


def test_recall_is_measured_when_norms_vary_widely(caplog):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((2000, 16))
    vectors *= np.geomspace(0.01, 100, 2000)[:, None] / np.linalg.norm(vectors, axis=1, keepdims=True)
    queries = rng.standard_normal((50, 16))
    index = build_index(vectors, queries, 100, kind="ivfpq")
    found, expected = index.search(queries, 100)[1], plain_topk(vectors, queries, 100)[1]
    assert index.recall == pytest.approx((found[:, :, None] == expected[:, None]).any(axis=2).mean())
    assert index.recall >= 0.99 and f"recall@100 {index.recall:.4f}" in caplog.text


@pytest.mark.parametrize("kind", ["auto", "ivfpq"])
def test_a_missed_target_is_a_warning(kind, caplog):
    # The codes spend themselves on a huge first coordinate, which the queries ignore.
    rng = np.random.default_rng(0)
    vectors, queries = rng.standard_normal((8000, 16)), rng.standard_normal((40, 16))
    vectors[:, 0] *= 1e7
    queries[:, 0] = 0
    index = build_index(vectors, queries, 5, kind=kind)
    assert "under its target" in caplog.text
    assert index.description.startswith("exact") if kind == "auto" else index.recall < 0.99


def test_a_nan_query_is_named():
    with pytest.raises(UserError, match="row 1: "):
        build_index(np.eye(2), np.eye(2), 1).search([[1, 0], [np.nan, 0]], 1)


def test_recall_counts_ties_with_the_last_place():
    assert search_recall(np.array([[3.0, 2, 1], [3, 2, 2]]), np.array([[3.0, 2, 2], [3, 2, 2]])) == 5 / 6


@pytest.mark.parametrize("options", [{"kind": "hnsw"}, {"recall_target": 99}])
def test_bad_settings_are_refused(options):
    with pytest.raises(UserError, match="must be"):
        build_index(np.eye(2), np.eye(2), 1, **options)
