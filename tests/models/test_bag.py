import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.models.bags import embed_bags
from topk_train.models.continuation import continued_encoder
from topk_train.models.encoders.bag import BagEncoder
from topk_train.models.heads.start import PRIOR_ROWS, UNSEEN_NORM, start_from_data
from topk_train.models.inputs import to_inputs
from topk_train.models.table import Table, random_rows
from topk_train.ragged import Ragged

BAGS = Features(Ragged(np.array([0, 2, 2, 5]), np.array([0, 3, 3, 1, 2], np.int32), np.arange(1, 6, dtype=np.float32)))
AS_MATRIX = torch.tensor([[1.0, 0, 0, 2], [0, 0, 0, 0], [0, 4, 5, 3]])


def encoder_and_data(label_features=None):
    split = Split(BAGS, Ragged.from_lists([[0], [], [0, 1]]))
    torch.manual_seed(0)
    data = Dataset("sparse", split, split, None, 3, 4, None, "", label_features=label_features)
    return BagEncoder.for_dataset(data, dim=6, dropout=0.5)


def test_bags_match_a_dense_product_in_value_and_gradient():
    table, upstream = Table(torch.randn(4, 6)), torch.randn(3, 6)
    hidden = embed_bags(table, to_inputs(BAGS))
    hidden.backward(upstream)
    assert_close((hidden, table.pending[0].to_dense(4)), (AS_MATRIX @ table.weight, AS_MATRIX.T @ upstream))


def test_random_rows_do_not_depend_on_the_share():
    assert torch.equal(random_rows(range(9000), 4, 1.0, 3)[4000:8500], random_rows(range(4000, 8500), 4, 1.0, 3))


def test_labels_start_along_their_rows(kernels):
    encoder, data = encoder_and_data()
    weight, hidden = torch.ones(3, 6), AS_MATRIX @ encoder.features.weight
    start_from_data(weight, range(3), encoder, data, norm=2.0, use_rows=True, text_weight=1.0)
    sums = torch.stack([hidden[0] + hidden[2] / 2, hidden[2] / 2])
    assert_close(weight[:2], 2 * sums / (sums.norm(dim=1, keepdim=True) + PRIOR_ROWS * hidden.norm(dim=1).mean()))
    assert weight[2].tolist() == pytest.approx([UNSEEN_NORM] * 6) and encoder.training


def test_a_label_without_rows_starts_along_its_text():
    encoder, data = encoder_and_data(label_features=BAGS)
    weight = torch.ones(1, 6)
    start_from_data(weight, range(2, 3), encoder, data, norm=2.0, use_rows=True, text_weight=1.0)
    assert_close(weight, 2 * normalize(AS_MATRIX[2:] @ encoder.features.weight))


def test_a_continued_encoder_keeps_its_rows_and_gains_new_ones():
    encoder, _ = encoder_and_data()
    grown = continued_encoder(encoder, 7).features.weight
    assert torch.equal(grown[:4], encoder.features.weight) and (grown[4:].norm(dim=1) < 2).all() and grown[4:].all()
