"""Keeps commands from replacing or removing files that they did not write.

A file is recognised by its content and not by a list kept beside it, so the rule also holds for folders that were
moved, copied, or written by an earlier release.
"""

import gzip
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from topk_train.errors import UserError

HEAD_BYTES = 2**16

Recogniser = Callable[[Path], bool]
"""Tells whether an existing path holds something that topk_train wrote. It may raise for one that it cannot read."""


def begins_like(pattern: str) -> Recogniser:
    """Recognise a file whose text, after any gzip is undone, matches the regular expression `pattern` at its start."""

    def recognise(path: Path) -> bool:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return re.match(pattern.encode(), file.read(HEAD_BYTES), re.DOTALL) is not None

    return recognise


def is_replaceable(path: Path, is_ours: Recogniser) -> bool:
    """Whether writing to `path` loses nothing of the user's: it is absent, empty, or ours."""
    try:
        if not path.exists():
            return True
        is_empty = not os.listdir(path) if path.is_dir() else path.is_file() and path.stat().st_size == 0
        return is_empty or ((path.is_dir() or path.is_file()) and is_ours(path))
    except (OSError, EOFError, ValueError, LookupError, TypeError, RecursionError, zlib.error):
        return False  # What we cannot read, we cannot tell is ours.


def check_replaceable(path: Path, is_ours: Recogniser, advice: str = "set another output_dir") -> None:
    """Raise `UserError`, which ends with `advice`, unless `path` is absent, empty, or ours."""
    if not is_replaceable(path, is_ours):
        what = "holds files that topk_train did not write" if path.is_dir() else "was not written by topk_train"
        raise UserError(f"{path} {what}, and would be replaced. Nothing there was changed: move it away, or {advice}")
