"""Cuts a dataset into each rank's batches. No row is padded, dropped or seen twice."""

import random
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
    """Some rows of a split, of which each rank encodes its own part."""

    split: Split
    rows: np.ndarray  # The places in `split` of all ranks' rows.
    own: slice  # This rank's part of `rows`, which may be empty.
    inputs: Inputs  # The features of that part, on the device.

    @property
    def labelled_rows(self) -> int:
        """How many of `rows` have a true label."""
        offsets = self.split.labels.offsets
        return int(np.count_nonzero(offsets[self.rows + 1] > offsets[self.rows]))


class _Stream:
    """A data loader that makes each batch on demand. They are slices of arrays, so a worker would cost more."""

    def __init__(self, positions: range, make: Callable[[int], Any]) -> None:
        self.positions, self.make = positions, make

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.positions)


def truth_tensors(labels: Ragged, device: torch.device) -> Targets:
    """Each row's labels as padded (rows, most labels) ids and weights on `device`."""
    ids, weights = labels.padded()
    return Targets(torch.from_numpy(ids).to(device), torch.from_numpy(weights).to(device, torch.float64))


class TopKDataModule(pl.LightningDataModule):
    """Lightning's epoch is the stretch of steps from the module's current one to the next validation."""

    def __init__(self, dataset: Dataset, schedule: Schedule, ranks: Ranks, device: torch.device) -> None:
        super().__init__()
        self.dataset, self.schedule, self.ranks, self.device = dataset, schedule, ranks, device

    def batch(self, split: Split, rows: np.ndarray, step: int = 0) -> Batch:
        """Those `rows` of `split`, with the features of this rank's share on the device."""
        if self.dataset.kind == "tensor":
            # A torch Dataset may transform its items at random, which a resumed run must repeat.
            entropy = [self.schedule.seed, step, self.ranks.rank, int(rows[0])]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                set_seed(seed)
        share = self.ranks.share(len(rows))
        own = slice(share.start, share.stop)
        return Batch(split, rows, own, to_inputs(split.features.take(rows[own]), self.device))

    def step_batches(self, step: int) -> list[Batch]:
        """The batches of a training step: one, unless gradients are accumulated."""
        return [self.batch(self.dataset.train, rows, step) for rows in self.schedule.batches(step)]

    def train_dataloader(self) -> _Stream:
        assert self.trainer is not None
        step: Any = self.trainer.lightning_module.step
        return _Stream(range(step, self.schedule.next_validation(step)), self.step_batches)

    def _in_order(self, split: Split) -> _Stream:
        # Deep encoders get no larger batches than they train on, which their memory is known to hold.
        is_deep = self.dataset.kind in ("image", "tensor") or self.schedule.batch_size < 128
        size = self.schedule.batch_size if is_deep else max(self.schedule.batch_size, EVALUATION_ROWS)
        starts = range(0, len(split), size)
        return _Stream(starts, lambda start: self.batch(split, np.arange(start, min(start + size, len(split)))))

    def val_dataloader(self) -> _Stream:
        return self._in_order(self.dataset.val)

    def test_dataloader(self) -> _Stream:
        assert self.dataset.test is not None
        return self._in_order(self.dataset.test)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave the batch as it is: `batch` has put its tensors on the device."""
        return batch
