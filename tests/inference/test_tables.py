"""Narrowed tables, their files and the search over them, against plain float arithmetic."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from topk_train.inference import exact_search
from topk_train.inference.index import LabelIndex
from topk_train.inference.mapped_arrays import map_arrays, write_arrays
from topk_train.inference.tables import LARGEST_CODE, NarrowTable, table_arrays, table_from


def random_vectors(rng, rows, dim):
    """Rows of very different lengths, of which one is zero and two are equal."""
    vectors = (rng.normal(size=(rows, dim)) * rng.lognormal(size=(rows, 1))).astype(np.float32)
    vectors[3], vectors[7] = 0, vectors[5]
    return vectors


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("dim", "tail"), [(1, 0), (7, 0), (7, 2), (64, 2)])
def test_an_entry_is_off_by_at_most_half_a_step_and_narrowing_again_changes_nothing(bits, dim, tail):
    rng = np.random.default_rng(dim)
    vectors = random_vectors(rng, 50, dim)
    vectors[9] *= 1e-42
    table = NarrowTable.of(vectors, bits, tail)
    wide = np.asarray(table)
    steps = np.abs(vectors[:, : dim - tail]).max(axis=1, keepdims=True) / LARGEST_CODE[bits]
    assert (np.abs(wide - vectors) <= 0.505 * steps + 1e-37).all()
    assert np.array_equal(wide[:, dim - tail :], vectors[:, dim - tail :])
    assert table.codes.nbytes <= 50 * ((dim - tail) * bits / 8 + 0.5)
    assert np.array_equal(NarrowTable.of(wide, bits, tail), wide)

    ids, weights = rng.integers(-1, 50, (4, 3)), rng.normal(size=12).astype(np.float32)
    for rows in (ids, 5, slice(2, 9), ids[:0, 0], wide[:, 0] > 0):
        assert np.array_equal(table[rows], wide[rows])
    np.testing.assert_allclose(table.weighted_sum(ids.ravel(), weights), weights @ wide[ids.ravel()], atol=1e-4)
    np.testing.assert_allclose(table @ wide[0], wide @ wide[0], atol=1e-4)
    assert np.array_equal(table_from(table_arrays("t", table), "t", dim), wide)
    with pytest.raises(ValueError, match="differ in size"):
        table_from(table_arrays("t", table), "t", 3 * dim + 5)


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize("k", [1, 9, 700])
def test_exact_search_is_a_full_sort_alone_and_in_a_batch(is_narrow, k, monkeypatch):
    monkeypatch.setattr(exact_search, "SCORES_PER_PASS", 40 * 90)  # Several stretches, the last one short.
    rng = np.random.default_rng(k)
    vectors, queries = random_vectors(rng, 600, 18), rng.normal(size=(40, 18)).astype(np.float32)
    queries[1], queries[2], queries[3] = 0, np.eye(18)[17], -np.eye(18)[4]  # Blind rows.
    queries[4, 0], queries[5, :16] = 300, 0  # Rounding to 8 bits loses the rest of this query; it has only a tail.
    vectors[:, 0], vectors[100:140] = 0, vectors[99]
    table = NarrowTable.of(vectors, 8, 2) if is_narrow else vectors
    all_scores = np.vecdot(np.asarray(table), queries[:, None])
    expected = np.argsort(-all_scores, axis=1, kind="stable")[:, :k]
    index = LabelIndex(table, 5)
    scores, ids = index.search(queries, k)
    assert np.array_equal(ids, expected) and np.array_equal(scores, np.take_along_axis(all_scores, expected, 1))
    assert np.array_equal([index.search(query[None], k)[1][0] for query in queries], expected)


def test_the_saved_layout_of_4_bits_stays_readable():
    arrays = {
        "t.codes": np.array([[0x79, 0xF0]], np.uint8).view(np.int8),
        "t.scales": np.array([0.5], np.float32),
        "t.tail": np.array([[9]], np.float32),
    }
    assert table_from(arrays, "t", 4)[0].tolist() == [3.5, -0.5, -3.5, 9]


def test_a_lone_query_scores_few_labels_in_float32():
    rng = np.random.default_rng(0)
    table = NarrowTable.of(random_vectors(rng, 5000, 64), 8, 2)
    (found,) = exact_search.shortlists(table, rng.normal(size=(1, 64)).astype(np.float32), 20)
    assert 20 <= len(found) < 40


def test_array_files_are_safetensors_files(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.int8),
        "strided": np.arange(12.0).reshape(3, 4).T[::2],
        "empty": np.empty((0, 2), np.float32),
        "digests": np.array([2**64 - 1], np.uint64),
        "flags": np.array([True, False]),
        "scalar": np.array(7, np.int32),
    }
    write_arrays(tmp_path / "ours", arrays)
    save_file({name: np.array(array, order="C") for name, array in arrays.items()}, tmp_path / "theirs")
    for found in (load_file(tmp_path / "ours"), map_arrays(tmp_path / "ours"), map_arrays(tmp_path / "theirs")):
        for name, array in arrays.items():
            np.testing.assert_array_equal(found[name], array, strict=True)
