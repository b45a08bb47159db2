from dataclasses import replace

import numpy as np
import pytest
import torch

from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.inference.single_row import single_row_inputs
from topk_train.models.inputs import to_inputs


def assert_equal_to_the_featurizer(featurizer, rows):
    taken = 0
    for raw in rows:
        expected, found = to_inputs(featurizer.transform([raw])), single_row_inputs(featurizer, raw)
        if found is not None:
            torch.testing.assert_close(found[:3], expected[:3], rtol=0, atol=0)
            taken += 1
    assert taken > 0.7 * len(rows)


@pytest.mark.parametrize("word_pairs", [False, True])
def test_text(word_pairs, tmp_path):
    rng = np.random.default_rng(0)
    words = ["Tea", "tea,", "C++", "crème", "绿茶", "a", "of", "pot", "unknown"]
    texts = [" ".join(rng.choice(words, rng.integers(12))) for _ in range(200)]
    fitted = TextFeaturizer.fit([text.replace("unknown", "") for text in texts[:20]], word_pairs=word_pairs)
    assert (len(fitted.pair_keys) > 0) == word_pairs
    assert_equal_to_the_featurizer(TextFeaturizer.load(tmp_path, fitted.save(tmp_path)), texts)


@pytest.mark.parametrize(
    "options", [{}, {"index_base": 1}, {"normalize": False}, {"idf": np.arange(1, 21.0, dtype="f")}]
)
def test_sparse(options):
    rng = np.random.default_rng(0)
    values = [0, 3, -2.5, 1e-60, 1e30, *rng.random(10).tolist()]
    rows = [{int(key): values[rng.integers(15)] for key in rng.integers(1, 25, rng.integers(12))} for _ in range(200)]
    assert_equal_to_the_featurizer(replace(SparseFeaturizer(20), **options), rows)


@pytest.mark.parametrize(
    "raw", [{0: 1.0}, {1: float("nan")}, {1: 10**400}, {1: None}, {True: 1}, {1: 1, 10**12: 1}, {}, 5]
)
def test_bad_rows_are_left_to_the_featurizer(raw):
    assert single_row_inputs(SparseFeaturizer(20, index_base=1), raw) is None
