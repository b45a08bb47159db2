"""Where downloads and caches go."""

import os
from pathlib import Path


def data_root() -> Path:
    """`$TOPK_TRAIN_DATA`, or else `data` in the working folder."""
    return Path(os.environ.get("TOPK_TRAIN_DATA") or "data")
