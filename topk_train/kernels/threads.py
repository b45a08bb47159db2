"""Torch's team of CPU threads: how to start work on it, and how its threads wait for each other."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

CPU_TIMES = Path("/proc/stat")
WATCH_SECONDS = 0.2  # Linux counts CPU time in steps of 0.01 s, so a shorter look would be noisy.
TOLERATED_CORES = 0.3  # Other processes may take this much from our cores before spinning stops paying.


@cache
def team_launcher() -> int:
    """Return the address of `GOMP_parallel(function, argument, threads, flags)` in torch's OpenMP, or 0 without one.

    It is what GCC compiles `#pragma omp parallel` to, and the OpenMP libraries of LLVM and Intel have it too.
    """
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if launch is None else ctypes.cast(launch, ctypes.c_void_p).value or 0


@contextmanager
def sleeping_waits(threads: int) -> Iterator[None]:
    """Make idle OpenMP threads sleep at once, inside the block, where they would spin for about 10 ms.

    OMP_WAIT_POLICY is read only when torch is imported. But GNU OpenMP also stops spinning while it has more threads
    than the process has CPUs, so this keeps a spare team asleep beside the `threads` that work.
    """
    is_parked, is_released = threading.Event(), threading.Event()

    def park() -> None:
        try:
            launch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            do_nothing = ctypes.CDLL(None).free  # Of a null pointer.
            launch(team_launcher())(do_nothing, None, max(0, len(os.sched_getaffinity(0)) - threads) + 3, 0)
        finally:
            is_parked.set()
        is_released.wait()  # A team lives as long as the thread that started it.

    keeper = threading.Thread(target=park, name="topk_train spare team", daemon=True)
    keeper.start()
    try:
        is_parked.wait()
        yield
    finally:
        is_released.set()
        keeper.join()


def _seconds_of_others(cpus: set[int]) -> float:
    """Return the time that these CPUs have been busy, less this process's own CPU time."""
    names, ticks = {f"cpu{cpu}" for cpu in cpus}, 0
    for name, *fields in map(str.split, CPU_TIMES.read_text().splitlines()):
        if name in names:
            ticks += sum(map(int, fields[:3]))  # These are the user, nice and system times.
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _crowding(threads: int, stop: threading.Event) -> Iterator[bool]:
    """Yield, every WATCH_SECONDS until `stop` is set, whether other processes leave fewer cores than `threads`."""
    cpus = os.sched_getaffinity(0)
    used, then = _seconds_of_others(cpus), time.monotonic()
    while not stop.wait(WATCH_SECONDS):
        used_now, now = _seconds_of_others(cpus), time.monotonic()
        yield (used_now - used) / (now - then) + threads > len(cpus) + TOLERATED_CORES
        used, then = used_now, now


def _sleep_while_crowded(threads: int, stop: threading.Event) -> None:
    looks = _crowding(threads, stop)
    for is_crowded in looks:
        if is_crowded:
            with sleeping_waits(threads):
                while next(looks, False):
                    pass


@contextmanager
def adaptive_waits(threads: int) -> Iterator[None]:
    """Let idle threads spin while each has a core, and sleep while other processes compete for the cores.

    Spinning starts the next operation soonest. But a thread that shares its core spins its turn away, and all then wait
    for its next turn. The thread count stays as it is, since torch's results can depend on it.
    """
    has_own_policy = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if threads == 1 or has_own_policy or not CPU_TIMES.exists() or not team_launcher():
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_sleep_while_crowded, args=(threads, stop), name="topk_train waits", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()
