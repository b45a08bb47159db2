import numpy as np
import pytest

from topk_train.data.sets.dirichlet import load_dirichlet
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.errors import UserError
from topk_train.theory import is_consistent


@pytest.mark.parametrize(
    "dataset",
    [lambda: load_synthetic(37, 5, 20_000, 5, 8), lambda: load_dirichlet("figure1", 0.5, val_rows=20_000)],
    ids=["synthetic", "dirichlet"],
)
def test_labels_are_drawn_from_the_stated_p(dataset):
    split = dataset().val
    ids, p = split.p.padded()
    np.testing.assert_allclose(p.sum(axis=1), 1, atol=1e-5)
    assert p[ids == split.labels.ids[:, None]].mean() == pytest.approx((p**2).sum(axis=1).mean(), abs=0.01)


def test_synthetic_data_follows_its_seed():
    first, again, other = (load_synthetic(50, 10, 2, 2, 4, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.train.features.dense, again.train.features.dense)
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_dirichlet_can_keep_to_the_inconsistent_regions():
    p = load_dirichlet("symmetric", 1.0, outside=["l2", "l4"]).train.features.dense.astype(float)
    p /= p.sum(axis=1, keepdims=True)
    assert len(p) == 10_000 and not (is_consistent("l2", p, k=3) | is_consistent("l4", p, k=3)).any()
    with pytest.raises(UserError, match="hardly any p"):
        load_dirichlet(train_rows=10, outside=["lk"])
