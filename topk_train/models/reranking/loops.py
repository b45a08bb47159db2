"""Runs the second stage's inner loops: as plain Python for a process's first few rows, and compiled from then on.

Loading numba takes as long as a dozen rows take without it, and a first answer should not wait for that. A loop
computes in integers and float64 alone, so both ways give the same bits.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from pickle import UnpicklingError
from typing import Any

import numpy as np

# A query passes through about a dozen loops, and each counts its rows.
ROWS_BEFORE_COMPILING = 256

_rows_seen = 0
_unregistered_helpers: list[Callable[..., Any]] = []
_uncacheable: set[Callable[..., Any]] = set()
_thread, _preparing = threading.local(), threading.Lock()


def compile_now() -> None:
    """Use the compiled loops from the next call on. A server does this before it warms up."""
    global _rows_seen
    _rows_seen = ROWS_BEFORE_COMPILING


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that loops call. It must be in their file, since numba watches only that file for changes."""
    _unregistered_helpers.append(function)
    return function


@cache
def _compiled(function: Callable[..., Any], use_cache: bool) -> Callable[..., Any]:
    import numba.extending

    while _unregistered_helpers:
        numba.extending.register_jitable(_unregistered_helpers.pop())
    return numba.njit(function, nogil=True, cache=use_cache)


def _run_compiled(function: Callable[..., Any], arguments: list[Any]) -> Any:
    """A cache of compiled code that cannot be written or read only costs a compilation."""
    try:
        with _preparing:
            compiled = _compiled(function, function not in _uncacheable)
        return compiled(*arguments)
    except (RuntimeError, OSError, EOFError, UnpicklingError):  # The cache raises these, before the function runs.
        if function in _uncacheable:
            raise
        _uncacheable.add(function)
        return _run_compiled(function, arguments)


def _read_only(argument: Any) -> Any:
    """numba would compile a loop twice: for the arrays of training, and for the read-only ones of a saved model."""
    if isinstance(argument, np.ndarray) and argument.flags.writeable:
        argument = argument.view()
        argument.setflags(write=False)
    return argument


def loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a loop of `function`, whose first argument has about one entry for each row.

    A call with `scratch=n` hands the function a last argument of at least n int32 zeros, which it must leave as zeros.
    Each thread keeps that array, so a row never pays for clearing a place for every label or training row.
    """

    @wraps(function)
    def call(*arguments: Any, scratch: int | None = None) -> Any:
        global _rows_seen
        _rows_seen += len(arguments[0])
        given = list(map(_read_only, arguments))
        if scratch is not None:
            zeros = vars(_thread).pop("zeros", ())  # It goes back only if the loop ends, and so has cleared it.
            given.append(zeros if len(zeros) > scratch else np.zeros(scratch + 1, np.int32))
        if _rows_seen >= ROWS_BEFORE_COMPILING:
            result = _run_compiled(function, given)
        else:
            with np.errstate(over="ignore"):  # Hashes wrap around.
                result = function(*given)
        if scratch is not None:
            _thread.zeros = given[-1]
        return result

    return call
