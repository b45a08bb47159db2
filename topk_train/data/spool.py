"""Arrays that are built by appending, and that move to the disk when they grow large."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from topk_train.data.mapped import BLOCK_BYTES, blocks, in_memory, mapping_of, row_ranges
from topk_train.data.root import data_root
from topk_train.data.rows import offsets_of
from topk_train.errors import UserError

MEMORY_BYTES = 1 << 23
BYTES_WITHOUT_A_DISK = 1 << 28  # If the disk is full or cannot be written, so much stays in memory.
_HEADER_BYTES = 128  # Of an `.npy` file, which NumPy pads to this size.


class _SpoolMapping(mmap.mmap):
    """A finished spool's file. `save_array` can give it a name while its descriptor is open."""

    descriptor: int
    shape: tuple[int, ...]


def _scratch_folder() -> Path:
    """The cache's folder if there is one that can be written, and otherwise the system's temporary folder."""
    cache = data_root() / "cache"
    return cache if os.access(cache, os.W_OK) else Path(tempfile.gettempdir())


def _unnamed_file() -> BinaryIO:
    """A file that vanishes with the process, however that ends."""
    try:  # Unlike those of `tempfile`, such a file can get a name later.
        return open(os.open(_scratch_folder(), os.O_TMPFILE | os.O_RDWR, 0o666), "w+b", buffering=0)
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(dir=_scratch_folder(), buffering=0)


def _write_header(file: BinaryIO, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, description)


class Spool:
    """An array that grows along its first axis. Parts have one or two axes, and get the type of the first.

    Args:
        may_spill: Whether it moves into an unnamed file once it is over `MEMORY_BYTES`.

    Example:
        >>> spool = Spool(may_spill=False)
        >>> spool.append(np.arange(2)), spool.append(np.arange(1)), spool.finish().tolist()
        (None, None, [0, 1, 0])
    """

    def __init__(self, may_spill: bool) -> None:
        self.may_spill, self.rows, self._bytes = may_spill, 0, 0
        self._parts: list[np.ndarray] = []
        self._file: BinaryIO | None = None
        self._written_rows, self._has_failed = 0, False

    def append(self, part: np.ndarray) -> None:
        if not self.rows:
            self._dtype, self._row_shape, self._parts = part.dtype, part.shape[1:], []
        self._parts.append(part.astype(self._dtype, copy=False))
        self.rows, self._bytes = self.rows + len(part), self._bytes + self._parts[-1].nbytes
        if self._bytes > (MEMORY_BYTES if self.may_spill else math.inf) and not self._does_without_the_disk():
            try:
                self._spill()
            except OSError as error:
                self._go_on_in_memory(error)

    def _does_without_the_disk(self) -> bool:
        return self._has_failed and self._bytes <= BYTES_WITHOUT_A_DISK

    def _spill(self) -> None:
        if self._file is None:
            self._file = _unnamed_file()
            weakref.finalize(self, self._file.close)
            self._file.seek(_HEADER_BYTES)
        while self._parts:
            _write(self._file, self._parts[0])
            self._written_rows += len(self._parts.pop(0))

    def _go_on_in_memory(self, error: OSError) -> None:
        self._has_failed = True
        if not self._does_without_the_disk():
            raise UserError(
                f"cannot write the parsed data into {_scratch_folder()} ({error.strerror}); it needs about four times "
                "the size of the files. Make room there, or set TOPK_TRAIN_DATA to a folder on a larger disk"
            ) from None
        if self._file is not None:
            with self._file as file:
                file.seek(_HEADER_BYTES)
                written = np.fromfile(file, self._dtype, self._written_rows * math.prod(self._row_shape))
            self._parts.insert(0, written.reshape(-1, *self._row_shape))
        self._file, self._written_rows = None, 0

    def finish(self) -> np.ndarray:
        """All that was appended. If it has moved to the disk, it is mapped and read-only."""
        if self._file is None:
            parts, self._parts = self._parts, []
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        shape = (self.rows, *self._row_shape)
        with self._file as file:
            file.seek(0)
            _write_header(file, self._dtype, shape)
            mapping = _SpoolMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping.descriptor, mapping.shape = os.dup(file.fileno()), shape
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return np.ndarray(shape, self._dtype, mapping, _HEADER_BYTES)


def _write(file: BinaryIO, array: np.ndarray) -> None:
    for block in blocks(array):
        content = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
        while len(content):  # A file without a buffer may take only a part.
            content = content[file.write(content.data) :]


class RowSpool:
    """A `Spool` of rows of varying length: `Ragged`, `Texts`, or another class of offsets and flat arrays."""

    def __init__(self, may_spill: bool) -> None:
        self.may_spill, self._entries = may_spill, 0
        self._offsets = Spool(may_spill)
        self._offsets.append(offsets_of([]))
        self._flat: dict[str, Spool] = {}

    def __len__(self) -> int:
        return self._offsets.rows - 1

    def append(self, rows: Any) -> None:
        self._kind = type(rows)
        self._offsets.append(rows.offsets[1:] + np.int64(self._entries))
        self._entries += int(rows.offsets[-1])
        for name, array in _flat_arrays(rows).items():
            self._flat.setdefault(name, Spool(self.may_spill)).append(array)

    def finish(self) -> Any:
        return self._kind(offsets=self._offsets.finish(), **{name: flat.finish() for name, flat in self._flat.items()})


def spooled(parts: Iterable[Any], may_spill: bool) -> Any:
    """One or more arrays, or sets of rows that `RowSpool` takes, joined."""
    spool: Any = None
    for part in parts:
        if spool is None:
            spool = Spool(may_spill) if isinstance(part, np.ndarray) else RowSpool(may_spill)
        spool.append(part)
    return spool.finish()


def is_on_disk(rows: Any) -> bool:
    """Whether an array, `Ragged` or `Texts` is mapped. What is made of it may then be too large for memory as well."""
    arrays = vars(rows).values() if hasattr(rows, "offsets") else [rows]
    return any(mapping_of(array) is not None for array in arrays)


def _flat_arrays(rows: Any) -> dict[str, np.ndarray]:
    return {name: array for name, array in vars(rows).items() if name != "offsets" and array is not None}


def part_of(rows: Any, start: int, stop: int) -> Any:
    """The rows of a `Ragged` or `Texts` from `start` up to `stop`, in memory."""
    offsets = in_memory(rows.offsets[start : stop + 1])
    entries = {name: in_memory(array[offsets[0] : offsets[-1]]) for name, array in _flat_arrays(rows).items()}
    return type(rows)(offsets=offsets - offsets[0], **entries)


def row_blocks(rows: Any) -> Iterator[Any]:
    """Consecutive parts of an array, `Ragged` or `Texts`, each of a few megabytes and in memory."""
    if isinstance(rows, np.ndarray):
        return blocks(rows)
    entries = BLOCK_BYTES // sum(array.itemsize for array in _flat_arrays(rows).values())
    return (part_of(rows, *span) for span in row_ranges(rows.offsets, entries))


def save_array(array: np.ndarray, path: Path) -> None:
    """Write an `.npy` file in bounded memory. Where Linux allows it, a spool's own file becomes that file."""
    mapping = mapping_of(array)
    if isinstance(mapping, _SpoolMapping) and array.shape == mapping.shape and array.flags.c_contiguous:
        with suppress(OSError, NotImplementedError):
            # The descriptor of a folder is not used, but makes Python call linkat, which alone follows this link.
            os.link(f"/proc/self/fd/{mapping.descriptor}", path, src_dir_fd=mapping.descriptor)
            return
    with path.open("wb") as file:
        _write_header(file, array.dtype, array.shape)
        _write(file, array)
