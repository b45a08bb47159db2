"""Finds, downloads and reads the official CIFAR-100 files. Nothing is unpickled, and no archive is unpacked."""

import logging
import os
import pickletools
import tarfile
import tempfile
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from filelock import FileLock

from topk_train.data.sets.image_sets import ImageSet, interleaved, pixel_digest
from topk_train.errors import UserError

log = logging.getLogger(__name__)

ARCHIVES = ("cifar-100-python.tar.gz", "cifar-100-binary.tar.gz")
FOLDERS = (".", "cifar-100-python", "cifar-100-binary")
PARTS = ("train", "test")
IMAGE_BYTES = 3 * 32 * 32
CONNECT_SECONDS = 5
PICKLE_KEYS = {"data", "fine_labels", "coarse_labels", "filenames", "batch_label"}


def _literals_by_key(content: bytes) -> dict[str, list[Any]]:
    """The numbers, flags and strings that follow each key of a pickled dictionary. No opcode is carried out."""
    found: dict[str, list[Any]] = {}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(content):
        if opcode.name in ("NEWTRUE", "NEWFALSE"):
            current.append(opcode.name == "NEWTRUE")
        elif any(word in opcode.name for word in ("INT", "STRING", "UNICODE", "BYTE")):
            text = value.decode("latin-1") if isinstance(value, bytes | bytearray) else value
            if isinstance(text, str) and len(text) < IMAGE_BYTES and text in PICKLE_KEYS:
                current = found.setdefault(text, [])
            else:
                current.append(text)
    return found


def _parse_pickle(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    found = _literals_by_key(content)
    labels, array = found.get("fine_labels", []), found.get("data", [])
    size = len(labels) * IMAGE_BYTES
    places = [place for place, value in enumerate(array) if isinstance(value, str) and len(value) == size]
    if not labels or not places or any(type(label) is not int for label in labels):
        raise ValueError("it lacks a list 'fine_labels' with a matching uint8 array 'data'")
    # NumPy flags column-major bytes just before them, or, from protocol 5, with an "F" after.
    by_column = array[places[0] - 1] is True or "F" in array
    flat = np.frombuffer(array[places[0]].encode("latin-1"), np.uint8)
    return flat.reshape((-1, IMAGE_BYTES), order="F" if by_column else "C"), np.array(labels)


def _parse_binary(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """A record is the coarse label, the fine label and the three colour planes."""
    if not content or len(content) % (2 + IMAGE_BYTES):
        raise ValueError(f"its {len(content):,} bytes are not whole records")
    records = np.frombuffer(content, np.uint8).reshape(-1, 2 + IMAGE_BYTES)
    return records[:, 2:], records[:, 1].astype(np.int64)


def _parse(content: bytes, name: str) -> ImageSet:
    try:
        planes, labels = (_parse_binary if name.endswith(".bin") else _parse_pickle)(content)
        if labels.min() < 0 or labels.max() >= 100:
            raise ValueError("it has labels outside 0..99")
    except ValueError as error:
        raise UserError(f"{name} is damaged, or is not a CIFAR-100 file: {error!s:.200}; fetch it again") from error
    order = interleaved(labels)
    pixels = np.ascontiguousarray(planes[order].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return ImageSet(pixels, labels[order], pixel_digest(pixels))


def read_archive(path: Path) -> dict[str, ImageSet]:
    """The training and test images in one of the official `.tar.gz` files."""
    sets = {}
    try:
        with tarfile.open(path, "r|gz") as archive:
            for member in archive:
                part = PurePosixPath(member.name).name.removesuffix(".bin")
                if part in PARTS and member.isfile() and (file := archive.extractfile(member)):
                    sets[part] = _parse(file.read(), f"{path}:{member.name}")
        return {part: sets[part] for part in PARTS}
    except (tarfile.TarError, zlib.error, EOFError, KeyError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error!r}); delete it and fetch it again") from error


def read_official(root: Path) -> dict[str, ImageSet] | None:
    """The Python or the binary version, packed or not; None if `root` holds neither."""
    for folder in FOLDERS:
        for suffix in (".bin", ""):
            paths = {part: root / folder / f"{part}{suffix}" for part in PARTS}
            if all(path.is_file() for path in paths.values()):
                return {part: _parse(path.read_bytes(), str(path)) for part, path in paths.items()}
    return next((read_archive(root / name) for name in ARCHIVES if (root / name).is_file()), None)


def what_to_put(root: Path) -> str:
    """Advice on how to provide the files by hand."""
    from torchvision.datasets import CIFAR100

    return (
        f"Put {CIFAR100.url} into {root.absolute()}, packed or not, "
        "or set data.root to a folder that holds it, or that holds train/ and test/ with a folder per class"
    )


def download_archive(root: Path) -> Path:
    """Fetch the Python version through torchvision, which checks its sum. It gets its name only when whole."""
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import download_url

    path = root / ARCHIVES[0]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".download.topk_train-lock"):
            if not path.is_file():
                # torchvision sets no timeout, so behind a silent firewall it would wait for minutes.
                urllib.request.urlopen(CIFAR100.url, timeout=CONNECT_SECONDS).close()
                log.info("Downloading %s to %s", CIFAR100.url, root)
                with tempfile.TemporaryDirectory(dir=root, prefix=".download-") as draft:
                    download_url(CIFAR100.url, draft, path.name, CIFAR100.tgz_md5)
                    os.replace(Path(draft, path.name), path)
    except (OSError, HTTPException, RuntimeError) as error:
        raise UserError(f"cannot download CIFAR-100 ({error}). {what_to_put(root)}") from error
    return path
