"""The cores and the memory that this process may use, which in a container or a Slurm job are not the machine's."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

CGROUPS, PROC = Path("/sys/fs/cgroup"), Path("/proc")
MAX_THREADS = 16  # Each holds a batch and its temporary arrays, so this bounds the memory on any machine.


def words_of(path: Path) -> list[str]:
    """The words of a file in which Linux describes the system, or none where there is no such file."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, all of whose limits apply."""
    for line in words_of(PROC / "self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):  # Version 2 names no controller.
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def usable_cores() -> int:
    """How many threads can run at once, by the affinity, any CPU quota, and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        limits.append(int(asked))
    for folder in cgroup_folders("cpu"):
        quota = [word for name in ("max", "cfs_quota_us", "cfs_period_us") for word in words_of(folder / f"cpu.{name}")]
        if quota and quota[0].isdecimal():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


class MemoryLimit(NamedTuple):
    """Something that limits memory, the bytes that it leaves, and whether the machine's other ranks share them."""

    name: str
    free: int
    is_shared: bool


def _figures(path: Path) -> dict[str, int]:
    """The numbers in a file of lines such as `MemFree: 12 kB`, by the word before each."""
    return {name.rstrip(":"): int(value) for name, value in pairwise(words_of(path)) if value.isdecimal()}


def memory_limits() -> Iterator[MemoryLimit]:
    """What limits this process's memory. Cached files count as free, since the system drops them when it must."""
    machine = _figures(PROC / "meminfo")
    if "MemAvailable" in machine:
        yield MemoryLimit("this machine", 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0)), True)
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):  # macOS does not say what is free.
        yield MemoryLimit("this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), True)
    for folder in cgroup_folders("memory"):
        for most in filter(str.isdecimal, words_of(folder / "memory.max") + words_of(folder / "memory.limit_in_bytes")):
            used = _figures(folder / "memory.stat")
            free = int(most) - used.get("anon", used.get("total_rss", 0))
            yield MemoryLimit("the memory limit of this container or job", free, True)
    if own := _figures(PROC / "self/status"):
        import resource

        for kind, name, size in ((resource.RLIMIT_AS, "-v", "VmSize"), (resource.RLIMIT_DATA, "-d", "VmData")):
            if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield MemoryLimit(f"ulimit {name}", allowed - 1024 * own.get(size, 0), False)


def _thread_count() -> int:
    """A run sets torch's threads to its share of the machine, so they are a limit too wherever torch is loaded."""
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", lambda: MAX_THREADS)
    return min(usable_cores(), torch_threads(), MAX_THREADS)


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on all cores, for work in NumPy or Arrow. It keeps the order, and reads only a few items ahead."""
    items = iter(items)
    first_items = list(islice(items, 2))
    threads = 1 if len(first_items) < 2 else _thread_count()
    if threads == 1:
        yield from map(function, chain(first_items, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in chain(first_items, items):
            running.append(pool.submit(function, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
