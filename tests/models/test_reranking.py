"""The second stage's search and evidence, against plain references."""

import numpy as np
import pytest

from topk_train import from_arrays
from topk_train.data.featurizers.words import split_words
from topk_train.models.reranking.name_tables import PhraseTable
from topk_train.models.reranking.source import RowContent
from topk_train.models.reranking.sources.centroids import Centroids
from topk_train.models.reranking.sources.names import Names
from topk_train.models.reranking.sources.neighbours import Neighbours, count_votes
from topk_train.models.reranking.spans import SpacedTexts
from topk_train.models.reranking.sparse_search import InvertedIndex, to_matrix
from topk_train.ragged import Ragged


def sparse_rows(dense):
    rows, ids = np.nonzero(dense)
    offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
    return Ragged(offsets, ids.astype(np.int32), dense[rows, ids].astype(np.float32))


def random_matrix(rng, rows, width=30):
    return rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.15)


def described(source, rows, label):
    """The evidence for one label in the first row, by column."""
    evidence = source.look_up(rows).evidence(np.array([0]), np.array([label]))
    return dict(zip(source.columns, evidence[0].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_search_within_its_bounds_equals_a_dense_product(seed):
    rng = np.random.default_rng(seed)
    items, queries = random_matrix(rng, 200), random_matrix(rng, 20)
    queries[3] = 0
    ids, scores = InvertedIndex.build(sparse_rows(items), 30, 200).search(sparse_rows(queries), 7, 10**4)

    products = queries @ items.T
    expected = -np.sort(-products, axis=1)[:, :7]
    np.testing.assert_allclose(scores, expected.clip(0), atol=1e-5)
    np.testing.assert_array_equal(ids, np.where(expected > 0, np.argsort(-products, axis=1)[:, :7], -1))


def test_a_query_reads_no_more_postings_than_its_budget_and_the_rare_terms_first():
    items = np.zeros((1000, 3))
    items[:, 0], items[:500, 1], items[7, 2] = np.linspace(1, 2, 1000), 1, 1
    index = InvertedIndex.build(sparse_rows(items), 3, max_postings=50)
    assert index.postings.row(0).tolist() == list(range(950, 1000))
    ids = index.search(Ragged.from_lists([[0, 1, 2]]), count=1000, budget=60)[0][0]
    assert 7 in ids and 50 <= (ids >= 0).sum() <= 51


def test_votes_by_hand():
    found = count_votes(np.array([[1, 0, -1]]), np.array([[0.8, 0.4, 0]]), Ragged.from_lists([[2, 5], [5]]))
    assert found.proposed[0, :3].tolist() == [5, 2, -1]
    five, two, other = found.evidence(np.zeros(3, np.int64), np.array([5, 2, 3]))
    np.testing.assert_allclose(five[:5], [1, 1, 0.8, 1, np.log(2.2)], rtol=1e-6)
    np.testing.assert_allclose(two[:4], [0.2**0.5, 257**-0.5, 0.4, 0.5**0.5], rtol=1e-6)
    assert not other.any()


def test_centroid_cosines_equal_dense_ones():
    rng = np.random.default_rng(0)
    dataset = from_arrays(to_matrix(sparse_rows(np.abs(random_matrix(rng, 80))), 30), rng.integers(4, size=80))
    train, val = (to_matrix(split.features.bags, 30).toarray() for split in (dataset.train, dataset.val))
    means = to_matrix(dataset.train.labels, 4).toarray().T @ train
    expected = val @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
    rows, labels = np.divmod(np.arange(expected.size), 4)
    found = Centroids.build(dataset).look_up(RowContent(dataset.val.features.bags))
    np.testing.assert_allclose(found.evidence(rows, labels)[:, 0], expected.ravel(), atol=1e-5)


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
    mentions = table.find(SpacedTexts(texts))
    found = to_matrix(mentions.phrases, len(table.keys)).toarray()[:, table.phrase_of_name]

    def count(text, name):
        return sum(text[start : start + len(name)] == name for start in range(len(text)))

    expected = [[count(split_words(text), split_words(name)) for name in names] for text in texts]
    assert found.any() and found.tolist() == expected


def test_equal_grams_and_no_others_have_equal_keys():
    texts = ["abcab abc", "", "x", "cab 茶 abc"]
    spaced = [" ".join(["", *split_words(text), ""]) for text in texts]
    plain = [(row, text[start : start + 4]) for row, text in enumerate(spaced) for start in range(len(text) - 3)]
    grams = SpacedTexts(texts).grams()
    assert grams.rows.tolist() == [row for row, _ in plain]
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


def test_labels_that_are_codes_give_no_names():
    assert Names.build(from_arrays(["green tea", "black ink"] * 5, ["x17", "y23"] * 5)) is None
