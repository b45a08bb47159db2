"""Datasets from plain `torch.utils.data.Dataset`s."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset
from tqdm import tqdm

from topk_train.data.dataset import Dataset
from topk_train.data.in_memory import from_arrays
from topk_train.data.tensor_rows import TensorRows, to_numpy
from topk_train.errors import UserError


@contextmanager
def _fixed_randomness() -> Iterator[None]:
    """Make random transforms give the same result in every run, and leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _pair(source: Any, index: int) -> tuple[Any, Any]:
    item = source[index]
    if not (isinstance(item, tuple | list) and len(item) == 2):
        got = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise UserError(f"item {index} must be a pair (input, labels), but it is {got}; change its __getitem__")
    return item[0], item[1]


def _lazy_rows(source: Any, first_input: Any) -> TensorRows | None:
    """The inputs as `TensorRows`, or None for texts, records and flat vectors of floats, which are read once."""
    if first_input is None or isinstance(first_input, str | Mapping):
        return None
    if not isinstance(first_input, torch.Tensor | np.ndarray | np.generic | list | tuple | int | float):
        raise UserError(
            f"an input must be a tensor, an array or a text, but item 0 has a {type(first_input).__name__}; "
            "for images, give the dataset a transform such as torchvision's ToTensor()"
        )
    array = to_numpy(first_input)
    if array.dtype.kind not in "biuf":
        raise UserError(f"an input must hold real numbers or be one text, but item 0 holds {array.dtype}")
    if array.ndim == 1 and array.dtype.kind == "f":
        return None
    digest = ""
    if type(source) is TensorDataset:  # Any other dataset may give another input each time.
        digest = hashlib.sha256(np.ascontiguousarray(to_numpy(source.tensors[0])).data).hexdigest()
    return TensorRows(source, np.arange(len(source)), array.shape, array.dtype, digest)


def _as_y(labels: list[Any]) -> Any:
    """Arrays of one length are a 0/1 matrix if they hold nothing else. Other arrays list their rows' labels."""
    shapes = {row.shape if isinstance(row, np.ndarray) else None for row in labels}
    if len(shapes) > 1 or None in shapes:
        return labels
    matrix = np.stack(labels)
    return matrix if matrix.size == len(matrix) or np.isin(matrix, (0, 1)).all() else labels


def _read(source: Any) -> tuple[Any, Any]:
    """`(X, y)` for `from_arrays`, from one pass over a dataset."""
    if not isinstance(source, Sized) or not hasattr(source, "__getitem__"):
        raise UserError(
            f"a {type(source).__name__} has no length or no items by index, and the rows must be counted and "
            "shuffled; pass a map-style Dataset (of a DataLoader, its .dataset), or list(stream) if the stream ends"
        )
    if isinstance(source, IterableDataset):
        source = list(source)
    if len(source) == 0:
        raise UserError("there are no rows; at least one is needed")
    lazy = _lazy_rows(source, _pair(source, 0)[0])
    if type(source) is TensorDataset:
        all_inputs, all_labels = map(to_numpy, source.tensors)
        return all_inputs if lazy is None else lazy, all_labels if all_labels.ndim == 1 else _as_y(list(all_labels))
    inputs, labels = [], []
    for index in tqdm(range(len(source)), desc="Reading", unit=" rows", delay=3, leave=False, disable=None):
        value, label = _pair(source, index)
        labels.append(to_numpy(label).copy() if isinstance(label, torch.Tensor | np.ndarray) else label)
        if lazy is not None:
            lazy.checked(value, index)  # A wrong shape should stop the run now, and not in the middle of an epoch.
        else:
            inputs.append(to_numpy(value).copy() if isinstance(value, torch.Tensor | np.ndarray) else value)
    return inputs if lazy is None else lazy, _as_y(labels)


def from_torch(train: Any, validation: Any = None, test: Any = None, **options: Any) -> Dataset:
    """Make a `Dataset` of map-style torch datasets whose items are `(input, label or labels)`.

    Every item is fetched once here, for its labels. Texts, records and flat vectors of floats are then kept in
    memory. Other tensors, such as images and token ids, give a dataset of kind "tensor": they are fetched again for
    each batch, so that a random transform acts anew in each epoch, and reach your own encoder unchanged.

    Args:
        train: The training rows. A label is a string or a whole number; several are a list, a tensor of label
            numbers, or a 0/1 vector.
        validation: The validation rows. By default some training rows are set aside, with their transform.
        test: The test rows.
        **options: Those of `from_arrays`.

    Example:
        >>> images, labels = torch.zeros(20, 3, 8, 8), torch.arange(20) % 4
        >>> dataset = from_torch(TensorDataset(images, labels))
        >>> dataset.kind, dataset.num_labels, dataset.train.features.dense.shape
        ('tensor', 4, (19, 3, 8, 8))
    """
    pairs: dict[str, Any] = {}
    for name, source in (("train", train), ("validation", validation), ("test", test)):
        try:
            with _fixed_randomness():
                pairs[name] = None if source is None and name != "train" else _read(source)
        except UserError as error:
            raise UserError(f"the {name} dataset: {error}") from None
    X, y = pairs.pop("train")
    return from_arrays(X, y, **pairs, **options)
