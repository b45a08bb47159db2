"""Reads arrays that may be mapped from files larger than memory.

A page that has been read counts as the process's own until it is unmapped. So a pass over an array goes block by
block, and unmaps what is behind it. The system's file cache still keeps those pages while it has room.
"""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

BLOCK_BYTES = 1 << 22
_LARGEST_PAGE = 1 << 21  # Reading one byte may map this much around it.


def mapping_of(array: Any) -> mmap.mmap | None:
    """The read-only mapping that `array` is a view of, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) and memoryview(array).readonly else None


def _advise(array: np.ndarray, advice: str, margin: int) -> None:
    if (mapping := mapping_of(array)) is None or not array.size or not hasattr(mmap, advice):
        return
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = (address - origin for address in np.lib.array_utils.byte_bounds(array))
    start = max(0, low - margin) // mmap.PAGESIZE * mmap.PAGESIZE
    mapping.madvise(getattr(mmap, advice), start, high + margin - start)


def unmap(array: np.ndarray) -> None:
    """Take a mapped array's pages out of this process. It stays readable. Other arrays are left alone."""
    _advise(array, "MADV_DONTNEED", _LARGEST_PAGE)


def read_ahead(array: np.ndarray) -> None:
    """Have the system start reading a mapped array from the disk, without waiting for it."""
    _advise(array, "MADV_WILLNEED", 0)


def in_memory(array: np.ndarray) -> np.ndarray:
    """A copy of a mapped array, which leaves none of its pages mapped. Any other array is returned as it is."""
    if mapping_of(array) is None:
        return array
    copy = np.array(array)
    unmap(array)
    return copy


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive parts of `array` along its first axis, of a few megabytes each. There is at least one."""
    step = max(1, BLOCK_BYTES // max(1, array[:1].nbytes))
    return (in_memory(array[start : start + step]) for start in range(0, max(len(array), 1), step))


def row_ranges(offsets: np.ndarray, entries: int) -> Iterator[tuple[int, int]]:
    """Consecutive ranges of rows that hold at most so many entries, or else one row. There is at least one.

    >>> list(row_ranges(np.array([0, 10, 20, 100, 110]), entries=32))
    [(0, 2), (2, 3), (3, 4)]
    """
    start, rows, most_rows = 0, len(offsets) - 1, max(1, entries // 8)
    while True:
        near = offsets[start : start + most_rows + 1]
        stop = min(rows, start + max(1, int(near.searchsorted(near[0] + entries, side="right")) - 1))
        unmap(near)
        yield start, stop
        if stop == rows:
            return
        start = stop
