"""Locks that tell whether the process that began some work is still alive. The system frees them when it dies.

A lock is a file that is open for writing, as NFS requires. It exists only while it is held, or after a kill, so it
leaves no litter in the user's folders, which `filelock` does not promise.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _open_locked(path: Path) -> int | None:
    """A descriptor that holds the lock on `path`, or None if the file system has no locks."""
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise
            return None
        # The last holder may have removed the file since we opened it, and a lock on that file keeps nobody out.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


@contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Hold the lock file `path` during the block, and then remove it.

    Yields:
        True, or False where nothing can be locked: on Windows, and on some network file systems.

    Raises:
        BlockingIOError: Someone else holds it.
    """
    descriptor = None if sys.platform == "win32" else _open_locked(path)
    try:
        yield descriptor is not None
    finally:
        with suppress(OSError):
            path.unlink()
        if descriptor is not None:
            os.close(descriptor)
