"""Features that the user has numbered and weighted already."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.chunk import SparseRows
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.limits import MAX_FEATURES
from topk_train.data.machine import in_threads
from topk_train.data.mapped import blocks
from topk_train.data.raw_rows import sparse_row, stack_sparse
from topk_train.data.rows import inverse_document_frequency, keep_entries, merge_repeats, weigh
from topk_train.data.spool import is_on_disk, row_blocks, spooled
from topk_train.data.tally import Tally
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

FREE_GAPS = 4096  # So many ids that are not in use cost little, so they are no reason to renumber.


@dataclass(frozen=True, eq=False)
class SparseFeaturizer(Featurizer):
    """Turns rows of `{id: value}` or "id:value id:value" into bags.

    Attributes:
        num_features: The range of the bags' ids. Raw ids that have no place in it are dropped.
        index_base: The first id of a raw row, 0 or 1. The ids of a bag always start at 0.
        normalize: Whether each row is scaled to length 1.
        idf: Each feature's inverse document frequency, which multiplies its values. None leaves them as they are.
        read_options: How the training files were read.
        raw_ids: Each feature's id in the raw rows, less `index_base`. None if the two are the same.

    Example:
        >>> SparseFeaturizer(num_features=3).transform([{0: 3, 2: -4, 9: 1}]).bags.values
        array([ 0.6, -0.8], dtype=float32)
    """

    kind: ClassVar[str] = "sparse"

    num_features: int
    index_base: int = 0
    normalize: bool = True
    idf: np.ndarray | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    raw_ids: np.ndarray | None = None

    @classmethod
    def for_values(cls, inputs: SparseRows, *, normalize: bool = True, idf: bool | str = "auto") -> Self:
        """A featuriser to `extend`. `idf="auto"` applies IDF if the values are counts, and so not weighted yet."""
        values = inputs.rows.values
        assert values is not None
        if idf == "auto":
            idf = all(((block == np.floor(block)) & (block >= 0)).all() for block in blocks(values))
        return cls(0, normalize=normalize, idf=np.zeros(0, np.float32) if idf else None)

    def extend(self, inputs: SparseRows, renumber: bool | str = False) -> Self:
        """A featuriser that also has the features of `inputs`. The old ones keep their ids and weights.

        Args:
            inputs: The training rows.
            renumber: Give only the ids in use a feature, so that hashed ids cost no more than others. With "auto",
                if otherwise most of the new features would not be in use. Once renumbered, a featuriser stays so.
        """
        tally = Tally(is_on_disk(inputs.rows))
        for ids, rows in self._map_blocks(lambda block: np.unique(block.ids, return_counts=True), inputs):
            tally.add(ids, [rows])
        counted = tally.commonest(MAX_FEATURES)
        new = counted.take(np.flatnonzero(self._feature_ids(counted.keys.astype(np.int64)) < 0))
        new = new.take(new.keys.argsort())
        new_ids, counts = new.keys.astype(np.int32), new.counts[:, 0]

        largest = max(int(ids.max(initial=0)) for ids in blocks(inputs.rows.ids)) - self._base_of(inputs)
        added = max(self.num_features, inputs.width, largest + 1) - self.num_features
        if renumber == "auto":
            renumber = added - len(new_ids) > max(FREE_GAPS, len(new_ids))
        if renumber or self.raw_ids is not None:
            old_ids = np.arange(self.num_features, dtype=np.int32) if self.raw_ids is None else self.raw_ids
            wider = replace(self, num_features=len(old_ids) + len(new_ids), raw_ids=np.concatenate([old_ids, new_ids]))
            places: np.ndarray = np.arange(len(new_ids))
        else:
            wider, places = replace(self, num_features=self.num_features + added), new_ids - self.num_features
        if self.idf is None:
            return wider
        idf = inverse_document_frequency(np.zeros(1), len(inputs)).repeat(wider.num_features)
        idf[: self.num_features] = self.idf
        idf[self.num_features + places] = inverse_document_frequency(counts, len(inputs))
        return replace(wider, idf=idf)

    def raw_id(self, feature: int) -> int:
        """The id that a feature has in the raw rows."""
        return (feature if self.raw_ids is None else int(self.raw_ids[feature])) + self.index_base

    def _base_of(self, inputs: SparseRows) -> int:
        return self.index_base if inputs.index_base is None else inputs.index_base

    @cached_property
    def _by_raw_id(self) -> tuple[np.ndarray, np.ndarray]:
        """The raw ids in ascending order, and their features. A last entry that matches nothing ends every search."""
        assert self.raw_ids is not None
        order = self.raw_ids.argsort()
        return np.append(self.raw_ids[order], np.int32(2**31 - 1)), np.append(order, -1).astype(np.int32)

    def _feature_ids(self, raw_ids: np.ndarray) -> np.ndarray:
        """The feature of each raw id that counts from 0, or -1."""
        if self.raw_ids is None:
            return np.where(raw_ids < self.num_features, raw_ids, -1)
        ascending, features = self._by_raw_id
        places = ascending.searchsorted(raw_ids)
        return np.where(ascending[places] == raw_ids, features[places], -1)

    def _map_blocks(self, function: Callable[[Ragged], Any], inputs: SparseRows) -> Iterator[Any]:
        """Call `function` on blocks of rows, with ids from 0 that are ascending and distinct, and without zeros."""

        def checked_blocks() -> Iterator[Ragged]:
            first_row, index_base = 0, self._base_of(inputs)
            for rows in row_blocks(inputs.rows):
                if len(rows.ids) and rows.ids.min() < index_base:
                    row = first_row + int(np.searchsorted(rows.offsets, rows.ids.argmin(), side="right")) - 1
                    raise RowError(row, "feature id 0, but the model's ids start at 1; for this file set index_base=0")
                yield replace(rows, ids=rows.ids - index_base) if index_base else rows
                first_row += len(rows)

        def of_block(rows: Ragged) -> Any:
            rows = merge_repeats(rows)
            return function(keep_entries(rows, np.asarray(rows.values != 0)))

        return in_threads(of_block, checked_blocks())

    def _bags(self, rows: Ragged) -> Ragged:
        ids = self._feature_ids(rows.ids)
        known = keep_entries(Ragged(rows.offsets, ids, rows.values), ids >= 0)
        return weigh(known if self.raw_ids is None else merge_repeats(known), self.idf, self.normalize)

    def parse(self, inputs: Any) -> SparseRows:
        """Check a list of raw rows, and store them compactly."""
        if isinstance(inputs, str | Mapping):
            raise UserError("the inputs must be a list of rows; put a single row in a list")
        rows = []
        for number, row in enumerate(inputs):
            try:
                rows.append(sparse_row(row, self.index_base))
            except ValueError as error:
                raise RowError(number, f"this model takes sparse features: {error}") from None
        return SparseRows(stack_sparse(rows))

    def transform(self, inputs: Any) -> Features:
        inputs = inputs if isinstance(inputs, SparseRows) else self.parse(inputs)
        return Features(spooled(self._map_blocks(self._bags, inputs), is_on_disk(inputs.rows)))

    def save(self, folder: Path) -> dict[str, Any]:
        if self.idf is not None:
            np.save(folder / "idf.npy", self.idf)
        options = {name: getattr(self, name) for name in ("num_features", "index_base", "normalize", "read_options")}
        if self.raw_ids is not None:
            np.save(folder / "raw_ids.npy", self.raw_ids)
            options["raw_ids"] = True
        return {**options, "idf": self.idf is not None}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        arrays: dict[str, Any] = {}
        for name, dtype in (("idf", np.float32), ("raw_ids", np.int32)):
            arrays[name] = load_array(folder / f"{name}.npy", dtype) if options.get(name) else None
            if arrays[name] is not None and len(arrays[name]) != options["num_features"]:
                raise UserError(f"{folder / name}.npy does not fit the model; copy the model again")
        return cls(**options | arrays)


FEATURIZER = SparseFeaturizer
