"""CIFAR-100 (Krizhevsky, 2009), with optional label noise inside its superclasses."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.root import data_root
from topk_train.data.sets.cifar_files import download_archive, read_archive, read_official, what_to_put
from topk_train.data.sets.image_folders import read_folders
from topk_train.data.sets.image_sets import check_split_options, image_dataset
from topk_train.errors import UserError

SUPERCLASSES = (
    "beaver dolphin otter seal whale",
    "aquarium_fish flatfish ray shark trout",
    "orchid poppy rose sunflower tulip",
    "bottle bowl can cup plate",
    "apple mushroom orange pear sweet_pepper",
    "clock keyboard lamp telephone television",
    "bed chair couch table wardrobe",
    "bee beetle butterfly caterpillar cockroach",
    "bear leopard lion tiger wolf",
    "bridge castle house road skyscraper",
    "cloud forest mountain plain sea",
    "camel cattle chimpanzee elephant kangaroo",
    "fox porcupine possum raccoon skunk",
    "crab lobster snail spider worm",
    "baby boy girl man woman",
    "crocodile dinosaur lizard snake turtle",
    "hamster mouse rabbit shrew squirrel",
    "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "bicycle bus motorcycle pickup_truck train",
    "lawn_mower rocket streetcar tank tractor",
)
CLASS_NAMES = sorted(" ".join(SUPERCLASSES).split())  # The official ids are alphabetical.


def _siblings(names: list[str]) -> np.ndarray:
    """For each label id, the four other ids in its superclass."""
    if names != CLASS_NAMES:
        odd = min(set(names) ^ set(CLASS_NAMES))
        raise UserError(f"data.label_noise needs exactly the 100 classes of CIFAR-100, but train/ differs in {odd!r}")
    group_of = {name: group.split() for group in SUPERCLASSES for name in group.split()}
    return np.array([[names.index(other) for other in group_of[name] if other != name] for name in names])


def _with_noise(labels: np.ndarray, siblings: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """`labels`, each replaced by a random sibling with probability `rate`."""
    known = labels < len(siblings)
    wrong = siblings[labels * known, rng.integers(siblings.shape[1], size=len(labels))]
    return np.where(known & (rng.random(len(labels)) < rate), wrong, labels)


def load_cifar100(
    root: str | None = None,
    download: bool = True,
    label_noise: float = 0.0,
    val_fraction: float = 0.05,
    max_rows: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Load CIFAR-100 as images of 32 × 32 pixels.

    Args:
        root: A folder with the official files, or with train/<class>/… By default, `data_root()`/cifar100.
        download: Fetch the files if they are not there.
        label_noise: The chance that a training or validation label becomes another of its superclass.
        val_fraction: The share of the training images that validates.
        max_rows: The most images in each split, for a quick run.
        seed: Seeds the noise. The split is the same for every seed.
    """
    check_split_options(val_fraction, max_rows)
    if not 0 <= label_noise <= 1:
        raise UserError(f"data.label_noise must be in [0, 1], got {label_noise}")
    folder = data_root() / "cifar100" if root is None else Path(root).expanduser()
    if (folder / "train").is_dir():
        sets, names = read_folders(folder, 32)
    elif official := read_official(folder):
        sets, names = official, CLASS_NAMES
    elif download:
        sets, names = read_archive(download_archive(folder)), CLASS_NAMES
    else:
        raise UserError(f"CIFAR-100 is not in {folder}, and data.download is false. {what_to_put(folder)}")
    if label_noise:
        siblings, rng = _siblings(names), np.random.default_rng(seed)
        for part in sorted(sets.keys() - {"test"}):
            sets[part] = replace(sets[part], labels=_with_noise(sets[part].labels, siblings, label_noise, rng))
    return image_dataset(sets, names, val_fraction, max_rows)
