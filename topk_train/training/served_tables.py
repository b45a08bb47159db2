"""Gives a run's tables the form in which they are served, and brings the label vectors of all ranks together."""

import mmap
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topk_train.inference.row_encoders import FEATURE_TABLE, BagArrays, RowEncoder, row_encoder_for
from topk_train.inference.tables import PARTS, NarrowTable, VectorTable, row_blocks, table_arrays
from topk_train.models.encoders.history import HistoryEncoder
from topk_train.training.module import TopKModule

FEWEST_ENTRIES_TO_NARROW = 2**20  # Under 4 MB there is little to save.
# The errors of a row's features are independent, so 4 bits add little to a score. A label's error has no such help.
FEWEST_ENTRIES_FOR_4_BITS = 2**24
LABEL_TAIL_COLUMNS = 2  # A bag's label vectors end in the bias and in the label's share of the training rows.
ENTRIES_PER_EXCHANGE = 2**22  # From all ranks together.

LabelFinisher = Callable[[Tensor, range], None]


def choose_bits(setting: int | str, entries: int, *, is_label_table: bool) -> int:
    """How many bits an entry of a table gets, for the setting `table_bits`.

    >>> [choose_bits("auto", entries, is_label_table=False) for entries in (10**5, 10**7, 10**8)]
    [32, 8, 4]
    """
    if not isinstance(setting, int):
        setting = 32 if entries < FEWEST_ENTRIES_TO_NARROW else 8 if entries < FEWEST_ENTRIES_FOR_4_BITS else 4
    return max(setting, 8) if is_label_table else setting


@torch.no_grad()
def _narrow_in_place(weight: Tensor, bits: int, tail_columns: int = 0) -> NarrowTable:
    """The narrowed form of `weight`, which itself takes the rounded values."""
    table = NarrowTable.empty(len(weight), weight.shape[1], bits, tail_columns)
    for block in row_blocks(*table.shape):
        table[block] = weight[block].float().cpu().numpy()
        weight[block] = torch.from_numpy(table[block])
    return table


class ServedTables:
    """Narrows the label vectors and a bag's features before the last validation, so that its figures are served ones.

    Args:
        module: The model in training.
        bits: The setting `table_bits`.
    """

    def __init__(self, module: TopKModule, bits: int | str = "auto") -> None:
        self._module, dim = module, module.encoder.dim
        self._label_bits = choose_bits(bits, module.head.num_labels * dim, is_label_table=True)
        if dim <= 2 * LABEL_TAIL_COLUMNS:  # The scales and the tail would take what the codes save.
            self._label_bits = 32
        self._feature_bits = 32
        if module.encoder.kind in ("bag", "history"):
            self._feature_bits = choose_bits(bits, module.encoder.spec()["num_features"] * dim, is_label_table=False)
        self._labels: NarrowTable | None = None
        self._features: NarrowTable | None = None

    def after(self, finish_labels: LabelFinisher | None) -> LabelFinisher | None:
        """A `finish_labels` for `train_and_test` that runs the given one, and then narrows the tables."""
        if self._label_bits == self._feature_bits == 32 and not isinstance(self._module.encoder, HistoryEncoder):
            return finish_labels

        def finish_and_narrow(weight: Tensor, labels: range) -> None:
            if finish_labels is not None:
                finish_labels(weight, labels)
            if isinstance(self._module.encoder, HistoryEncoder):
                self._module.encoder = self._module.encoder.as_bag()
            if self._label_bits < 32:
                self._labels = _narrow_in_place(weight, self._label_bits, LABEL_TAIL_COLUMNS)
            if self._feature_bits < 32:
                self._features = _narrow_in_place(self._module.encoder.state_dict()[FEATURE_TABLE], self._feature_bits)

        return finish_and_narrow

    def row_encoder(self) -> RowEncoder:
        """The module's encoder, in the form that answers."""
        encoder = self._module.encoder
        if self._features is None:
            return row_encoder_for(encoder.float().eval(), self._module.device)
        return BagArrays(encoder.spec(), table_arrays(FEATURE_TABLE, self._features))

    def gather_labels(self, scratch: Path | None = None) -> VectorTable | None:
        """All labels' vectors for rank 0, and None for the others. Every rank calls this.

        A sharded table passes a block at a time into a nameless file in `scratch`, or else in the system's temporary
        folder. Rank 0 gets a memory map of it, so no rank holds the whole table in memory of its own.
        """
        module, narrow = self._module, self._labels
        weight = module.head.table.weight.detach()
        if not module.is_sharded:
            if module.ranks.rank > 0:
                return None
            return weight.float().cpu().numpy() if narrow is None else narrow
        if narrow is None:
            return self._gather_rows(weight, torch.float32, scratch)
        own_parts = (torch.from_numpy(getattr(narrow, name)) for name in PARTS)
        codes, scales, tail = (self._gather_rows(part, part.dtype, scratch) for part in own_parts)
        self._labels = None  # Rank 0 needs the room for the index.
        return None if codes is None else NarrowTable(codes, scales, tail, narrow.bits, narrow.dim)

    def _gather_rows(self, own_rows: Tensor, dtype: torch.dtype, scratch: Path | None) -> Any:
        """Every rank's `own_rows`, one after the other, as a mapped array for rank 0; None for the others."""
        module, shards, num_labels = self._module, self._module.head.shards, self._module.head.num_labels
        shares = [shards.share(num_labels, rank) for rank in range(shards.size)]
        row_entries = own_rows.shape[1:].numel()
        # Plain writes report a full disk as an error, where writes to a map would end the process.
        with tempfile.TemporaryFile(dir=scratch) if shards.rank == 0 else nullcontext() as file:
            for block in row_blocks(max(map(len, shares)), row_entries * shards.size, ENTRIES_PER_EXCHANGE):
                lengths = [len(share[block]) for share in shares]
                parts = shards.gather_uneven(own_rows[block].to(module.device, dtype), lengths)
                if file is None:
                    continue
                for share, part in zip(shares, parts, strict=True):
                    file.seek((share.start + block.start) * row_entries * dtype.itemsize)
                    file.write(part.cpu().numpy().tobytes())
            if file is None:
                return None
            file.flush()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return np.ndarray((num_labels, *own_rows.shape[1:]), torch.empty(0, dtype=dtype).numpy().dtype, content)
