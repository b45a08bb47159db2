import gzip

import numpy as np
import pytest
from scipy import sparse

from tests.data.written import lists, rows_of, write
from topk_train.data.files import load_files
from topk_train.errors import UserError


def test_matrices_of_any_type_and_layout_give_the_same_dataset(tmp_path):
    fingerprints = set()
    for layout, inputs, labels in [("csr", "f4", "f4"), ("csr", "f8", "i8"), ("csc", "i1", "?"), ("coo", "f8", "f8")]:
        sparse.save_npz(tmp_path / "X.npz", sparse.eye(3, dtype=inputs, format=layout))
        sparse.save_npz(tmp_path / "Y.npz", sparse.eye(3, dtype=labels, format=layout))
        dataset = load_files(tmp_path / "X.npz", val=tmp_path / "X.npz")
        assert lists(dataset.train.labels) == lists(dataset.train.features.bags) == [[0], [1], [2]]
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_objects_are_never_unpickled(tmp_path):
    objects = np.array([["red"], ["green", Trap(tmp_path / "sprung")]], dtype=object)
    np.savez(tmp_path / "ragged.npz", objects)
    np.savez(tmp_path / "named.npz", data=objects, indices=[0, 1], indptr=[0, 1, 2], shape=[2, 2], format="csr")
    np.save(tmp_path / "ragged.npy", objects)
    write(tmp_path, gzip.compress((tmp_path / "ragged.npy").read_bytes()), "ragged.npy.gz")
    for name in ("ragged.npz", "named.npz", "ragged.npy", "ragged.npy.gz"):
        with pytest.raises(UserError, match="expected a sparse matrix as scipy|expected an array of numbers"):
            rows_of(tmp_path / name, need_labels=False)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"indices": [0, 9]}, "indices"), ({"shape": [2, 2**40]}, "beyond the limits"), ({"data": [1, np.inf]}, "row 1")],
)
def test_a_faulty_matrix_is_refused(tmp_path, changed, message):
    arrays = {"data": [1.0, 1.0], "indices": [0, 1], "indptr": [0, 1, 2], "shape": [2, 2], "format": "csr"}
    np.savez(tmp_path / "bad.npz", **arrays | changed)
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path / "bad.npz", need_labels=False)


def test_embeddings_take_their_labels_from_a_second_file(tmp_path):
    inputs = tmp_path / "vectors.npy"
    np.save(inputs, np.array([[1.0, 2.0], [3.0, 4.0]]).T)
    np.save(tmp_path / "numbers.npy", [1, 0])
    np.save(tmp_path / "indicator.npy", [[0, 1], [1, 0]])
    for labels in (tmp_path / "numbers.npy", tmp_path / "indicator.npy", write(tmp_path, "1\n0\n")):
        assert rows_of(inputs, labels_file=labels) == [([1, 3], ["1"]), ([2, 4], ["0"])]
    with pytest.raises(UserError, match="no labels were found.*train_labels"):
        rows_of(inputs)
    with pytest.raises(UserError, match="has 2 rows, but .* has labels for 3"):
        rows_of(inputs, labels_file=write(tmp_path, "a\nb\nc\n"))
    np.save(inputs, [[1.0], [np.nan]])
    with pytest.raises(UserError, match="row 1 holds NaN"):
        rows_of(inputs, need_labels=False)


def test_the_samples_of_pecos(real_data):
    folder = real_data / "pecos-samples"
    xlinear, transformer, text = folder / "xmc/xlinear", folder / "xmc/xtransformer", folder / "apps/text2text"
    dataset = load_files(xlinear / "X.npz", val=xlinear / "Xt.npz", normalize=False, idf=False)
    inputs, labels = sparse.load_npz(xlinear / "X.npz"), sparse.load_npz(xlinear / "Y.npz")
    assert (dataset.num_features, dataset.num_labels) == (inputs.shape[1], labels.shape[1])
    assert lists(dataset.train.labels) == labels.tolil().rows.tolist()
    np.testing.assert_array_equal(dataset.train.features.bags.values, inputs.sorted_indices().data)

    labels_file = transformer / "train_label.npz"
    expected = sparse.load_npz(labels_file).tolil().rows.tolist()
    for name, kind in (("train.txt", "text"), ("train_feat.npz", "sparse"), ("dense_train_feat.npy", "dense")):
        path = transformer / name
        dataset = load_files(path, path, train_labels=labels_file, val_labels=labels_file)
        assert (dataset.kind, lists(dataset.train.labels)) == (kind, expected)

    assert rows_of(text / "train_with_rel.txt") == rows_of(text / "train.txt")
    assert rows_of(text / "test.txt", label_names=text / "query_text.txt")[0][1] == ["womens columbia boots"]
