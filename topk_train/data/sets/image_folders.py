"""Any image set laid out as ROOT/train/<class>/…, with optional val/ and test/ beside train/."""

import hashlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from topk_train.atomic import atomic_folder
from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.image import ImageFeaturizer, square_pixels
from topk_train.data.root import data_root
from topk_train.data.sets.image_sets import ImageSet, check_split_options, image_dataset, interleaved, pixel_digest
from topk_train.errors import UserError

log = logging.getLogger(__name__)

CACHE_VERSION = 1
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
FILES_PER_TASK = 64


def _files_under(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith("."):
            yield from _files_under(entry.path) if entry.is_dir() else [entry.path]


def _list_images(folder: Path) -> tuple[list[str], list[str]]:
    """Each image's path, and its class."""
    files = list(_files_under(str(folder)))
    paths = [path for path in files if path.lower().endswith(SUFFIXES)]
    if not paths:
        raise UserError(f"{folder} holds no images; expected {folder}/<class>/<file> ending in {', '.join(SUFFIXES)}")
    if len(paths) < len(files):
        other = next(path for path in files if not path.lower().endswith(SUFFIXES))
        log.warning("Skipping %d files that are not named like images, such as %s", len(files) - len(paths), other)
    steps = [path[len(str(folder)) + 1 :].split(os.sep) for path in paths]
    for path, parts in zip(paths, steps, strict=True):
        if len(parts) == 1:
            raise UserError(f"{path} has no class; move it into a folder named after its class")
    return paths, [parts[0] for parts in steps]


def _decode_into(pixels: np.ndarray, paths: list[str]) -> None:
    def decode(start: int) -> int:
        chunk = paths[start : start + FILES_PER_TASK]
        for row, path in enumerate(chunk, start):
            try:
                pixels[row] = square_pixels(Path(path).read_bytes(), pixels.shape[1])
            except (OSError, ValueError) as error:
                raise UserError(f"{path}: {error}; mend or remove the file") from error
        return len(chunk)

    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        tqdm(total=len(paths), desc="Decoding", unit="image", disable=None) as progress,
    ):
        for count in pool.map(decode, range(0, len(paths), FILES_PER_TASK)):
            progress.update(count)


def _cached_pixels(paths: list[str], size: int) -> tuple[np.ndarray, str]:
    """The images as one mapped array, and its digest. They are decoded again whenever a file changes."""
    key = hashlib.sha256()
    for path in paths:
        status = os.stat(path)
        key.update(repr((path, status.st_size, status.st_mtime_ns)).encode())
    folder = data_root() / "images" / f"v{CACHE_VERSION}-{size}px-{key.hexdigest()[:24]}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                log.info("Decoding %s images once; they are kept in %s", f"{len(paths):,}", folder)
                with atomic_folder(folder) as draft:
                    _write_pixels(draft, paths, size)
    try:
        return np.load(folder / "pixels.npy", mmap_mode="r", allow_pickle=False), (folder / "digest.txt").read_text()
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"the cache {folder} is damaged ({error}); delete that folder") from error


def _write_pixels(folder: Path, paths: list[str], size: int) -> None:
    pixels = np.lib.format.open_memmap(folder / "pixels.npy", "w+", np.uint8, (len(paths), size, size, 3))
    if hasattr(os, "posix_fallocate"):  # Writing through a map to a full disk would kill the process.
        with (folder / "pixels.npy").open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, pixels.offset + pixels.nbytes)
    _decode_into(pixels, paths)
    pixels.flush()
    (folder / "digest.txt").write_text(pixel_digest(pixels))


def read_folders(root: Path, size: int) -> tuple[dict[str, ImageSet], list[str]]:
    """The parts that exist, and the sorted names of the training classes."""
    if not (root / "train").is_dir():
        raise UserError(f"{root / 'train'} is not a folder; data.root must hold train/<class>/<image files>")
    sets: dict[str, ImageSet] = {}
    ids: dict[str, int] = {}
    names: list[str] = []
    for part in ("train", "val", "test"):
        if not (root / part).is_dir():
            continue
        try:
            paths, classes = _list_images((root / part).resolve())
            for name in sorted(set(classes)):
                ids.setdefault(name, len(ids))
            names = names or list(ids)
            if unknown := sorted(set(classes) - set(names)):
                log.warning(
                    "%d classes in %s/ are not in train/, such as %r: all misses", len(unknown), part, unknown[0]
                )
            labels = np.array([ids[name] for name in classes])
            order = interleaved(labels)
            pixels, digest = _cached_pixels([paths[row] for row in order], size)
        except OSError as error:
            raise UserError(f"cannot read or cache the images of {root / part}: {error}") from error
        sets[part] = ImageSet(pixels, labels[order], digest)
    return sets, names


def load_image_folders(
    root: str, image_size: int = 32, val_fraction: float = 0.1, max_rows: int | None = None, seed: int = 0
) -> Dataset:
    """Load images from a folder for each class. They are decoded once, and kept under `data_root()`.

    Args:
        root: Holds train/<class>/…, and optionally val/ and test/ in the same layout.
        image_size: Each image's central square is scaled to this many pixels a side.
        val_fraction: The share of the training images that validates, if there is no val/.
        max_rows: The most images in each split, for a quick run.
        seed: Changes nothing, so that all runs validate on the same images.
    """
    check_split_options(val_fraction, max_rows)
    sets, names = read_folders(Path(root).expanduser(), ImageFeaturizer(image_size).image_size)
    return image_dataset(sets, names, val_fraction, max_rows)
