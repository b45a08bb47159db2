import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from tests.data.written import lists
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.files import ModelStart
from topk_train.data.in_memory import from_arrays, model_inputs
from topk_train.data.torch_datasets import from_torch
from topk_train.errors import UserError


class Noisy(torch.utils.data.Dataset):
    """Input i is i plus noise under 1, from all three global generators."""

    def __init__(self, shape):
        self.shape, self.fetches = shape, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.fetches += 1
        return index + (torch.rand(self.shape) + random.random() + np.random.rand()) / 4, index % 4


class Stream(IterableDataset):
    def __iter__(self):
        yield from [("green tea", "tea"), ("blue ink", "ink")]


class SizedStream(Stream):
    def __len__(self):
        return 2


def test_images_are_fetched_anew_for_each_batch_and_stay_with_their_labels():
    source = Noisy((3, 4, 4))
    dataset = from_torch(source, val_fraction=0.25)
    assert (dataset.kind, dataset.train.features.dense.shape, len(dataset.val.features)) == (
        "tensor",
        (30, 3, 4, 4),
        10,
    )
    source.fetches = 0
    first, again = (dataset.train.features.take(np.array([5, 2])).dense for _ in range(2))
    assert source.fetches == 4 and first.dtype == np.float32 and (first != again).any()
    seen = []
    for split in (dataset.train, dataset.val):
        items = split.features.take(np.arange(len(split))).dense[:, 0, 0, 0].astype(int)
        assert (items % 4 == split.labels.ids).all()
        seen += items.tolist()
    assert sorted(seen) == list(range(40))
    assert dataset.train.features.take(np.arange(0)).dense.shape == (0, 3, 4, 4)


@pytest.mark.parametrize("shape", [(5,), (1, 2, 2)])
def test_random_transforms_change_neither_the_fingerprint_nor_the_callers_generators(shape):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    fingerprint = from_torch(Noisy(shape)).fingerprint
    assert states() == before
    Noisy(shape)[0]
    assert from_torch(Noisy(shape)).fingerprint == fingerprint != from_torch(Noisy(shape), split_seed=1).fingerprint


def test_the_fingerprint_of_fixed_tensors_follows_their_values():
    ids, labels = torch.arange(12).view(4, 3), torch.tensor([0, 1, 0, 1])
    assert from_torch(TensorDataset(ids, labels)).fingerprint != from_torch(TensorDataset(ids + 1, labels)).fingerprint


def test_texts_and_flat_vectors_give_the_dataset_of_the_same_arrays():
    X, y = torch.arange(12.0).view(6, 2), torch.arange(6) % 3
    for source in (TensorDataset(X, y), Subset(TensorDataset(X, y), range(6))):
        assert from_torch(source).fingerprint == from_arrays(X.numpy(), y.tolist()).fingerprint
    assert from_torch(SizedStream()).fingerprint == from_arrays(["green tea", "blue ink"], ["tea", "ink"]).fingerprint


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([[1.0, 0, 1], [0, 1, 1]]),
        torch.tensor([[0, 2], [1, 2]]),
        [[0, 2], [1, 2]],
        [torch.tensor([0, 2, 2]), torch.tensor([2, 1])],
    ],
)
def test_several_labels_are_a_list_or_a_vector_of_zeros_and_ones(labels):
    source = list(zip(torch.zeros(2, 1, 1), labels, strict=True))
    assert lists(from_torch(source, source).train.labels) == [[0, 2], [1, 2]]


def test_token_ids_keep_their_type_in_training_and_in_a_saved_model(tmp_path):
    ids = torch.arange(12, dtype=torch.int32).view(4, 3)
    source = TensorDataset(ids, torch.tensor([0, 1, 0, 1]))
    dataset = from_torch(source, source)
    featurizer = load_featurizer(tmp_path, json.loads(json.dumps(save_featurizer(dataset.featurizer, tmp_path))))
    served = [featurizer.transform(model_inputs(featurizer, X)) for X in (ids, list(ids), ids.tolist())]
    for features in (dataset.train.features.take(np.arange(4)), *served):
        np.testing.assert_array_equal(features.dense, ids.numpy(), strict=True)
    for bad in ([1, 2], [1, 2, 0.5], [1, 2, 2**40], [1, 2, [3]], "abc", None):
        with pytest.raises(UserError, match=r"row 1: this model takes int32 tensors of shape \(3,\)"):
            featurizer.transform([[1, 2, 3], bad])
    with pytest.raises(UserError, match="init_from takes int32 tensors"):
        from_torch(Noisy((2, 2)), start=ModelStart(featurizer, ["0", "1"]))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([Stream()], r"list\(stream\)"),
        ([DataLoader(Noisy((2,)))], r"its \.dataset"),
        ([[]], "no rows"),
        ([TensorDataset(torch.zeros(2, 2))], "must be a pair"),
        ([[(Image.new("L", (2, 2)), 0)]], "ToTensor"),
        ([[(torch.arange(3), 0), (torch.arange(4), 1)]], "train dataset: item 1 .*pad"),
        ([Noisy((2, 2)), Noisy((2, 3))], r"validation holds float32 tensors of shape \(2, 3\)"),
        ([Noisy((2, 2)), Noisy((2,))], "validation holds dense rows"),
    ],
)
def test_a_dataset_that_cannot_train_gets_one_clear_message(sources, message):
    with pytest.raises(UserError, match=message):
        from_torch(*sources)
