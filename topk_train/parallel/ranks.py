"""The collectives that training uses: dense all-reduce, all-gather and broadcast, which gloo and NCCL both have."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

ALIGNMENT = 8  # In a message of bytes, each tensor starts at a multiple of the widest dtype.


@dataclass
class Ranks:
    """The processes that share a computation. All of them must call each collective together.

    With one process, such as `ALONE`, every collective returns its input.

    Attributes:
        rank: This process's index.
        size: The number of processes.
        bytes_sent: The payload that this rank has handed to collectives so far.

    >>> Ranks(rank=1, size=3).share(10)
    range(3, 6)
    """

    rank: int = 0
    size: int = 1
    bytes_sent: int = 0

    @classmethod
    def world(cls) -> "Ranks":
        """Return the ranks of torch's default process group, or a single rank if there is none."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def share(self, total: int, rank: int | None = None) -> range:
        """Return the contiguous part of range(total) that this or the given rank owns. Sizes differ by at most one."""
        rank = self.rank if rank is None else rank
        return range(total * rank // self.size, total * (rank + 1) // self.size)

    def _outgoing(self, tensor: Tensor) -> Tensor:
        self.bytes_sent += tensor.nbytes
        return tensor.contiguous()

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the elementwise sum over ranks. It may overwrite `tensor`."""
        if self.size > 1:
            dist.all_reduce(tensor := self._outgoing(tensor))
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Return the elementwise maximum over ranks. It may overwrite `tensor`."""
        if self.size > 1:
            dist.all_reduce(tensor := self._outgoing(tensor), dist.ReduceOp.MAX)
        return tensor

    def from_first(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor on every rank. It may overwrite `tensor`."""
        if self.size > 1:
            dist.broadcast(tensor := self._outgoing(tensor), 0)
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's tensor, in order of rank. The shapes must agree."""
        if self.size == 1:
            return [tensor]
        tensor = self._outgoing(tensor)
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return parts

    def gather_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Gather tensors of any dtypes in one message. Each gains a first axis of ranks. The shapes must agree."""
        if self.size == 1:
            return [tensor[None] for tensor in tensors]
        sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
        message = tensors[0].new_zeros(max(ALIGNMENT, sum(sizes)), dtype=torch.uint8)
        messages = message.new_empty(self.size, len(message))
        places = [slice(sum(sizes[:at]), sum(sizes[:at]) + tensor.nbytes) for at, tensor in enumerate(tensors)]
        for tensor, place in zip(tensors, places, strict=True):
            message[place].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        dist.all_gather(list(messages), self._outgoing(message))
        return [
            messages[:, place].view(tensor.dtype).reshape(self.size, *tensor.shape)
            for tensor, place in zip(tensors, places, strict=True)
        ]

    def gather_uneven(self, tensor: Tensor, lengths: Sequence[int] | None = None) -> list[Tensor]:
        """Gather tensors whose first axes differ in length. Passing the ranks' `lengths` saves a round trip."""
        if self.size == 1:
            return [tensor]
        if lengths is None:
            lengths = torch.cat(self.gather(torch.tensor([len(tensor)], device=tensor.device))).tolist()
        padded = tensor.new_zeros(max(1, *lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        return [part[:length] for part, length in zip(self.gather(padded), lengths, strict=True)]


ALONE = Ranks()
