"""Writes and maps safetensors files of NumPy arrays.

The safetensors package copies every array into memory unless it is given torch, so it only checks the files here.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

_KINDS = {"f": "F", "i": "I", "u": "U"}
_TYPES = {f"{letter}{8 * size}": f"<{kind}{size}" for kind, letter in _KINDS.items() for size in (1, 2, 4, 8)}
_TYPES["BOOL"] = "?"


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write arrays of numbers or booleans. One that is a memory map goes from file to file, without a copy."""
    # The widest types come first, so that each array starts at a multiple of its item size.
    ordered = sorted(((name, np.asarray(array)) for name, array in arrays.items()), key=lambda item: -item[1].itemsize)
    header, end = {}, 0
    for name, array in ordered:
        kind = "BOOL" if array.dtype == bool else f"{_KINDS[array.dtype.kind]}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """The file's arrays, as copy-on-write views of it: changing them never changes the file."""
    with safe_open(path, "numpy") as checked, path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        name: np.ndarray(entry["shape"], _TYPES[entry["dtype"]], content, start + entry["data_offsets"][0])
        for name, entry in entries.items()
    }
