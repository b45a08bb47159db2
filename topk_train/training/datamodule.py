"""Cuts a dataset into each rank's batches. No row is padded, dropped or seen twice."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import LARGE_BYTES
from topk_train.data.mapped import read_ahead, unmap
from topk_train.losses.surrogate import Targets
from topk_train.models.inputs import Inputs, staged, staged_inputs, upload, uploaded
from topk_train.parallel.ranks import Ranks
from topk_train.ragged import Ragged
from topk_train.training.schedule import Schedule

EVALUATION_ROWS = 512
SHUFFLED_BLOCK_BYTES = 1 << 16  # A disk reads this much about as quickly as one row.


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


@dataclass(frozen=True)
class _Stream:
    """A data loader. Batches are slices of arrays, so a worker process would cost more than it saves.

    Attributes:
        positions: What `stage` is called with, in order.
        stage: Makes an item on the host.
        finish: Puts it on the device.
        prefetches: Whether a thread stages the next item while the present one is in use.
    """

    positions: range
    stage: Callable[[int], Any]
    finish: Callable[[Any], Any]
    prefetches: bool

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Any]:
        return map(self.finish, self._prefetched() if self.prefetches else map(self.stage, self.positions))

    def _prefetched(self) -> Iterator[Any]:
        with ThreadPoolExecutor(1) as pool:
            submitted = (pool.submit(self.stage, position) for position in self.positions)
            present = next(submitted, None)
            while present is not None:
                following = next(submitted, None)
                yield present.result()
                present = following


def truth_tensors(labels: Ragged, device: torch.device) -> Targets:
    """Each row's labels as padded (rows, most labels) ids and weights on `device`."""
    ids, weights = labels.padded()
    return Targets(upload(staged(ids, None, device), device), upload(staged(weights, np.float64, device), device))


def block_rows_for(dataset: Dataset) -> int:
    """How many consecutive rows are shuffled together. It follows from the data alone, so any machine resumes alike."""
    features = dataset.train.features
    if dataset.kind == "image" or features.nbytes < LARGE_BYTES:  # An image takes longer to train on than to read.
        return 1
    return max(1, SHUFFLED_BLOCK_BYTES * len(features) // features.nbytes)


class TopKDataModule(pl.LightningDataModule):
    """Lightning's epoch is the stretch of steps from the module's current one to the next validation."""

    def __init__(self, dataset: Dataset, schedule: Schedule, ranks: Ranks, device: torch.device) -> None:
        super().__init__()
        self.dataset, self.ranks, self.device = dataset, ranks, device
        self.schedule = replace(schedule, block_rows=block_rows_for(dataset))
        # On the CPU a thread would only take a core from the step. A torch Dataset uses the global random numbers.
        self.prefetches = device.type != "cpu" and dataset.kind != "tensor"
        self._window: np.ndarray | None = None

    def _staged(self, split: Split, rows: np.ndarray, step: int = 0) -> Batch:
        if self.dataset.kind == "tensor":
            # A torch Dataset may transform its items at random, which a resumed run must repeat.
            entropy = [self.schedule.seed, step, self.ranks.rank, int(rows[0])]
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                set_seed(seed)
        share = self.ranks.share(len(rows))
        own = slice(share.start, share.stop)
        return Batch(split, rows, own, staged_inputs(split.features.take(rows[own]), self.device))

    def _staged_step(self, step: int) -> list[Batch]:
        if self.schedule.block_rows > 1 and (window := self.schedule.block_starts(step)) is not self._window:
            self._move_to(window)
        return [self._staged(self.dataset.train, rows, step) for rows in self.schedule.batches(step)]

    def _move_to(self, window: np.ndarray) -> None:
        """Let go of the last window's rows, and have the disk read the next one's in order."""
        features, self._window = self.dataset.train.features, window
        for start in window.tolist():
            for view in features.views(start, start + self.schedule.block_rows):
                read_ahead(view)
        for view in features.views(0, len(features)):
            unmap(view)

    def _uploaded(self, batch: Batch) -> Batch:
        return replace(batch, inputs=uploaded(batch.inputs, self.device))

    def _uploaded_step(self, batches: list[Batch]) -> list[Batch]:
        return list(map(self._uploaded, batches))

    def batch(self, split: Split, rows: np.ndarray, step: int = 0) -> Batch:
        """Those `rows` of `split`, with the features of this rank's share on the device."""
        return self._uploaded(self._staged(split, rows, step))

    def step_batches(self, step: int) -> list[Batch]:
        """The batches of a training step: one, unless gradients are accumulated."""
        return self._uploaded_step(self._staged_step(step))

    def train_dataloader(self) -> _Stream:
        assert self.trainer is not None
        step: Any = self.trainer.lightning_module.step
        steps = range(step, self.schedule.next_validation(step))
        return _Stream(steps, self._staged_step, self._uploaded_step, self.prefetches)

    def _in_order(self, split: Split) -> _Stream:
        # Deep encoders get no larger batches than they train on, which their memory is known to hold.
        is_deep = self.dataset.kind in ("image", "tensor") or self.schedule.batch_size < 128
        size = self.schedule.batch_size if is_deep else max(self.schedule.batch_size, EVALUATION_ROWS)

        def stage(start: int) -> Batch:
            return self._staged(split, np.arange(start, min(start + size, len(split))))

        return _Stream(range(0, len(split), size), stage, self._uploaded, self.prefetches)

    def val_dataloader(self) -> _Stream:
        return self._in_order(self.dataset.val)

    def test_dataloader(self) -> _Stream:
        assert self.dataset.test is not None
        return self._in_order(self.dataset.test)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave the batch as it is: `batch` has put its tensors on the device."""
        return batch
