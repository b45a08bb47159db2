"""`data=interactions`: predicting each user's next item, from a log of user, item and time."""

import hashlib
import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np

from topk_train.data.assembly import ModelStart, sort_options
from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.history import HistoryFeaturizer
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import ReadOptions
from topk_train.data.rows import offsets_of, row_of_each
from topk_train.data.sets.interaction_log import InteractionLog, frames_of, read_log, read_time
from topk_train.data.splitting import sample
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

MAX_RECENCY = 10


@dataclass(frozen=True)
class InteractionOptions:
    """How a log becomes rows. The fields are also the `data.*` config keys.

    Attributes:
        split_time: Every event from this time on tests, and the latest ones before it validate. With None, each
            user's last event tests, and the one before it validates.
        hold_out_test: If false, nothing tests, and only some users' last events validate: for a model to deploy.
        val_fraction: The share that validates: of the events before `split_time`, or of the users without a test.
        val_max_rows: The most validation rows, or None for no limit.
        split_seed: Seeds the choice of validation rows.
        recency, max_history, allow_repeats: As in `HistoryFeaturizer`.
    """

    split_time: Any = None
    hold_out_test: bool = True
    val_fraction: float = 0.05
    val_max_rows: int | None = 50_000
    split_seed: int = 0
    recency: float = 0.8
    max_history: int = 50
    allow_repeats: bool = False

    def __post_init__(self) -> None:
        for name in ("hold_out_test", "allow_repeats"):
            if not isinstance(value := getattr(self, name), bool):
                raise UserError(f"{name} must be true or false; got {value!r}")
        for name, least in (("val_max_rows", 1), ("split_seed", 0), ("max_history", 1)):
            value = getattr(self, name)
            if not ((type(value) is int and value >= least) or (value is None and name == "val_max_rows")):
                raise UserError(f"{name} must be a whole number of at least {least}; got {value!r}")
        if not (isinstance(self.val_fraction, float) and 0 < self.val_fraction < 1):
            raise UserError(f"val_fraction must be above 0 and under 1; got {self.val_fraction!r}")
        if not (type(self.recency) in (int, float) and 0 <= self.recency <= MAX_RECENCY):
            raise UserError(f"recency must be a number from 0 to {MAX_RECENCY}; got {self.recency!r}")
        if self.split_time is not None and not self.hold_out_test:
            raise UserError("split_time sets the test events aside, so it cannot go with hold_out_test=false")


@dataclass(frozen=True)
class Prefixes:
    """The histories before some events, which are cut from the users' sequences when a batch asks for them.

    It stands in for a `Ragged`. Stored as one, a user with n events would take n²/2 entries.

    Attributes:
        sequences: Every user's items in order of time.
        events: For each row, the place in `sequences.ids` of the event that its history leads up to.
        featurizer: If given, a row is the bag of its history, and otherwise all of its items.
    """

    sequences: Ragged
    events: np.ndarray
    featurizer: HistoryFeaturizer | None = None

    def __len__(self) -> int:
        return len(self.events)

    @property
    def ids(self) -> np.ndarray:
        """The entries that are stored."""
        return self.sequences.ids

    def take(self, rows: np.ndarray) -> Ragged:
        """The rows at these integer positions, in that order."""
        stops, user_offsets = self.events[rows], self.sequences.offsets
        starts = user_offsets[np.searchsorted(user_offsets, stops, side="right") - 1]
        if self.featurizer is not None:
            starts = np.maximum(starts, stops - self.featurizer.max_history)
        offsets = offsets_of(stops - starts)
        entries = np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])
        histories = Ragged(offsets, self.sequences.ids[entries])
        return histories if self.featurizer is None else self.featurizer.weigh(histories)


def _held_out_in_time(log: InteractionLog, options: InteractionOptions) -> tuple[np.ndarray, np.ndarray]:
    try:
        is_date, boundary = read_time(options.split_time)
    except ValueError as error:
        raise UserError(f"split_time: {error}") from None
    if is_date != log.has_dates:
        kind = "a date" if log.has_dates else "a number"
        raise UserError(f"split_time must be {kind}, as the log's times are; got {options.split_time!r}")
    is_test = log.times >= boundary
    if is_test.all() or not is_test.any():
        ends = np.array([log.times.min(), log.times.max()])
        first, last = ends.astype("datetime64[s]") if log.has_dates else (f"{end:.15g}" for end in ends)
        raise UserError(f"split_time={options.split_time} must lie after the first time, {first}, and up to {last}")
    earlier = np.sort(log.times[~is_test])
    # Events of one time stay on one side.
    return ~is_test & (log.times >= earlier[-max(1, round(options.val_fraction * len(earlier)))]), is_test


def _held_out(log: InteractionLog, options: InteractionOptions) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the events that are set aside for validation, and for the test."""
    if options.split_time is not None:
        return _held_out_in_time(log, options)
    lengths = log.sequences.lengths
    events_after = log.sequences.offsets[1:].repeat(lengths) - 1 - np.arange(len(log.times))
    if options.hold_out_test:
        return events_after == 1, events_after == 0
    is_last = (events_after == 0) & (lengths > 1).repeat(lengths)
    wanted = min(max(1, round(options.val_fraction * is_last.sum())), options.val_max_rows or len(is_last))
    return sample(is_last, wanted, options.split_seed), np.zeros_like(is_last)


def _warn_of_repeats(log: InteractionLog, is_measured: np.ndarray) -> None:
    is_repeat = np.ones(len(log.times), bool)
    is_repeat[np.unique(row_of_each(log.sequences) << 32 | log.sequences.ids, return_index=True)[1]] = False
    if (repeats := is_repeat[is_measured]).any():
        logger.warning(
            "%s of the %s held-out events are of an item that the user had seen. Seen items are never recommended, so "
            "these count as misses; to recommend them, set data.allow_repeats=true.",
            *(f"{repeats.sum():,}", f"{len(repeats):,}"),
        )


def _dataset_of(log: InteractionLog, options: InteractionOptions) -> Dataset:
    sequences, (is_val, is_test) = log.sequences, _held_out(log, options)
    has_history = np.ones(len(log.times), bool)
    has_history[sequences.offsets[:-1]] = False
    events = {
        "train": np.flatnonzero(has_history & ~is_val & ~is_test),
        "val": np.flatnonzero(sample(has_history & is_val, options.val_max_rows, options.split_seed)),
        "test": np.flatnonzero(has_history & is_test),
    }
    for name, chosen in events.items():
        if len(chosen) == 0 and (name != "test" or options.hold_out_test):
            needed = "Some users need four events or more" if options.split_time is None else "Move split_time"
            raise UserError(
                f"the log's {len(log.times):,} events of {len(log.users):,} users give no {name} row, which is an "
                f"event with an earlier one by the same user. {needed}, or check that {log.columns['user']!r} holds "
                f"the users and {log.columns['time']!r} the times"
            )

    is_trained = np.zeros(len(log.items), bool)
    is_trained[sequences.ids[events["train"]]] = is_trained[sequences.ids[events["train"] - 1]] = True
    featurizer = HistoryFeaturizer(
        log.items, is_trained, float(options.recency), options.max_history, options.allow_repeats, log.columns
    )

    def split(name: str) -> Split:
        histories = Prefixes(sequences, events[name])
        features = Features(cast(Ragged, replace(histories, featurizer=featurizer)))
        excluded = None if options.allow_repeats or name == "train" else cast(Ragged, histories)
        return Split(features, Ragged.from_matrix(sequences.ids[events[name], None]), excluded=excluded)

    digest = hashlib.sha256(repr((log.items, asdict(options))).encode(errors="replace"))
    for array in (sequences.offsets, sequences.ids, *events.values()):
        digest.update(array.data)
    logger.info(
        "Read %s events of %s users and %s items. Rows: %s.",
        *(f"{len(log.times):,}", f"{len(log.users):,}", f"{len(log.items):,}"),
        ", ".join(f"{len(chosen):,} {name}" for name, chosen in events.items()),
    )
    if not options.allow_repeats:
        _warn_of_repeats(log, is_val | is_test)
    return Dataset(
        kind="history",
        train=split("train"),
        val=split("val"),
        test=split("test") if options.hold_out_test else None,
        num_labels=len(log.items),
        num_features=len(log.items),
        featurizer=featurizer,
        fingerprint=digest.hexdigest()[:32],
        label_names=log.items,
    )


def load_interactions(
    train: Any,
    *,
    seed: int = 0,
    user_column: str | None = None,
    item_column: str | None = None,
    time_column: str | None = None,
    format: str = "auto",
    encoding: str | None = None,
    delimiter: str | None = None,
    column_names: list[str] | None = None,
    start: ModelStart | None = None,
    **options: Any,
) -> Dataset:
    """Read a log. Each event but a user's first is a row: its input is the items before it, and its label is its item.

    Args:
        train: The whole log, in any order: a path, a glob, a list of them, or a DataFrame.
        seed: Changes nothing. The split has its own seed, so that all runs validate on the same rows.
        user_column: The column of the users' ids. By default it is found by its name, as the next two are.
        item_column: The column of the items' ids.
        time_column: The column of the times, which are numbers or ISO 8601 dates.
        format, encoding, delimiter, column_names: As for `load_files`.
        start: Must be None. A recommender is trained anew on the longer log.
        **options: The fields of `InteractionOptions`.

    Example:
        >>> import pandas as pd
        >>> log = pd.DataFrame({"user": "ada", "item": ["tea", "pot", "cup", "milk"], "time": [4, 1, 2, 3]})
        >>> dataset = load_interactions(log)
        >>> [dataset.label_names[split.labels.ids[0]] for split in (dataset.train, dataset.val, dataset.test)]
        ['cup', 'milk', 'tea']
    """
    if train is None:
        raise UserError("data=interactions needs a log of user, item and time: set data.train=FILE")
    if start is not None:
        raise UserError("init_from cannot go with data=interactions, whose rows need whole histories; train anew")
    (chosen,) = sort_options(options, InteractionOptions)
    stated = {"user": user_column, "item": item_column, "time": time_column}
    reading = ReadOptions(format=format, encoding=encoding, delimiter=delimiter, column_names=column_names)
    frame = Frame.of(train)
    frames = frames_of(train, reading, stated.values()) if frame is None else filter(len, [frame])
    return _dataset_of(read_log(frames, stated), chosen)
