"""Keeps parsed datasets on disk as memory-mapped arrays, which the processes of one machine share."""

import gc
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from topk_train import __version__
from topk_train.atomic import atomic_folder, remove_drafts
from topk_train.data.array_files import load_array
from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.root import data_root
from topk_train.data.row_ids import RowIds
from topk_train.data.spool import save_array
from topk_train.data.texts import Texts
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

VERSION = 4  # Raise it when the layout changes, or when the same files would give another dataset.
_SPLITS = ("train", "val", "test")
_SCALARS = ("kind", "num_labels", "num_features", "fingerprint")


def _parts(dataset: Dataset) -> Iterator[tuple[str, Any]]:
    """Each array-backed part of a dataset, or None where it has none, with the name that its files get."""
    for name in _SPLITS:
        if (split := getattr(dataset, name)) is not None:
            yield from ((f"{name}_{part}", getattr(split, part)) for part in ("labels", "texts", "excluded"))
            ids = split.ids
            yield f"{name}_ids", ids if ids is None or isinstance(ids, RowIds | np.ndarray) else RowIds.of(ids)
            yield from ((f"{name}_{part}", getattr(split.features, part)) for part in ("bags", "dense"))
    yield "label_names", None if dataset.label_names is None else Texts.of(dataset.label_names)
    yield "label_texts", dataset.label_texts
    yield "label_bags", None if dataset.label_features is None else dataset.label_features.bags


def _save(dataset: Dataset, folder: Path, contents: list[str], notes: list[Any]) -> None:
    fields = {}
    for name, part in _parts(dataset):
        if part is not None:
            arrays = {"array": part} if isinstance(part, np.ndarray) else vars(part)
            fields[name] = [field for field, array in arrays.items() if array is not None]
            for field in fields[name]:
                save_array(arrays[field], folder / f"{name}.{field}.npy")
    manifest = {
        "version": [VERSION, __version__],
        "contents": contents,
        "fields": fields,
        "notes": notes,
        "featurizer": save_featurizer(dataset.featurizer, folder / "featurizer"),
        **{name: getattr(dataset, name) for name in _SCALARS},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _load(folder: Path, contents: list[str], repeat_notes: bool) -> Dataset | None:
    """The cached dataset, or None if there is none for this version and these hashes of the files' contents."""
    if not (folder / "manifest.json").exists():
        return None
    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
    if manifest["version"] != [VERSION, __version__] or manifest["contents"] != contents:
        return None

    def part(name: str, build: Callable[..., Any]) -> Any:
        fields = manifest["fields"].get(name)
        arrays = {field: load_array(folder / f"{name}.{field}.npy") for field in fields or ()}
        return arrays.get("array") if fields in (None, ["array"]) else build(**arrays)

    def split(name: str) -> Any:
        features = Features(part(f"{name}_bags", Ragged), part(f"{name}_dense", np.asarray))
        labels = part(f"{name}_labels", Ragged)
        texts, ids = part(f"{name}_texts", Texts), part(f"{name}_ids", RowIds)
        excluded = part(f"{name}_excluded", Ragged)
        return None if labels is None else Split(features, labels, texts=texts, ids=ids, excluded=excluded)

    names, label_bags = part("label_names", Texts), part("label_bags", Ragged)
    dataset = Dataset(
        **{name: manifest[name] for name in _SCALARS},
        **{name: split(name) for name in _SPLITS},
        featurizer=load_featurizer(folder / "featurizer", manifest["featurizer"]),
        label_names=None if names is None else list(names),
        label_texts=part("label_texts", Texts),
        label_features=None if label_bags is None else Features(label_bags),
    )
    for name, level, message in manifest.get("notes", ()) if repeat_notes else ():
        logging.getLogger(name).log(level, "%s", message)
    return dataset


def _load_if_sound(folder: Path, contents: list[str]) -> Dataset | None:
    try:
        return _load(folder, contents, repeat_notes=True)
    except (ValueError, KeyError, TypeError, OSError) as error:
        logger.warning("The cache in %s is damaged (%s), so the files are read again", folder, error)
        return None


class _Notes(logging.Handler):
    """Keeps what this thread logs, as JSON."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.thread, self.notes = threading.get_ident(), list[Any]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.notes.append([record.name, record.levelno, record.getMessage()])


@contextmanager
def _taking_notes() -> Iterator[list[Any]]:
    """Collect what the package logs, so that a run that uses the cache is told the same about its files."""
    package, keeper = logging.getLogger("topk_train"), _Notes()
    # Python prints warnings by itself only while there is no handler at all.
    handlers = [keeper] if package.hasHandlers() or logging.lastResort is None else [keeper, logging.lastResort]
    with ExitStack() as stack:
        for handler in handlers:
            package.addHandler(handler)
            stack.callback(package.removeHandler, handler)
        yield keeper.notes


def _without_gc(build: Callable[[], Dataset]) -> Dataset:
    """Call `build` with the garbage collector off. Parsing makes millions of objects, and no cycles to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return build()
    finally:
        if was_enabled:
            gc.enable()


def _content_hashes(files: Sequence[Path]) -> list[str]:
    """The SHA-256 of each file. Sizes and times would miss an edit within one tick of the clock."""
    hashes = []
    for path in files:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


def _lock(folder: Path, stack: ExitStack) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        stack.enter_context(lock.acquire(timeout=5))
    except Timeout:
        logger.info("Waiting for another process, which is preparing the same data (%s)", lock.lock_file)
        stack.enter_context(lock.acquire())


def cached(build: Callable[[], Dataset], files: Sequence[Path], settings: object, root: Path | None = None) -> Dataset:
    """Load a dataset from the cache, or else build it and store it there. Of several processes, one builds it.

    Args:
        build: Makes the dataset.
        files: The files that it reads. A change of their content replaces the entry.
        settings: Everything else that shapes the dataset, as JSON. Each combination with `files` has its own entry.
        root: The folder that holds `cache/`. By default, `data_root()`.
    """
    if not all(path.is_file() for path in files):
        return build()  # A pipe can be read only once.
    key = json.dumps([[str(path.resolve()) for path in files], settings], sort_keys=True)
    folder = (root or data_root()) / "cache" / hashlib.sha256(key.encode()).hexdigest()[:24]
    contents = _content_hashes(files)
    with ExitStack() as stack:
        problem = None
        try:
            _lock(folder, stack)
        except (OSError, NotImplementedError) as error:
            problem = error  # An entry that was prepared earlier can still be read.
        if (dataset := _load_if_sound(folder, contents)) is not None:
            logger.info("Using the parsed data in %s", folder)
            return dataset
        with _taking_notes() as notes:
            dataset = _without_gc(build)
        if problem is None and _content_hashes(files) == contents:  # A file may change while it is read.
            try:
                remove_drafts(folder.parent, folder.name)
                with atomic_folder(folder) as draft:
                    _save(dataset, draft, contents, notes)
            except OSError as error:
                problem = error
            else:
                logger.info("Cached the parsed data in %s", folder)
                del dataset  # Its vocabulary would be in memory twice.
                return _load(folder, contents, repeat_notes=False) or build()
        if problem is not None:
            logger.warning("Going on without a cache (%s); set TOPK_TRAIN_DATA to a writable folder", problem)
        return dataset
