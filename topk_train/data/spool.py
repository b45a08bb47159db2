"""Arrays that are built by appending, and that move to the disk when they grow large."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from topk_train.data.mapped import blocks, mapping_of
from topk_train.data.root import data_root
from topk_train.data.rows import offsets_of
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged

MEMORY_BYTES = 1 << 23
_HEADER_BYTES = 128  # Of an `.npy` file, which NumPy pads to this size.


class _SpoolMapping(mmap.mmap):
    """A finished spool's file. `save_array` can give it a name while its descriptor is open."""

    descriptor: int
    shape: tuple[int, ...]


def _unnamed_file() -> tuple[BinaryIO, Path]:
    """A file that vanishes with the process, and its folder: beside the cache if that can be written."""
    folder = data_root() / "cache"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(tempfile.gettempdir())
    try:  # Unlike those of `tempfile`, such a file can get a name later.
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b", buffering=0), folder
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(dir=folder, buffering=0), folder


def _write_header(file: BinaryIO, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    description = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, description)


class Spool:
    """An array that grows along its first axis. All parts have one type, and one or two axes.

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

    def append(self, part: np.ndarray) -> None:
        self._parts.append(part)
        self._dtype, self._row_shape = part.dtype, part.shape[1:]
        self.rows, self._bytes = self.rows + len(part), self._bytes + part.nbytes
        if not (self.may_spill and self._bytes > MEMORY_BYTES):
            return
        if self._file is None:
            self._file, self._folder = _unnamed_file()
            weakref.finalize(self, self._file.close)
            self._file.seek(_HEADER_BYTES)
        with self._naming_the_folder():
            while self._parts:
                _write(self._file, self._parts.pop(0))

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write the parsed data into {self._folder} ({error.strerror}); it needs about four times the "
                "size of the files. Make room there, or set TOPK_TRAIN_DATA to a folder on a larger disk"
            ) from None

    def finish(self) -> np.ndarray:
        """All that was appended. If it has moved to the disk, it is mapped and read-only."""
        if self._file is None:
            parts, self._parts = self._parts, []
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        shape = (self.rows, *self._row_shape)
        with self._file as file, self._naming_the_folder():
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
        for name, array in vars(rows).items():
            if name != "offsets" and array is not None:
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
    arrays = vars(rows).values() if isinstance(rows, Ragged | Texts) else [rows]
    return any(mapping_of(array) is not None for array in arrays)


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
