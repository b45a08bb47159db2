"""Chooses among the forms of a kernel: plain torch, numba for the CPU, and Triton for GPUs."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from topk_train.errors import UserError

log = logging.getLogger(__name__)

Backend = Literal["torch", "numba", "triton"]
Choice = Literal["auto", "torch", "numba", "triton"]
# A trial calls a kernel on a table of small whole numbers, which any precision multiplies exactly, and gives results.
Trial = Callable[[Tensor, torch.Generator], Sequence[Tensor]]
TRIAL_ROWS = 600
NUMBA_DTYPES = (torch.float32, torch.float64, torch.bfloat16)
TRITON_DTYPES = (torch.float32, torch.bfloat16)

_choice: Choice = "auto"
_use_torch_only = False
_verdicts: dict[tuple[Any, ...], Backend] = {}


def check_kernels(choice: Choice, device: torch.device) -> None:
    """Raise `UserError` if kernels of this kind cannot run on `device`."""
    if choice == "numba" and device.type != "cpu":
        raise UserError(f"trainer.kernels=numba is for the CPU, and the device is {device.type}; set it to auto")
    if choice == "triton" and find_spec("triton") is None:
        raise UserError("trainer.kernels=triton needs the package triton; install it, or set trainer.kernels=auto")
    if choice == "triton" and device.type != "cuda" and not is_interpreting_triton():
        raise UserError(f"trainer.kernels=triton needs a GPU, and the device is {device.type}; set it to auto")


def is_interpreting_triton() -> bool:
    """Return whether Triton runs its kernels in Python, which is slow but needs no GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def choose_kernels(choice: Choice) -> None:
    """Use this kind of kernel from now on, for the tensors that it can handle."""
    global _choice
    _choice = choice


@contextmanager
def using_kernels(choice: Choice) -> Iterator[None]:
    """Use this kind of kernel inside the block.

    >>> with using_kernels("torch"):
    ...     backend(torch.ones(1))
    'torch'
    """
    before = _choice
    choose_kernels(choice)
    try:
        yield
    finally:
        choose_kernels(before)


@contextmanager
def torch_twins() -> Iterator[None]:
    """Use every kernel's plain torch version inside the block, with the fixed shapes that a GPU needs."""
    global _use_torch_only
    before, _use_torch_only = _use_torch_only, True
    try:
        yield
    finally:
        _use_torch_only = before


def backend(tensor: Tensor) -> Backend:
    """Return the kind of kernel that handles this tensor. Torch handles every dtype and device that the others lack."""
    if _use_torch_only:
        return "torch"
    if _choice in ("auto", "numba") and tensor.is_cpu and tensor.dtype in NUMBA_DTYPES:
        return "numba"
    if (_choice == "triton" or (_choice == "auto" and _is_on_gpu(tensor))) and tensor.dtype in TRITON_DTYPES:
        return "triton"
    return "torch"


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and not is_interpreting_triton()


def whole_numbers(generator: torch.Generator, like: Tensor, *shape: int, below: int = 4, least: int = -3) -> Tensor:
    """Draw a trial's input, with the dtype and device of `like`. The run's own random numbers are not touched."""
    return torch.randint(least, below, shape, generator=generator).to(like)


def run_trial(trial: Trial, choice: Choice, device: torch.device, dtype: torch.dtype, dim: int) -> list[Tensor]:
    """Run a trial with this kind of kernel, always on the same table. The results come back on the CPU."""
    generator = torch.Generator().manual_seed(0)
    table = whole_numbers(generator, torch.empty(0, dtype=dtype, device=device), TRIAL_ROWS, dim)
    with using_kernels(choice), torch.no_grad(), torch.autocast(device.type, enabled=False):
        return [result.cpu() for result in trial(table, generator)]


def checked_backend(table: Tensor, name: str, trial: Trial) -> Backend:
    """Return `backend(table)`, except that `auto` takes a Triton kernel only if it has passed its trial.

    The trial runs once for each device, dtype and dimension. A kernel that cannot be imported, compiled or launched, or
    that disagrees with its torch twin, gives way to the twin.
    """
    kind = backend(table)
    if kind != "triton" or _choice != "auto":
        return kind
    case = (table.device, table.dtype, table.shape[1])
    if (name, *case) not in _verdicts:
        expected = run_trial(trial, "torch", *case)
        try:
            torch.testing.assert_close(run_trial(trial, "triton", *case), expected)
        except torch.OutOfMemoryError:  # This says nothing about the kernel.
            raise
        except Exception as error:
            reason = "disagrees with it" if isinstance(error, AssertionError) else "cannot run"
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            log.warning(
                "%s on %s: using plain torch, since the Triton kernel %s (%.300s).", name, case[0], reason, cause
            )
            _verdicts[name, *case] = "torch"
        else:
            log.info("%s on %s: using the Triton kernel, which agrees with plain torch.", name, case[0])
            _verdicts[name, *case] = "triton"
    return _verdicts[name, *case]


def is_compiled(tensor: Tensor) -> bool:
    """Return whether numba kernels handle this tensor of scores, which is so for float32 and float64 on the CPU."""
    return backend(tensor) == "numba" and tensor.dtype != torch.bfloat16


def may_wait(tensor: Tensor) -> bool:
    """Return whether reading this tensor's values is free, so that code may trim its shapes to them."""
    return tensor.is_cpu and not _use_torch_only


def _as_array(tensor: Tensor) -> Any:
    if tensor.requires_grad:
        tensor = tensor.detach()
    # NumPy has no bfloat16, so the kernels get its bits.
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@cache
def _module(name: str) -> Any:
    return import_module(f"topk_train.kernels.{name}")


def run(module: str, kernel: str, *arguments: Any) -> Any:
    """Call the numba function `topk_train.kernels.<module>.<kernel>`, importing it on first use.

    Each tensor argument reaches the kernel as a NumPy array on the same memory, so the kernel can write to it.
    """
    arrays = [_as_array(item) if isinstance(item, Tensor) else item for item in arguments]
    return getattr(_module(module), kernel)(*arrays)


def launch(kind: Backend, family: str, kernel: str, *arguments: Any) -> Any:
    """Call `kernel` of the module `cpu_<family>` or `triton_<family>`, which take the same arguments.

    The first argument is a tensor on the device. Tensors are made contiguous, so those that are written must be so.
    """
    arguments = tuple(item.contiguous() if isinstance(item, Tensor) else item for item in arguments)
    if kind == "numba":
        return run(f"cpu_{family}", kernel, *arguments)
    with torch.no_grad(), torch.cuda.device_of(arguments[0]):  # Triton launches on the current GPU.
        return getattr(_module(f"triton_{family}"), kernel)(*arguments)
