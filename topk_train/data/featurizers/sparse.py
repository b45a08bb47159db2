"""Features that the user has numbered and weighted already."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.chunk import SparseRows
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.raw_rows import sparse_row, stack_sparse
from topk_train.data.rows import inverse_document_frequency, join_rows, keep_entries, merge_repeats, slice_rows, weigh
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

_BATCH = 16384  # Bounds the temporary arrays.


@dataclass(frozen=True, eq=False)
class SparseFeaturizer(Featurizer):
    """Turns rows of `{id: value}` or "id:value id:value" into bags.

    Attributes:
        num_features: The number of ids in the training data. Larger ids are dropped.
        index_base: The first id of a raw row, 0 or 1. The ids of a bag always start at 0.
        normalize: Whether each row is scaled to length 1.
        idf: Each feature's inverse document frequency, which multiplies its values. None leaves them as they are.
        read_options: How the training files were read.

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

    @classmethod
    def for_values(cls, inputs: SparseRows, *, normalize: bool = True, idf: bool | str = "auto") -> Self:
        """A featuriser to `extend`. `idf="auto"` applies IDF if the values are counts, and so not weighted yet."""
        values = inputs.rows.values
        assert values is not None
        if idf == "auto":
            idf = bool((values == np.floor(values)).all() and (values >= 0).all())
        return cls(0, normalize=normalize, idf=np.zeros(0, np.float32) if idf else None)

    def extend(self, inputs: SparseRows) -> Self:
        """A featuriser wide enough for `inputs`, in which the old features keep their weights."""
        largest = int(inputs.rows.ids.max(initial=0)) - self._base_of(inputs)
        wider = replace(self, num_features=max(self.num_features, inputs.width, largest + 1))
        if self.idf is None:
            return wider
        counts = np.bincount(wider._clean(inputs.rows, self._base_of(inputs)).ids, minlength=wider.num_features)
        added = inverse_document_frequency(counts[self.num_features :], len(inputs))
        return replace(wider, idf=np.concatenate([self.idf, added]))

    def _base_of(self, inputs: SparseRows) -> int:
        return self.index_base if inputs.index_base is None else inputs.index_base

    def _clean(self, rows: Ragged, index_base: int) -> Ragged:
        """`rows` with ids from 0, ascending and distinct, and without zeros or unknown ids."""
        if index_base:
            rows = replace(rows, ids=rows.ids - index_base)
        if len(rows.ids) and rows.ids.min() < 0:
            row = np.searchsorted(rows.offsets, rows.ids.argmin(), side="right") - 1
            raise RowError(int(row), "feature id 0, but the model's ids start at 1; for this file set index_base=0")
        rows = merge_repeats(rows)
        return keep_entries(rows, (rows.ids < self.num_features) & (rows.values != 0))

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
        batches = (slice_rows(inputs.rows, start, start + _BATCH) for start in range(0, max(len(inputs), 1), _BATCH))
        bags = [weigh(self._clean(batch, self._base_of(inputs)), self.idf, self.normalize) for batch in batches]
        return Features(bags[0] if len(bags) == 1 else join_rows(bags))

    def save(self, folder: Path) -> dict[str, Any]:
        if self.idf is not None:
            np.save(folder / "idf.npy", self.idf)
        options = {name: getattr(self, name) for name in ("num_features", "index_base", "normalize", "read_options")}
        return {**options, "idf": self.idf is not None}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        idf = load_array(folder / "idf.npy", np.float32) if options["idf"] else None
        if idf is not None and len(idf) != options["num_features"]:
            raise UserError(f"{folder / 'idf.npy'} does not fit the model; copy the model again")
        return cls(**{**options, "idf": idf})


FEATURIZER = SparseFeaturizer
