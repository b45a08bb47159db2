"""Chooses between a numba kernel and its plain torch version, and manages the kernels' threads."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_use_torch_only = False
_lock = threading.Lock()  # numba's fallback thread pool aborts when two threads enter it.
_local = threading.local()  # numba keeps a thread count for each Python thread; this remembers what we last set.


def is_compiled(tensor: Tensor) -> bool:
    """Return whether a numba kernel handles this tensor, which is so for float32 and float64 on the CPU."""
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and not _use_torch_only


@contextmanager
def torch_twins() -> Iterator[None]:
    """Use the plain torch version of every kernel inside the block, so that the CPU runs the code that GPUs run."""
    global _use_torch_only
    before, _use_torch_only = _use_torch_only, True
    try:
        yield
    finally:
        _use_torch_only = before


@contextmanager
def restored_threads() -> Iterator[None]:
    """Put the thread counts of torch and numba back, at the end of the block, to what they were at its start.

    numba's count is restored only if numba was already imported at the start.

    >>> before = torch.get_num_threads()
    >>> with restored_threads():
    ...     torch.set_num_threads(before + 1)
    >>> torch.get_num_threads() == before
    True
    """
    torch_threads = torch.get_num_threads()
    numba = sys.modules.get("numba")
    if numba is not None:
        numba_threads = numba.get_num_threads()
        torch.set_num_threads(torch_threads)  # Asking numba starts its pool, which resets torch's count.
    _local.threads = None  # The caller may have set numba's count since our last kernel call.
    try:
        yield
    finally:
        if numba is not None:
            numba.set_num_threads(numba_threads)
        torch.set_num_threads(torch_threads)
        _local.threads = None  # The next kernel call has to set numba's count again.


def _follow_torch_threads() -> None:
    """Give numba as many threads as torch has."""
    threads = torch.get_num_threads()
    if getattr(_local, "threads", None) != threads:
        import numba

        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Starting numba's pool resets torch's count.
        _local.threads = threads


def run(module: str, kernel: str, *arguments: Any) -> Any:
    """Call the numba function `topk_train.kernels.<module>.<kernel>`, importing it on first use.

    Each tensor argument reaches the kernel as a NumPy array on the same memory, so the kernel can write to it.
    """
    function = getattr(import_module(f"topk_train.kernels.{module}"), kernel)
    with _lock:
        _follow_torch_threads()
        return function(*(item.detach().numpy() if isinstance(item, Tensor) else item for item in arguments))
