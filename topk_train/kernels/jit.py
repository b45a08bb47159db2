"""Compiles numba functions, and runs them on torch's threads.

A `team_kernel` is a serial function that every thread enters, and whose threads share out the work among themselves:

    @team_kernel()
    def double(team, rows):
        if join(team) < 0:
            return
        row = claim(team)
        while row < len(rows):
            for j in range(rows.shape[1]):
                rows[row, j] *= 2
            row = claim(team)

    double(rows)

numba's own `prange` compiles a function four times over, may start a second pool of threads that competes with torch's,
and gives each thread a fixed share, so that all wait for one whose core is busy.
"""

import pickle
import zlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from topk_train.kernels.threads import team_launcher

NEXT_PART, NEXT_WORKER, THREADS, LAUNCHER = range(4)  # The entries of a `team` array.
# Without numba's runtime a function cannot allocate. It compiles sooner, and its threads share no reference counts.
_LEAN = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_INT, _LONG, _POINTER = ir.IntType(32), ir.IntType(64), cgutils.voidptr_t
_FLOAT_MODE = ir.ArrayType(_LONG, 8)  # This holds the `fenv_t` of any platform.

Decorator = Callable[[Callable[..., Any]], Any]


@cache
def _source_checksum() -> str:
    """numba notices a change in a kernel's own file, but not in the files whose functions were compiled into it."""
    patterns = ("jit.py", "precision.py", "simd*.py", "cpu_*.py")
    paths = [path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern))]
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def cached(**options: Any) -> Decorator:
    """Like `njit(cache=True, **options)`, but a cache that cannot be written or read only costs a compilation.

    The result is called from Python alone.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        function.__qualname__ += f"_{_source_checksum()}"  # It names the cache's files.
        uncached = njit(**options)(function)
        try:
            compiled = njit(cache=True, **options)(function)
        except RuntimeError:  # numba has found no folder that it may write to.
            compiled = uncached

        @wraps(function)
        def call(*arguments: Any) -> Any:
            nonlocal compiled
            try:
                return compiled(*arguments)
            except (OSError, EOFError, pickle.UnpicklingError):  # The cache raises these, before the function runs.
                compiled = uncached
                return compiled(*arguments)

        return call

    return decorate


def helper(**options: Any) -> Decorator:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return njit(no_cpython_wrapper=True, **_LEAN, **options)


def team_kernel(**options: Any) -> Decorator:
    """Compile a function whose first argument is a `team`, for `join` and `claim`. Callers leave that argument out.

    The function returns nothing, and can neither allocate nor raise. Its result must not depend on which thread claims
    which part. A caller may pass `threads=1` for work that is too small to share.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        compiled, launcher = cached(nogil=True, **_LEAN, **options)(function), team_launcher()

        @wraps(function)
        def call(*arguments: Any, threads: int | None = None) -> None:
            threads = (threads or torch.get_num_threads()) if launcher else 1
            compiled(np.array([0, -1 if threads > 1 else 0, threads, launcher], np.int64), *arguments)

        return call

    return decorate


def _team_entry(context: Any, builder: Any, signature: Any, arguments: Any, index: int) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [_LONG(index)])


@intrinsic
def claim(_: Any, team: Any) -> Any:
    """Return the next of the numbers 0, 1, 2, …, each of which goes to one thread of the team."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _team_entry(context, builder, signature, arguments, NEXT_PART)
        return builder.atomic_rmw("add", counter, _LONG(1), "monotonic")

    return types.int64(team), generate


def _float_mode(builder: Any, name: str, mode: Any) -> None:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_POINTER]), name)
    builder.call(function, [builder.bitcast(mode, _POINTER)])


def _thread_entry(kernel: Any, packed_type: Any) -> Any:
    """Define a C function `void entry(void *packed)` that calls `kernel` with the arguments in `packed`.

    The thread takes on the caller's floating-point mode meanwhile, or else tiny numbers would be flushed to zero or not
    by the chance of who claims them.
    """
    entry = ir.Function(kernel.module, ir.FunctionType(ir.VoidType(), [_POINTER]), f"{kernel.name}.entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    packed = builder.bitcast(entry.args[0], packed_type.as_pointer())
    mode, *fields = (builder.gep(packed, [_INT(0), _INT(index)]) for index in range(len(packed_type.elements)))
    # numba passes the places for a result and an exception ahead of a function's own arguments.
    places = [builder.alloca(_POINTER) for _ in range(len(kernel.args) - len(fields))]
    places = [builder.bitcast(place, argument.type) for place, argument in zip(places, kernel.args, strict=False)]
    own_mode = builder.alloca(_FLOAT_MODE)
    _float_mode(builder, "fegetenv", own_mode)
    _float_mode(builder, "fesetenv", mode)
    builder.call(kernel, [*places, *map(builder.load, fields)], attrs=["noinline"])
    _float_mode(builder, "fesetenv", own_mode)
    builder.ret_void()
    return entry


@intrinsic
def join(_: Any, team: Any) -> Any:
    """Return this thread's number in the team, from 0. It must be the first thing that a kernel does.

    The call from Python gets -1, and must then return: by that time every thread has run the kernel to its end.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter, threads, launcher = (
            _team_entry(context, builder, signature, arguments, index) for index in (NEXT_WORKER, THREADS, LAUNCHER)
        )
        worker = builder.atomic_rmw("add", counter, _LONG(1), "monotonic")
        with builder.if_then(builder.icmp_signed("<", worker, _LONG(0))):
            values = context.call_conv.get_arguments(builder.function)
            packed_type = ir.LiteralStructType([_FLOAT_MODE, *(value.type for value in values)])
            packed = cgutils.alloca_once(builder, packed_type)
            _float_mode(builder, "fegetenv", packed)
            for index, value in enumerate(values, 1):
                builder.store(value, builder.gep(packed, [_INT(0), _INT(index)]))
            entry = _thread_entry(builder.function, packed_type)
            launch_type = ir.FunctionType(ir.VoidType(), [entry.type, _POINTER, _INT, _INT])
            launch = builder.inttoptr(builder.load(launcher), launch_type.as_pointer())
            size = builder.trunc(builder.load(threads), _INT)
            builder.call(launch, [entry, builder.bitcast(packed, _POINTER), size, _INT(0)])
        return worker

    return types.int64(team), generate
