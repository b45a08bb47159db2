"""Safetensors files with checksums for each block of rows, so that a reader can check just the rows it takes."""

import json
import mmap
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

BLOCK_ROWS = 2**16  # Part of the checkpoint format.
_TYPES = {"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64} | {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}")
    for kind, sizes in (("float", (16, 32, 64)), ("int", (8, 16, 32, 64)), ("uint", (8, 16, 32, 64)))
    for bits in sizes
}


def _checksum(block: Tensor) -> int:
    """The sum of its 64-bit words, which shows flipped bits and zeroed pages and runs at the speed of memory."""
    content = block.reshape(-1).view(torch.uint8).numpy()
    words, rest = np.split(content, [len(content) - len(content) % 8])
    return (int(words.view("<u8").sum(dtype=np.uint64)) + int.from_bytes(rest.tobytes(), "little")) % 2**64


def _blocks(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.atleast_1d(tensor).split(BLOCK_ROWS) if tensor.numel() else ()


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write `tensors` as a safetensors file, with the checksums in its metadata."""
    # Shared memory, as of tied weights, is refused by safetensors.
    unshared, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        unshared[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    checksums = {name: [_checksum(block) for block in _blocks(tensor)] for name, tensor in unshared.items()}
    save_file(unshared, path, {"checksums": json.dumps(checksums)})


def _map_tensors(path: Path) -> dict[str, Tensor]:
    """Read-only views of a checked file. safetensors would map it writable, which a `ulimit` counts as memory."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        first = 8 + int.from_bytes(content[:8], "little")
        entries = {name: entry for name, entry in json.loads(content[8:first]).items() if name != "__metadata__"}
        tensors = {}
        for name, entry in entries.items():
            (start, stop), dtype = entry["data_offsets"], _TYPES[entry["dtype"]]
            view = memoryview(content)[first + start : first + stop]
            flat = torch.frombuffer(view, dtype=dtype) if stop > start else torch.empty(0, dtype=dtype)
            tensors[name] = flat.reshape(entry["shape"])
        return tensors


class TensorFile:
    """Maps a file into memory; what it returns is a read-only view, to be copied. Damage is a ValueError."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "numpy") as file:  # This checks the header against the file's size.
            self._checksums = json.loads(file.metadata()["checksums"])
        self.path, self._tensors = path, _map_tensors(path)
        self.names = list(self._tensors)

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or some of its rows, once the blocks that hold them have been checked."""
        tensor, blocks = self._tensors[name], _blocks(self._tensors[name])
        touched = range(len(blocks)) if rows is None else range(rows.start // BLOCK_ROWS, -(-rows.stop // BLOCK_ROWS))
        if any(_checksum(blocks[index]) != self._checksums[name][index] for index in touched):
            raise ValueError(f"{name} in {self.path.name} does not match its checksum")
        return tensor if rows is None else tensor[rows.start : rows.stop]
