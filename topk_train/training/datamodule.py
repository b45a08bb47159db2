"""Cuts a dataset into each rank's batches. No row is padded, dropped or seen twice."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from topk_train.data.dataset import Dataset, Split
from topk_train.losses.surrogate import Targets
from topk_train.models.inputs import Inputs, to_inputs
from topk_train.parallel.ranks import Ranks
from topk_train.ragged import Ragged
from topk_train.training.schedule import Schedule

EVALUATION_ROWS = 512


@dataclass(frozen=True)
class Batch:
    split: Split
    rows: np.ndarray  # Of all ranks.
    own: slice  # This rank's part of `rows`, which may be empty.
    inputs: Inputs  # Of that part.


class _Stream:
    """Batches are slices of arrays, so they are made in place: a worker process would cost more than it saves."""

    def __init__(self, positions: range, make: Callable[[int], Any]) -> None:
        self.positions, self.make = positions, make

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.positions)


def truth_tensors(labels: Ragged, device: torch.device) -> Targets:
    ids, weights = labels.padded()
    return Targets(torch.from_numpy(ids).to(device), torch.from_numpy(weights).to(device, torch.float64))


class TopKDataModule(pl.LightningDataModule):
    """Lightning's epoch is the stretch of steps from the module's current one to the next validation."""

    def __init__(self, dataset: Dataset, schedule: Schedule, ranks: Ranks, device: torch.device) -> None:
        super().__init__()
        self.dataset, self.schedule, self.ranks, self.device = dataset, schedule, ranks, device

    def batch(self, split: Split, rows: np.ndarray) -> Batch:
        share = self.ranks.share(len(rows))
        own = slice(share.start, share.stop)
        return Batch(split, rows, own, to_inputs(split.features.take(rows[own]), self.device))

    def step_batches(self, step: int) -> list[Batch]:
        return [self.batch(self.dataset.train, rows) for rows in self.schedule.batches(step)]

    def train_dataloader(self) -> _Stream:
        assert self.trainer is not None
        step: Any = self.trainer.lightning_module.step
        return _Stream(range(step, self.schedule.next_validation(step)), self.step_batches)

    def _in_order(self, split: Split) -> _Stream:
        # Deep encoders get no larger batches than they train on, which their memory is known to hold.
        is_deep = self.dataset.kind == "image" or self.schedule.batch_size < 128
        size = self.schedule.batch_size if is_deep else max(self.schedule.batch_size, EVALUATION_ROWS)
        starts = range(0, len(split), size)
        return _Stream(starts, lambda start: self.batch(split, np.arange(start, min(start + size, len(split)))))

    def val_dataloader(self) -> _Stream:
        return self._in_order(self.dataset.val)

    def test_dataloader(self) -> _Stream:
        assert self.dataset.test is not None
        return self._in_order(self.dataset.test)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch
