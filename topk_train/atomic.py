"""Writes that leave either the old content or the new, whenever the process dies.

Content is written to a hidden draft beside its destination, and renamed when it is complete. These functions replace
whatever is at the destination, so callers first ask `topk_train.ownership` whether it is ours. A draft that a killed
process has left is removed by the next write to the same destination.
"""

import ctypes
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from topk_train.locks import holding

# No user would choose these endings, so a file that has one is ours to remove.
DRAFT_SUFFIX = ".topk_train-draft"
DRAFT_LOCK_SUFFIX = ".topk_train-writing"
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


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts of `path` whose writers have died. One that is still being written has its lock held."""
    for lock in path.parent.glob(f".{glob.escape(path.name[:48])}.*{DRAFT_LOCK_SUFFIX}"):
        with suppress(OSError), holding(lock) as is_locked:
            if is_locked:
                _remove(lock.with_suffix(DRAFT_SUFFIX))


@contextmanager
def scratch_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `path`. What is there after the block is removed.

    If the process is killed, the next call for the same `path` removes it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path)
    with ExitStack() as stack:
        while True:
            draft = path.with_name(f".{path.name:.48}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")
            with suppress(BlockingIOError):  # Another writer took the new lock for an abandoned one.
                stack.enter_context(holding(draft.with_suffix(DRAFT_LOCK_SUFFIX)))
                break
        stack.callback(_remove, draft)
        yield draft


def remove_drafts(folder: Path, name: str | None = None) -> None:
    """Remove the drafts in `folder`, also where it has no locks: those of the destination `name`, or else all.

    The caller must be the only writer of these destinations.
    """
    for suffix in (DRAFT_SUFFIX, DRAFT_LOCK_SUFFIX):
        for draft in folder.glob(f".{'*' if name is None else glob.escape(name[:48]) + '.*'}{suffix}"):
            _remove(draft)


def remove_folder(path: Path) -> None:
    """Remove a folder of ours. It is renamed first, so that a half-deleted one is never mistaken for a whole one."""
    with scratch_path(path) as draft:
        path.rename(draft)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a sibling path to write, which replaces `path` if the block succeeds. A symbolic link is followed."""
    path = path.resolve()
    with scratch_path(path) as draft:
        yield draft
        sync(draft)
        os.replace(draft, path)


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
    _remove(draft)  # After an exchange, it holds the old content.
    if previous.exists():
        with scratch_path(path) as discarded:
            previous.rename(discarded)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty sibling folder to fill, which replaces `path` if the block succeeds. A link is followed."""
    path = path.resolve()
    with scratch_path(path) as draft:
        draft.mkdir()
        yield draft
        publish_folder(draft, path)
