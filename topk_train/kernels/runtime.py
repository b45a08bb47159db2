"""Chooses between a compiled kernel and its torch twin, and calls the compiled ones safely."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_twins_only = False
_lock = threading.Lock()  # numba's fallback thread pool aborts when two threads enter it.
_local = threading.local()


def is_compiled(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and not _twins_only


@contextmanager
def torch_twins() -> Iterator[None]:
    """Run on the CPU the code that GPUs run."""
    global _twins_only
    before, _twins_only = _twins_only, True
    try:
        yield
    finally:
        _twins_only = before


def _follow_torch_threads() -> None:
    threads = torch.get_num_threads()
    if getattr(_local, "threads", None) != threads:
        import numba

        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Starting numba's pool resets torch's count.
        _local.threads = threads


def run(module: str, kernel: str, *arguments: Any) -> Any:
    """Call a numba kernel, which sees each tensor as an array on the same memory."""
    function = getattr(import_module(f"topk_train.kernels.{module}"), kernel)
    with _lock:
        _follow_torch_threads()
        return function(*(item.detach().numpy() if isinstance(item, Tensor) else item for item in arguments))
