"""Collects the numbers that a step needs on the host, so that one collective and one wait deliver them all."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from topk_train.parallel.ranks import Ranks


class Reading:
    """Numbers on their way to the host. `values` holds them, as float64, once their `Tally` is settled."""

    values: np.ndarray

    def __init__(self, numbers: Tensor) -> None:
        self.numbers = numbers


class Tally:
    """The readings of one step. All ranks must share as many numbers, in the same order.

    A GPU runs behind the host, which queues its work. Whenever the host looks at a result, that queue runs empty. So
    the code of a step keeps its shapes independent of the data, and leaves what it has to know with the tally.

    Args:
        ranks: The processes of the job.
        device: Where the step runs.
        may_wait: Whether the step may still wait for the device, to solve rows that need more than their candidates.

    >>> tally = Tally(Ranks(), torch.device("cpu"))
    >>> reading = tally.share([3, torch.tensor(0.5)])
    >>> tally.settle()
    >>> reading.values.tolist()
    [[3.0, 0.5]]
    """

    def __init__(self, ranks: Ranks, device: torch.device, *, may_wait: bool = True) -> None:
        self.ranks, self.device, self.may_wait = ranks, device, may_wait
        self._readings: list[Reading] = []
        self._unsent: list[Reading] = []

    def read(self, numbers: Tensor | Sequence[Tensor | float]) -> Reading:
        """Ask for this rank's `numbers`. The values get the shape (1, numbers)."""
        if not isinstance(numbers, Tensor):
            scalars = (torch.as_tensor(number, dtype=torch.float64) for number in numbers)
            numbers = torch.stack([scalar.to(self.device, non_blocking=True) for scalar in scalars])
        self._readings.append(Reading(numbers.double()[None]))
        return self._readings[-1]

    def share(self, numbers: Tensor | Sequence[Tensor | float]) -> Reading:
        """Ask for the `numbers` of every rank. The values get the shape (ranks, numbers)."""
        self._unsent.append(self.read(numbers))
        return self._unsent[-1]

    def gather_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Do what `Ranks.gather_all` does, and take along the numbers that were shared so far."""
        gathered = self.ranks.gather_all([*tensors, *(reading.numbers[0] for reading in self._unsent)])
        for reading, numbers in zip(self._unsent, gathered[len(tensors) :], strict=True):
            reading.numbers = numbers
        self._unsent = []
        return gathered[: len(tensors)]

    def settle(self) -> None:
        """Wait for the device, and give every reading its values."""
        if not self._readings:
            return
        if self._unsent and self.ranks.size > 1:
            self.gather_all([])
        flat = torch.cat([reading.numbers.flatten() for reading in self._readings]).cpu().numpy()
        for reading in self._readings:
            size = reading.numbers.numel()
            reading.values, flat = flat[:size].reshape(reading.numbers.shape), flat[size:]
        self._readings, self._unsent = [], []
