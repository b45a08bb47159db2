"""Writes that leave either the old content or the new, whenever the process dies.

Content is written to a hidden draft beside its destination, and renamed when it is complete. These functions replace
whatever is at the destination, so callers first ask `topk_train.ownership` whether it is ours.
"""

import ctypes
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# No user would choose these endings, so a file that has one is ours to remove.
DRAFT_SUFFIX = ".topk_train-draft"
PREVIOUS_SUFFIX = ".topk_train-previous"
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD of Linux, and the flag that swaps on both Linux and macOS.


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _new_draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name:.48}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")


def remove_drafts(folder: Path, name: str | None = None) -> None:
    """Remove the drafts that killed processes left in `folder`: those of the destination `name`, or else all.

    The caller must be the only writer of these destinations.
    """
    for draft in folder.glob(f".{'*' if name is None else glob.escape(name[:48]) + '.*'}{DRAFT_SUFFIX}"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def remove_folder(path: Path) -> None:
    """Remove a folder of ours. It is renamed first, so that a half-deleted one is never mistaken for a whole one."""
    shutil.rmtree(path.rename(_new_draft(path)), ignore_errors=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a sibling path to write, which replaces `path` if the block succeeds. A symbolic link is followed."""
    path = path.resolve()
    draft = _new_draft(path)
    try:
        yield draft
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, atomically."""
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one system call. Returns False where that cannot be done, as on Windows and NFS."""
    if sys.platform == "win32":
        return False
    system, source, target = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(system, "renameat2"):
        return system.renameat2(_CURRENT_FOLDER, source, _CURRENT_FOLDER, target, _EXCHANGE) == 0
    return hasattr(system, "renamex_np") and system.renamex_np(source, target, _EXCHANGE) == 0


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}{PREVIOUS_SUFFIX}")


def published(path: Path) -> Path:
    """Where to read the folder `path`: there, or where a writer that was killed between two renames set it aside."""
    if path.exists():
        return path
    previous = _previous(path.resolve())
    return previous if previous.is_dir() else path


def publish_folder(draft: Path, path: Path) -> None:
    """Move the finished folder `draft` to `path`, in place of any folder there.

    At every moment `published(path)` is the whole old folder or the whole new one.
    """
    for entry in [*draft.rglob("*"), draft]:
        sync(entry)
    previous = _previous(path)
    if not path.exists():
        os.replace(draft, path)
    elif not _exchange(draft, path):
        shutil.rmtree(previous, ignore_errors=True)
        os.replace(path, previous)
        os.replace(draft, path)
    sync(path.parent)
    for replaced in (draft, previous):
        if replaced.exists():
            remove_folder(replaced)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty sibling folder to fill, which replaces `path` if the block succeeds. A link is followed."""
    path = path.resolve()
    draft = _new_draft(path)
    draft.mkdir()
    try:
        yield draft
        publish_folder(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
