"""Chooses the training rows that are set aside for validation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np

from topk_train.data.reading.cells import seconds_since_1970
from topk_train.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitOptions:
    """How validation rows are chosen. The fields are also the `data.*` config keys.

    Attributes:
        val_fraction: The share of the labelled training rows that is set aside.
        val_max_rows: The most rows to set aside, or None for no limit.
        val_file_max_rows: The most rows to use of validation data that the user gives, or None for all.
        split_seed: Seeds the choice. It is apart from the run's seed, so that runs validate on the same rows.
        group_column: Rows that share a value of this column stay on one side.
        time_column: The rows that are latest in this column validate.
    """

    val_fraction: float = 0.05
    val_max_rows: int | None = 2000
    val_file_max_rows: int | None = None
    split_seed: int = 0
    group_column: str | None = None
    time_column: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.val_fraction, int | float) and 0 <= self.val_fraction < 1):
            raise UserError(f"val_fraction must be at least 0 and under 1; got {self.val_fraction!r}")
        for name, least in (("val_max_rows", 1), ("val_file_max_rows", 1), ("split_seed", 0)):
            value = getattr(self, name)
            is_no_limit = value is None and name != "split_seed"
            if not (is_no_limit or (isinstance(value, int) and value >= least)):
                raise UserError(f"{name} must be a whole number of at least {least}; got {value!r}")
        if self.group_column and self.time_column:
            raise UserError("set either group_column or time_column, and not both")

    @property
    def key_column(self) -> str | None:
        """The column that the rows are split by, if any."""
        column = self.group_column or self.time_column
        return None if column is None else str(column)


def _group_numbers(keys: Sequence[Any]) -> np.ndarray:
    """A number for each row's group. A row without a key is a group of its own."""
    numbers: dict[object, int] = {}
    spelled = ("" if key is None else " ".join(str(key).casefold().split()) for key in keys)
    return np.fromiter((numbers.setdefault(key or row, len(numbers)) for row, key in enumerate(spelled)), np.int64)


def _as_time(value: Any) -> tuple[bool, float]:
    """Whether `value` is a date, and a number that sorts as it does. Times with no zone count as UTC."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = datetime.fromisoformat(value.strip().replace("/", "-").removesuffix(" UTC"))
    if isinstance(value, date):
        return True, seconds_since_1970(value)
    if isinstance(value, int | float | Decimal) and np.isfinite(float(value)):
        return False, float(value)
    raise ValueError


def _times(keys: Sequence[Any], column: str) -> np.ndarray:
    times, kinds = np.empty(len(keys)), set()
    for row, key in enumerate(keys):
        try:
            is_date, times[row] = _as_time(key)
        except (ValueError, OverflowError):
            raise UserError(
                f"training row {row}: {key!r:.40} in time_column {column!r} is no time; write a number or an "
                "ISO 8601 date such as 2024-02-01 (01/02/2024 could mean two days)"
            ) from None
        kinds.add(is_date)
        if len(kinds) > 1:
            raise UserError(f"training row {row}: time_column {column!r} mixes dates and numbers; use one kind")
    return times


def _whole_groups(groups: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """Random groups that fit in `wanted` rows, or the smallest group if none does."""
    sizes = np.bincount(groups)
    order = rng.permutation(len(sizes))
    chosen, room = [], wanted
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if size <= room:
            chosen.append(group)
            room -= size
        if room == 0:
            break
    return np.isin(groups, chosen or [sizes.argmin()])


def sample(candidates: np.ndarray, wanted: int | None, seed: int) -> np.ndarray:
    """A mask with at most `wanted` of the rows that are true in `candidates`."""
    count = np.count_nonzero(candidates)
    if wanted is None or wanted >= count:
        return candidates.copy()
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.default_rng(seed).shuffle(order)
    is_chosen, chosen = np.zeros(count, bool), np.zeros(len(candidates), bool)
    is_chosen[order[:wanted]] = True
    chosen[candidates] = is_chosen
    return chosen


def split_rows(
    has_labels: np.ndarray, keys: Sequence[Any] | None, options: SplitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Choose which rows train and which validate.

    Args:
        has_labels: Whether each row has a label. Only such rows validate.
        keys: Each row's value of `options.key_column`, or None to choose at random.
        options: How many rows to set aside, and how.

    Returns:
        Boolean masks of the training rows and of the validation rows.
    """
    num_labelled = int(has_labels.sum())
    if num_labelled < 2:
        logger.warning("Only one row has labels, so it both trains and validates")
        return np.ones_like(has_labels), has_labels
    wanted = min(max(1, round(options.val_fraction * num_labelled)), options.val_max_rows or num_labelled)
    wanted = min(wanted, num_labelled - 1)
    if keys is None:
        held_out = sample(has_labels, wanted, options.split_seed)
    elif options.time_column:
        times = _times(keys, options.time_column)
        labelled_times = np.sort(times[has_labels])
        boundary = labelled_times[-wanted - 1]
        # Rows of one time stay on one side.
        held_out = times > boundary if labelled_times[-1] > boundary else times >= boundary
    else:
        groups = _group_numbers(keys)
        labelled_groups, renumbered = np.unique(groups[has_labels], return_inverse=True)
        chosen = _whole_groups(renumbered, wanted, np.random.default_rng(options.split_seed))
        held_out = np.isin(groups, labelled_groups[renumbered[chosen]])
    if not (has_labels & ~held_out).any():
        raise UserError(f"every labelled row has the same {options.key_column!r}, so it cannot split the rows")
    validating = sample(held_out & has_labels, options.val_max_rows, options.split_seed)
    if unused := (held_out & has_labels & ~validating).sum():
        logger.warning(
            "%d rows are in neither part: they share their %r with validation rows, which val_max_rows caps",
            unused, options.key_column,
        )  # fmt: skip
    return ~held_out, validating
