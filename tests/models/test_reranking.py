"""The second stage's search and evidence, against plain references."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from topk_train import from_arrays
from topk_train.data.featurizers.words import split_words
from topk_train.inference.second_stage import SecondStage
from topk_train.losses import EntropyLk, surrogate_loss
from topk_train.models.reranking import loops, stored_rows
from topk_train.models.reranking.name_tables import PhraseTable
from topk_train.models.reranking.network_fitting import SMOOTHING, smooth_lk_gradient, weight_gradients
from topk_train.models.reranking.reranker import Reranker, build_sources
from topk_train.models.reranking.source import RowContent
from topk_train.models.reranking.sources.centroids import Centroids
from topk_train.models.reranking.sources.companions import Companions
from topk_train.models.reranking.sources.cues import Cues
from topk_train.models.reranking.sources.names import Names
from topk_train.models.reranking.sources.neighbours import Neighbours, count_votes
from topk_train.models.reranking.spans import SpacedTexts
from topk_train.models.reranking.sparse_search import InvertedIndex, heaviest
from topk_train.ragged import Ragged


def sparse_rows(dense, dtype=np.float32):
    rows, ids = np.nonzero(dense)
    offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
    return Ragged(offsets, ids.astype(np.int32), dense[rows, ids].astype(dtype))


def dense_rows(rows, width):
    values = np.ones(len(rows.ids)) if rows.values is None else rows.values.astype(float)
    return csr_array((values, rows.ids, rows.offsets), shape=(len(rows), width)).toarray()


def random_matrix(rng, rows, width=30):
    return rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.15)


def described(source, rows, label):
    """The evidence for one label in the first row, by column."""
    evidence = source.look_up(rows).evidence(np.array([[label]]))
    return dict(zip(source.columns, evidence[0, 0].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_the_heaviest_entries_are_those_of_a_sort_at_length_one(seed):
    rng = np.random.default_rng(seed)
    rows = np.array([rng.permutation(30) * rng.choice([-1, 1], 30) * scale for scale in (0, 1e-30, 1, 1e30)])
    expected = np.where(np.abs(rows) >= np.sort(np.abs(rows))[:, -6:-5], rows, 0)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True).clip(1e-99)
    np.testing.assert_allclose(dense_rows(heaviest(sparse_rows(rows), 6), 30), 127 * expected, atol=0.501)


@pytest.mark.parametrize("seed", range(3))
def test_search_within_its_bounds_equals_a_dense_product(seed):
    rng = np.random.default_rng(seed)
    items, queries = (
        heaviest(sparse_rows(random_matrix(rng, rows) * (np.arange(rows) != 3)[:, None]), 30) for rows in (200, 20)
    )
    ids, scores = InvertedIndex.build(items, 30).search(queries, 7, 10**4)

    products = dense_rows(queries, 30) @ dense_rows(items, 30).T / 127**2
    np.testing.assert_allclose(scores, (-np.sort(-products, axis=1)[:, :7]).clip(0))
    np.testing.assert_allclose(scores, np.take_along_axis(products, ids, axis=1) * (ids >= 0))
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in ids)


def test_a_query_reads_no_more_postings_than_its_budget_and_the_heaviest_first():
    items = np.zeros((120, 2))
    items[:, 0], items[7, 1] = np.arange(1, 121), 1
    index = InvertedIndex.build(sparse_rows(items, np.int8), 2)
    ids = index.search(sparse_rows(np.array([[90, 90]]), np.int8), count=120, budget=60)[0][0]
    assert set(range(63, 120)) | {7} <= set(ids) and (ids >= 0).sum() <= 60


def test_votes_by_hand():
    found = count_votes(np.array([[1, 0, -1]]), np.array([[0.8, 0.4, 0]]), Ragged.from_lists([[2, 5], [5]]), 6)
    assert found.proposed[0, :3].tolist() == [5, 2, -1]
    five, two, other = found.evidence(np.array([[5, 2, 3]]))[0]
    np.testing.assert_allclose(five, [1, 1, (33 / 34) ** 0.5, 0.8, 1, 1.2**0.5])
    np.testing.assert_allclose(two, [0.2**0.5, 257**-0.5, 34**-0.5, 0.4, 0.5**0.5, 0.4**0.5])
    assert not other.any()


def test_centroid_cosines_equal_dense_ones():
    rng = np.random.default_rng(0)
    dataset = from_arrays(csr_array(np.abs(random_matrix(rng, 80))), rng.integers(4, size=80))
    train, val = (dense_rows(split.features.bags, dataset.num_features) for split in (dataset.train, dataset.val))
    means = dense_rows(dataset.train.labels, 4).T @ train
    expected = val @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
    found = Centroids.build(dataset).look_up(RowContent(dataset.val.features.bags))
    np.testing.assert_allclose(found.evidence(np.tile(np.arange(4), (len(val), 1)))[..., 0], expected, atol=0.01)


def test_the_stored_rows_get_shorter_and_then_fewer_to_stay_within_their_bound(monkeypatch):
    values = np.random.default_rng(0).uniform(1, 2, (43, 50))  # An entry that rounds to 0 would not be kept.
    dataset = from_arrays(csr_array(values), list(range(43)))
    count = len(dataset.train)
    for entries, rows, length in [(10**6, count, 50), (40 * count, count, 40), (100, 10, 32)]:
        monkeypatch.setattr(stored_rows, "USUAL_ENTRIES", entries)
        monkeypatch.setattr(stored_rows, "MOST_ROWS", rows)
        stored = stored_rows.StoredRows.of(dataset)
        assert stored.bags.lengths.tolist() == [length] * rows
        assert stored.labels.ids.tolist() == dataset.train.labels.ids[stored.places].tolist()


def phrases(count, seed):
    rng, words = np.random.default_rng(seed), ["tea", "green", "绿", "茶", "été", "ink", "oak", "desk", "teapot"]
    texts = [" ".join(rng.choice(words, size)) for size in rng.integers(2, 9, count)]
    return texts, [text.split()[:2] for text in texts]


def findings(sources, dataset):
    content = RowContent(dataset.val.features.bags, dataset.val.texts)
    labels = np.tile(np.arange(-1, dataset.num_labels), (len(dataset.val), 1))
    found = [source.look_up(content) for source in sources]
    return np.hstack([each.proposed for each in found]), np.dstack([each.evidence(labels) for each in found])


def test_plain_and_compiled_loops_give_the_same_bits(monkeypatch):
    dataset, results = from_arrays(*phrases(60, 0), validation=phrases(5, 1)), []
    for threshold in (10**18, 0):
        monkeypatch.setattr(loops, "ROWS_BEFORE_COMPILING", threshold)
        results.append(findings(build_sources(dataset), dataset))
    assert results[0][1].shape[2] == sum(
        len(source.columns) for source in (Neighbours, Centroids, Cues, Names, Companions)
    )
    np.testing.assert_equal(*results)


def test_extended_sources_equal_those_of_all_rows():
    whole = from_arrays(*phrases(60, 0), validation=phrases(5, 1))
    old, new = (replace(whole, train=whole.train.take(rows)) for rows in np.split(np.arange(60), [40]))
    extended, expected = Reranker(tuple(build_sources(old)), None, 5).extended(new).sources, build_sources(whole)
    np.testing.assert_array_equal(extended[3].counts, expected[3].counts)
    np.testing.assert_allclose(findings(extended[1:3], whole)[1], findings(expected[1:3], whole)[1], atol=0.02)
    bags = dense_rows(extended[0].stored_split().features.bags, whole.num_features)
    np.testing.assert_allclose(bags, dense_rows(whole.train.features.bags, whole.num_features), atol=0.01)


def test_cues_equal_dense_shares():
    rng = np.random.default_rng(0)
    dataset = from_arrays(csr_array(np.abs(random_matrix(rng, 80))), rng.integers(4, size=80))
    train, val = (dense_rows(split.features.bags, dataset.num_features) for split in (dataset.train, dataset.val))
    shares = train.T @ dense_rows(dataset.train.labels, 4) / (train.sum(axis=0) + 2 * train[train > 0].mean())[:, None]
    weighted = val[:, :, None] * shares
    expected = np.dstack([((weighted > 0) * shares).max(axis=1), weighted.max(axis=1), val**2 @ shares])
    found = Cues.build(dataset).look_up(RowContent(dataset.val.features.bags))
    np.testing.assert_allclose(found.evidence(np.tile(np.arange(4), (len(val), 1))) ** 2, expected, atol=0.015)


def test_companions_equal_dense_shares():
    rng = np.random.default_rng(0)
    labels = [rng.choice(7, 3, replace=False, p=np.arange(1, 8) / 28).tolist() for _ in range(90)]
    dataset = from_arrays(csr_array(np.ones((90, 2))), labels)
    together = (marks := dense_rows(dataset.train.labels, 7)).T @ marks
    shares = together / (np.diag(together)[:, None] + 2) * (1 - np.eye(7))
    order = np.array([3, 6, 0, 5, 1, 2])
    found = Companions.build(dataset).look_up(RowContent(texts=[""])).evidence(np.append(order, -1)[None])[0, :-1]
    expected = np.column_stack([shares[3], 1 / np.arange(1, 6) @ shares[order[:5]]])[order]
    np.testing.assert_allclose(found, np.sqrt(expected), atol=0.02)


@pytest.mark.parametrize("k", [1, 4])
def test_the_networks_gradients_are_those_of_autograd_and_smooth_lk(k):
    rng = np.random.default_rng(k)
    inputs, targets = rng.normal(size=(2, 30, 5)), rng.random((6, 10)) * (np.arange(10) < 2)
    weights = [rng.normal(size=shape) for shape in [(2, 5, 3), (2, 3, 1), (2, 5, 1)]]
    padding = np.where(np.arange(10) < 8, 0, -np.inf)
    found = weight_gradients(inputs, weights, lambda s: smooth_lk_gradient(s.reshape(6, 10) + padding, targets, k))

    x, hidden, output, linear = (torch.tensor(array, requires_grad=True) for array in [inputs, *weights])
    scores = ((x @ hidden).relu() @ output + x @ linear).view(6, 10) + torch.tensor(padding)
    surrogate_loss(EntropyLk(k, SMOOTHING), scores, torch.tensor(targets), reduction="sum").backward()
    for gradient, leaf in zip(found, (hidden, output, linear), strict=True):
        np.testing.assert_allclose(gradient, leaf.grad, atol=0.01 * float(leaf.grad.abs().max()))


def test_dense_rows_have_no_neighbours_and_no_names():
    dataset = from_arrays(np.eye(10), list("ababababab"))
    assert [source.build(dataset) for source in (Neighbours, Centroids, Names)] == [None] * 3


@pytest.mark.parametrize("seed", range(3))
def test_mentions_equal_a_plain_search(seed):
    rng, words = np.random.default_rng(seed), ["tea", "Green", "绿", "茶", "été", "c++"]
    names, texts = (
        [" ".join(rng.choice(words, size)) for size in rng.integers(*span, 12)] for span in [(1, 4), (0, 9)]
    )
    table = PhraseTable.build([SpacedTexts(names[:5]), SpacedTexts(names[5:])])
    mentions = table.find(SpacedTexts(texts))[0]
    found = dense_rows(Ragged(mentions.offsets, mentions.ids, mentions.counts), len(table.phrases))
    found = found[:, table.phrase_of_name]

    def count(text, name):
        return sum(text[start : start + len(name)] == name for start in range(len(text)))

    expected = [[count(split_words(text), split_words(name)) for name in names] for text in texts]
    assert found.any() and found.tolist() == expected


def test_equal_grams_and_no_others_have_equal_keys():
    texts = ["abcab abc", "", "x", "cab 茶 abc"]
    spaced = [" ".join(["", *split_words(text), ""]) for text in texts]
    plain = [(row, text[start : start + 4]) for row, text in enumerate(spaced) for start in range(len(text) - 3)]
    grams = SpacedTexts(texts).grams
    assert np.repeat(range(4), np.diff(grams.offsets)).tolist() == [row for row, _ in plain]
    assert (grams.keys[:, None] == grams.keys).tolist() == [[a == b for _, b in plain] for _, a in plain]


@pytest.fixture
def names():
    texts = ["green tea is hot", "a cup of tea", "tea time", "an old automobile", "ink"]
    labels = ["green", "tea", "clock", "car", "pen"]
    label_texts = {"green": "green tea", "tea": "tea (drink)", "clock": "", "car": "car, automobile", "pen": "fountain"}
    dataset = from_arrays(texts, labels, validation=(texts, labels), label_texts=label_texts)
    return Names.build(dataset), dataset.label_names.index


def test_a_name_is_described_by_its_place_and_its_record(names):
    source, id_of = names
    rows = RowContent(texts=["I like GREEN tea"])
    green, tea, pen = (described(source, rows, id_of(label)) for label in ("green", "tea", "pen"))
    assert (green["stands_alone"], tea["stands_alone"], pen["mentions"]) == (1, 0, 0)
    assert green["earliness"] == pytest.approx(3**-0.5) and green["gram_share"] == pytest.approx(1)
    # Three training texts mention tea, and one has that label. In all, three of five mentions are right.
    assert np.exp(tea["precision"]) == pytest.approx((1 + 4 / 7) / (3 + 1))


@pytest.mark.parametrize(("text", "label"), [("two automobiles", "car"), ("a CLÖCK", "clock"), ("fountian", "pen")])
def test_any_name_proposes_its_label_even_in_part(names, text, label):
    source, id_of = names
    assert source.look_up(RowContent(texts=[text])).proposed[0, 0] == id_of(label)


def test_reasons_name_the_match_and_the_similar_rows():
    texts, labels = ["green tea", "black tea", "blue ink", "an automobile"], ["tea", "tea", "ink", "car"]
    dataset = from_arrays(texts, labels, validation=(["green tea"], ["tea"]), label_texts={"tea": "chai, tea"})
    dataset = replace(dataset, train=replace(dataset.train, ids=["a", 7, None, "d"]))
    stage = SecondStage(Reranker(tuple(build_sources(dataset)), None, 5), None)
    content = RowContent(dataset.val.features.bags, dataset.val.texts)
    ids = [np.array([dataset.label_names.index(label) for label in ("tea", "car")])]
    tea, car = stage.reasons(content, ids, dataset.label_texts)[0]
    assert tea["name_match"] == {"name": "tea", "share": 1} and car == {"similar_rows": []}
    assert [row["id"] for row in tea["similar_rows"]] == ["a", 7] and tea["similar_rows"][0]["similarity"] > 0.99


def test_labels_own_strings_are_names_even_if_only_a_part_stands_in_the_texts():
    assert Names.build(from_arrays(["green tea", "black ink"] * 5, ["db:tea_1", "db:ink_2"] * 5)) is not None


def test_labels_that_are_codes_give_no_names():
    assert Names.build(from_arrays(["green tea", "black ink"] * 5, ["x17", "y23"] * 5)) is None
