"""Reads a log of user, item and time into each user's sequence of items."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.featurizers.history import HISTORY_KEY
from topk_train.data.memory_labels import label_name, read_labels
from topk_train.data.reading.formats.columns import ID_NAMES, ColumnFinder
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import ReadOptions
from topk_train.data.reading.source import Paths
from topk_train.data.reading.streams import read_frames
from topk_train.data.rows import offsets_of
from topk_train.data.splitting import _as_time
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)


def _with_ids(*names: str) -> tuple[str, ...]:
    return tuple(name + ending for name in names for ending in ("", "_id", "id"))


USUAL_COLUMNS = {
    "user": _with_ids("user", "customer", "visitor", "session"),
    "item": _with_ids("item", "product", "article", "movie"),
    "time": ("time", "timestamp", "ts", "date", "datetime", "event_time", "created_at"),
}


@dataclass(frozen=True)
class InteractionLog:
    """The events of a log by user, each user's in order of time. Nothing in it depends on the order of the file's rows.

    Attributes:
        users: The users' ids, sorted.
        items: The items' ids, sorted.
        sequences: For each user, the places in `items` of the user's events.
        times: The time of each entry of `sequences`; for dates, in seconds since 1970.
        has_dates: Whether the times were dates, rather than numbers.
        columns: The names of the columns that were read, under "user", "item" and "time".
    """

    users: list[str]
    items: list[str]
    sequences: Ragged
    times: np.ndarray
    has_dates: bool
    columns: dict[str, str]


def read_time(cell: Any) -> tuple[bool, float]:
    """Whether `cell` is a date, and a number that sorts as it does. Raises `ValueError` if it is no time."""
    try:
        return _as_time(cell)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{cell!r:.40} is no time; write a number or an ISO 8601 date such as 2024-02-01 or 2024-02-01T09:30:00 "
            "(01/02/2024 could mean two days)"
        ) from None


class _Numbering:
    """Numbers the ids of users or of items as they are met."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = defaultdict(count().__next__)
        self.parts: list[np.ndarray] = []

    def _number_of(self, cell: Any) -> int:
        if type(cell) is str and cell in self.numbers:
            return self.numbers[cell]
        try:
            name = label_name(cell)
        except UserError:
            raise ValueError(f"an id must be a string or a whole number; got {cell!r:.40}") from None
        if not name:
            raise ValueError("the id is missing; fill it in, or remove the row")
        return self.numbers[name]

    def add(self, frame: Frame, column: str) -> None:
        self.parts.append(np.array(frame.convert(column, self._number_of), np.int32))

    def in_sorted_order(self) -> tuple[list[str], np.ndarray]:
        """The distinct ids, sorted, and the place among them of every cell that was added."""
        names = sorted(self.numbers)
        places = np.argsort([self.numbers[name] for name in names]).astype(np.int32)
        return names, places[np.concatenate(self.parts)]


def _finder(frame: Frame) -> ColumnFinder:
    return ColumnFinder(list(frame.columns), frame.locate(0).rpartition(", ")[0] or "the log")


def _find_column(finder: ColumnFinder, role: str, stated: str | None, remembered: str | None) -> str:
    """The column that is stated, or else the one that a model was trained on, or else the one with a usual name."""
    if stated is not None:
        return finder.stated(str(stated), f"{role}_column")
    found = finder.usual([remembered or role]) or finder.usual(USUAL_COLUMNS[role])
    if len(found) == 1:
        return found[0]
    problem = f"{' or '.join(map(repr, found))} could hold the {role}" if found else f"no column holds the {role}"
    raise finder.fail(
        problem,
        f"Call it {remembered or role}{'' if remembered else f', or set data.{role}_column=NAME'}. If the file has no "
        "header, name its columns in order, as in 'column_names=[user,item,time]'",
    )


def _tie_breaks(users: list[str], items: list[str], user_of: np.ndarray, item_of: np.ndarray) -> np.ndarray:
    """A hash of each event's user and item, which orders the events of one time.

    The file's order must not count, and the order of the ids would be a pattern for the model to learn.
    """
    user_hashes, item_hashes = (
        np.array([zlib.crc32(name.encode(errors="replace")) for name in names], np.uint64) for names in (users, items)
    )
    mixed = (user_hashes[user_of] << np.uint64(32) | item_hashes[item_of]) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def frames_of(paths: Paths, options: ReadOptions, columns: Iterable[str | None]) -> Iterator[Frame]:
    """The rows of some tables, whose header has the usual names or those in `columns`."""
    names = [*filter(None, columns), *chain(*USUAL_COLUMNS.values()), HISTORY_KEY]
    return filter(len, read_frames(paths, replace(options, text_columns=names)))


def read_log(
    frames: Iterable[Frame], stated: Mapping[str, str | None], remembered: Mapping[str, str] | None = None
) -> InteractionLog:
    """Gather the events of `frames`. An event that repeats another's user, item and time is dropped.

    Args:
        frames: The rows of the log, in any order.
        stated: The columns that the user has named, under "user", "item" and "time".
        remembered: Those of a model's training log.
    """
    user_numbers, item_numbers, time_parts = _Numbering(), _Numbering(), []
    has_dates, columns = None, {}
    for frame in frames:
        finder = _finder(frame)
        columns = {
            role: _find_column(finder, role, stated.get(role), (remembered or {}).get(role)) for role in USUAL_COLUMNS
        }
        if len(set(columns.values())) < len(columns):
            raise finder.fail("user, item and time need a column each", "Name three different ones")
        user_numbers.add(frame, columns["user"])
        item_numbers.add(frame, columns["item"])
        are_dates, times = np.array(frame.convert(columns["time"], read_time)).T
        has_dates = bool(are_dates[0]) if has_dates is None else has_dates
        if (is_other := are_dates != has_dates).any():
            where = frame.locate(int(is_other.argmax()))
            raise UserError(f"{where}: the column {columns['time']!r} mixes dates and numbers; use one kind")
        time_parts.append(times.copy())
    if has_dates is None:
        raise UserError("the log has no events; it needs a header, and a row for each event: user, item, time")

    (users, user_of), (items, item_of) = user_numbers.in_sorted_order(), item_numbers.in_sorted_order()
    times = np.concatenate(time_parts)
    order = np.lexsort((item_of, _tie_breaks(users, items, user_of, item_of), times, user_of))
    user_of, item_of, times = user_of[order], item_of[order], times[order]
    is_tied = np.append(False, (user_of[1:] == user_of[:-1]) & (times[1:] == times[:-1]))
    is_copy = is_tied & (item_of == np.roll(item_of, 1))
    if is_copy.any():
        logger.info("%s rows repeat another's user, item and time, and count once.", f"{is_copy.sum():,}")
    if ties := np.count_nonzero(is_tied & ~is_copy):
        logger.info("%s events share their user and time with another; a hash of the ids orders them.", f"{ties:,}")
    sequences = Ragged(offsets_of(np.bincount(user_of[~is_copy])), item_of[~is_copy])
    return InteractionLog(users, items, sequences, times[~is_copy], has_dates, columns)


def _log_chunks(log: InteractionLog, need_labels: bool, chunk_rows: int) -> Iterator[Chunk]:
    # As in training, a user is tested only if an item comes before the last one.
    asked = np.flatnonzero(log.sequences.lengths > need_labels).tolist()
    if not asked:
        raise UserError("no user of the log has two events, so there is no history with an item after it")
    for start in range(0, len(asked), chunk_rows):
        users = asked[start : start + chunk_rows]
        histories = [[log.items[item] for item in log.sequences.row(user).tolist()] for user in users]
        labels = [[history.pop()] if need_labels else [] for history in histories]
        yield Chunk(histories, LabelRows.of(labels), [log.users[user] for user in users])  # type: ignore[arg-type]


def _listed_chunk(frame: Frame, options: ReadOptions, need_labels: bool) -> Chunk:
    finder, labels = _finder(frame), LabelRows.of([[]] * len(frame))
    if need_labels:
        cells = frame.cells(finder.label(options, []))
        labels = read_labels([cell if isinstance(cell, list) else [cell] for cell in cells]).rows
    ids = finder.usual([*ID_NAMES, *USUAL_COLUMNS["user"]])
    ids = [finder.stated(options.id_column, "id_column")] if options.id_column else ids
    return Chunk(frame.cells(finder.stated(HISTORY_KEY, "column_names")), labels, frame.cells(ids[0]) if ids else None)


def history_chunks(
    paths: Paths, options: ReadOptions, log_columns: Mapping[str, str], *, need_labels: bool, chunk_rows: int
) -> Iterator[Chunk]:
    """The histories in some files, for a trained model.

    A log gives one row for each user, whose last item is the label if `need_labels`. A table with a column `history`
    gives its own rows.
    """
    frames = frames_of(paths, options, log_columns.values())
    first = next(frames, None)
    frames = chain([] if first is None else [first], frames)
    if first is not None and _finder(first).usual([HISTORY_KEY]):
        for frame in frames:
            yield from _listed_chunk(frame, options, need_labels).pieces(chunk_rows)
    else:
        yield from _log_chunks(read_log(frames, {}, log_columns), need_labels, chunk_rows)
