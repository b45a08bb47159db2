import json

import numpy as np
import pytest

from tests.data.written import matrix, write
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.files import load_files
from topk_train.data.reading.streams import ReadOptions, read_chunks
from topk_train.errors import UserError


def test_every_spelling_of_a_sparse_row_gives_one_unit_vector():
    rows = [{1: 3, 3: 4}, {"3": 4.0, "1": 3}, "3:4 1:1 1:2 2:0 99:5", {np.int64(1): 3e30, 3: np.float32(4e30)}]
    bags = SparseFeaturizer(3, index_base=1).transform([*rows, "", {2: 0}]).bags
    np.testing.assert_allclose(matrix(bags, 3), [[0.6, 0, 0.8]] * 4 + [[0, 0, 0]] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    "row", ["green tea", {0: 1}, {-1: 1}, {1.5: 1}, {1: float("nan")}, {1: None}, [1, 2], {10**30: 1}]
)
def test_a_bad_sparse_row_is_named(row):
    with pytest.raises(UserError, match="row 1: this model takes sparse features"):
        SparseFeaturizer(3, index_base=1).transform([{1: 1}, row])


@pytest.mark.parametrize(("value", "idf", "is_weighted"), [(1, "auto", True), (0.5, "auto", False), (1, False, False)])
def test_idf_is_applied_to_counts_and_saved(tmp_path, value, idf, is_weighted):
    path = write(tmp_path, f"0 0:{value} 1:{value}\n1 0:{value}\n")
    fitted = load_files(path, val=path, idf=idf).featurizer
    loaded = load_featurizer(tmp_path, json.loads(json.dumps(save_featurizer(fitted, tmp_path))))
    common, rare = loaded.transform(["0:1 1:1"]).bags.values
    assert rare / common == pytest.approx(1 + np.log(3 / 2) if is_weighted else 1)


def test_the_model_keeps_its_index_base_unless_a_file_states_another(tmp_path):
    path = write(tmp_path, "0 1:1\n1 2:1\n")
    featurizer = load_files(path, val=path, index_base=1).featurizer
    for options, expected in ((ReadOptions(), [0, 1]), (ReadOptions(index_base=0), [1])):
        (chunk,) = read_chunks(path, options.for_model(featurizer))
        assert featurizer.transform(chunk.inputs).bags.ids.tolist() == expected


def test_dense_rows_are_converted():
    for inputs in ([[0, 2], [1.0, 3]], np.arange(4.0).reshape(2, 2).T):
        dense = DenseFeaturizer(2).transform(inputs).dense
        assert (dense.dtype, dense.tolist()) == (np.float32, [[0, 2], [1, 3]])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.array([[1, 0], [np.nan, 0]]), "row 1: number 0 is nan"),
        ([[1, 0], [0, 1e39]], "row 1: number 1 is 1e\\+39"),
        ([[1, 0], [1, 0, 0]], "row 1: expected 2 numbers, but got 3"),
        ([[1, 0], [1, [0]]], "row 1: expected a list of 2 numbers"),
        (["tea"], "row 0: expected a list of 2 numbers"),
    ],
)
def test_a_bad_dense_row_is_named(inputs, message):
    with pytest.raises(UserError, match=message):
        DenseFeaturizer(2).transform(inputs)
