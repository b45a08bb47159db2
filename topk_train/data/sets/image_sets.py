"""Labelled images, and how they become a dataset's three parts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.errors import UserError
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class ImageSet:
    """Labelled images in `interleaved` order, so that a split is a slice and mapped pixels stay on the disk."""

    pixels: np.ndarray  # uint8 (rows, size, size, 3)
    labels: np.ndarray  # one id per row
    digest: str  # of the pixels

    def part(self, start: int, stop: int, max_rows: int | None) -> Split:
        rows = slice(start, stop if max_rows is None else min(stop, start + max_rows))
        return Split(Features(dense=self.pixels[rows]), Ragged.from_matrix(self.labels[rows, None]))


def interleaved(labels: np.ndarray) -> np.ndarray:
    """A fixed shuffle in which every stretch holds the classes in proportion, and each class has a row at the start."""
    order = np.random.RandomState(0).permutation(len(labels))  # The one generator whose stream NumPy never changes.
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    rank_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return order[np.argsort(rank_in_class / counts[labels[order]], kind="stable")]


def pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()


def check_split_options(val_fraction: float, max_rows: int | None) -> None:
    if not 0 < val_fraction < 1:
        raise UserError(f"data.val_fraction must be in (0, 1), got {val_fraction}")
    if max_rows is not None and (type(max_rows) is not int or max_rows < 1):
        raise UserError(f"data.max_rows must be null or a positive whole number, got {max_rows!r}")


def image_dataset(
    sets: dict[str, ImageSet], names: Sequence[str], val_fraction: float, max_rows: int | None
) -> Dataset:
    """A `Dataset` of `sets["train"]`, and of "val" and "test" if present. Without "val", the end of "train" serves."""
    parts = {name: images.part(0, len(images.labels), max_rows) for name, images in sets.items()}
    if "val" not in sets:
        rows = len(sets["train"].labels)
        cut = max(len(names), rows - max(1, round(rows * val_fraction)))  # Every class keeps a training image.
        if cut >= rows:
            raise UserError(f"{rows} images of {len(names)} classes leave none for validation; add images, or val/")
        parts["train"], parts["val"] = sets["train"].part(0, cut, max_rows), sets["train"].part(cut, rows, max_rows)
    fingerprint = hashlib.sha256(repr((list(names), [images.digest for images in sets.values()])).encode())
    for name, part in sorted(parts.items()):
        fingerprint.update(name.encode() + part.labels.ids.tobytes())
    size = sets["train"].pixels.shape[1]
    return Dataset(
        kind="image",
        train=parts["train"],
        val=parts["val"],
        test=parts.get("test"),
        num_labels=len(names),
        num_features=size,
        featurizer=ImageFeaturizer(size),
        fingerprint=fingerprint.hexdigest(),
        label_names=list(names),
    )
