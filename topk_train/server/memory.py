"""Keeps a server that has swapped its model from staying as large as two models."""

import ctypes
import gc
import sys
import time
from typing import Any
from weakref import ref

M_ARENA_MAX = -8  # From malloc.h.


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(system := ctypes.CDLL(None), name):
        getattr(system, name)(*arguments)


def use_one_heap() -> None:
    """glibc gives each thread a heap, and cannot trim those. The threads here take turns anyway."""
    _call_glibc("mallopt", M_ARENA_MAX, 1)


def release_when_unused(model: ref[Any]) -> None:
    """Wait until the model's last requests are answered, and give its memory back to the system."""
    for pause in (0.05, 0.2, 1, 5, 30):
        time.sleep(pause)
        gc.collect()  # A refused request's traceback holds the model in a cycle of references.
        if model() is None:
            break
    _call_glibc("malloc_trim", 0)
