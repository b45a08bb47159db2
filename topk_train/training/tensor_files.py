"""Safetensors files with checksums for each block of rows, so that a reader can check just the rows it takes."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

BLOCK_ROWS = 2**16  # Part of the checkpoint format.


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


class TensorFile:
    """Maps a file into memory; what it returns is a view, to be copied. Damage is a ValueError."""

    def __init__(self, path: Path) -> None:
        self.path, self._tensors = path, load_file(path)
        with safe_open(path, "pt") as file:
            self._checksums = json.loads(file.metadata()["checksums"])
        self.names = list(self._tensors)

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """A tensor, or some of its rows, once the blocks that hold them have been checked."""
        tensor, blocks = self._tensors[name], _blocks(self._tensors[name])
        touched = range(len(blocks)) if rows is None else range(rows.start // BLOCK_ROWS, -(-rows.stop // BLOCK_ROWS))
        if any(_checksum(blocks[index]) != self._checksums[name][index] for index in touched):
            raise ValueError(f"{name} in {self.path.name} does not match its checksum")
        return tensor if rows is None else tensor[rows.start : rows.stop]
