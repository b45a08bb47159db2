"""Checks one row of numbers, from a file or a request. A `ValueError` gives the cause; the caller adds where."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from topk_train.data.limits import MAX_DENSE_WIDTH, MAX_FEATURES
from topk_train.data.rows import offsets_of
from topk_train.ragged import Ragged

SparseRow: TypeAlias = tuple[list[int], list[float]]
LARGEST_VALUE = float(np.finfo(np.float32).max)


def _feature_id(key: object, index_base: int) -> int:
    if isinstance(key, str) and key.isascii() and key.isdigit():
        number = int(key.lstrip("0")[:20] or 0)  # Twenty digits are over the limit already.
    elif isinstance(key, Integral) and not isinstance(key, bool) and int(key) >= 0:
        number = int(key)
    else:
        raise ValueError(f"{key!r:.40} is not a feature id; ids are whole numbers from {index_base}")
    if number < index_base:
        raise ValueError(
            "feature id 0, but index_base=1 says that ids start at 1; if they start at 0, set index_base=0"
        )
    if number - index_base >= MAX_FEATURES:
        raise ValueError(f"feature id {key!s:.40} is beyond the limit of {MAX_FEATURES:,} features; renumber them")
    return number


def _feature_value(value: Any) -> float:
    try:
        number = float(value) if isinstance(value, str | Real) else np.nan
    except (ValueError, OverflowError):
        number = np.nan
    if not abs(number) <= LARGEST_VALUE:
        raise ValueError(f"the value {value!r:.40} is not a finite float32 number, such as 0.25")
    return number


def _is_plain(row: Mapping[Any, Any], index_base: int) -> bool:
    """Whether all of the row's entries are sound as they stand. This is far quicker than checking each by itself."""
    if set(map(type, row)) != {int} or not set(map(type, row.values())) <= {int, float}:
        return False
    ids_fit = min(row) >= index_base and max(row) < MAX_FEATURES
    return ids_fit and all(abs(value) <= LARGEST_VALUE for value in row.values())


def sparse_row(row: object, index_base: int) -> SparseRow:
    """The ids and values of `{id: value}` or of "id:value id:value"."""
    if isinstance(row, str):
        pairs = [token.split(":") for token in row.split()]
        for pair in pairs:
            if len(pair) != 2:
                raise ValueError(f"expected id:value, such as 3:0.25, but got {':'.join(pair)!r:.40}")
    elif isinstance(row, Mapping):
        if _is_plain(row, index_base):
            return list(row), list(row.values())
        pairs = list(map(list, row.items()))
    else:
        raise ValueError(f'expected sparse features as {{id: value}} or "id:value id:value", but got {row!r:.40}')
    return [_feature_id(key, index_base) for key, _ in pairs], [_feature_value(value) for _, value in pairs]


def stack_sparse(rows: Sequence[SparseRow]) -> Ragged:
    """The results of `sparse_row`, stored flat."""
    return Ragged(
        offsets_of([len(ids) for ids, _ in rows]),
        np.array([number for ids, _ in rows for number in ids], np.int32),
        np.array([value for _, values in rows for value in values], np.float32),
    )


def dense_row(row: Any, width: int | None) -> np.ndarray:
    """A list of numbers as float32. With `width`, it must be that long."""
    try:
        array = np.asarray(row)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"expected a list of {width or 'some'} numbers, but got {row!r:.40}")
    if width is not None and len(array) != width:
        raise ValueError(f"expected {width} numbers, but got {len(array)}")
    if not 0 < len(array) <= MAX_DENSE_WIDTH:
        raise ValueError(f"a dense row holds 1 to {MAX_DENSE_WIDTH:,} numbers, but this one has {len(array):,}")
    with np.errstate(over="ignore"):
        values = array.astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"number {finite.argmin()} is {array[finite.argmin()]}; all must be finite float32 numbers")
    return values
