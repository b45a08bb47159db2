"""The one way from a table's frames, in any format, to chunks: survey all the rows, decide, and then convert them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows, SparseRows, no_labels
from topk_train.data.limits import MAX_LABELS, MAX_RECORD_KEYS
from topk_train.data.raw_rows import dense_row, sparse_row, stack_sparse
from topk_train.data.reading.formats.columns import LABEL_NAMES, VECTOR_NAMES, Columns, choose_columns, listed
from topk_train.data.reading.formats.label_cells import LabelCells, marked_rows, to_mark
from topk_train.data.reading.frames import Frame, by_plain_name, plain_name
from topk_train.data.reading.options import Request
from topk_train.data.reading.roles import infer_roles, joined_texts, read_columns
from topk_train.data.reading.source import Source
from topk_train.errors import UserError
from topk_train.ragged import Ragged

Record: TypeAlias = tuple[int, Mapping[str, Any]]  # with its line
# Reads a file from its start. It is told which columns are wanted, and may give None for the others.
Frames: TypeAlias = Callable[[Callable[[str], bool]], Iterator[Frame]]
KEPT_BYTES = 1 << 26  # Files up to this size in all are parsed only once.
_RECORD_BYTES = 500  # Python's objects take about this for each record, and twice the room of their text.
_BATCH_ROWS = 2048
_BATCH_CHARACTERS = 1 << 21


def in_batches(rows: Iterable[tuple[int, Any, int]]) -> Iterator[list[tuple[int, Any]]]:
    """Groups (line, row, size) into lists of (line, row) that are bounded in rows and in size."""
    batch, total = [], 0
    for line, row, size in rows:
        batch.append((line, row))
        total += size
        if len(batch) == _BATCH_ROWS or total > _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def frame_of(records: Sequence[Record], source: Source, unit: str = "line") -> Frame:
    return Frame.from_records([record for _, record in records], lambda row: f"{source.path}, {unit} {records[row][0]}")


class Table:
    """A file of frames.

    With `has_keys`, each record names its own columns, so that any row may bring a new one. `may_be_kept` is false for
    a format that is cheap to read again.
    """

    def __init__(self, source: Source, frames: Frames, has_keys: bool = False, may_be_kept: bool = True) -> None:
        self.source, self._frames, self.has_keys, self._may_be_kept = source, frames, has_keys, may_be_kept
        self.names: list[str] = []
        self._kept: list[Frame] | None = None

    def add_names(self, frame: Frame) -> bool:
        """Take note of the frame's columns, and say whether any is new."""
        if frame.columns.keys() <= set(self.names):
            return False
        names = [*self.names, *frame.columns]
        self.names = _one_spelling_each(sorted(names)) if self.has_keys else list(dict.fromkeys(names))
        if self.has_keys and len(self.names) > MAX_RECORD_KEYS:
            raise UserError(f"{frame.locate(0)}: the records have over {MAX_RECORD_KEYS:,} different keys")
        return True

    def frames(self, wanted: Callable[[str], bool] = lambda _: True, keep_bytes: int = 0) -> Iterator[Frame]:
        if self._kept is not None:
            yield from self._kept
            return
        path, size = self.source.path, 0
        fits = self._may_be_kept and keep_bytes > (path.stat().st_size if path.is_file() else 0)
        kept: list[Frame] | None = [] if fits else None
        for frame in self._frames((lambda _: True) if fits else wanted):
            size += _RECORD_BYTES * len(frame.records or ())
            is_small = self.source.bytes_read * (1 if frame.records is None else 2) + size < keep_bytes
            kept = [*kept, frame] if kept is not None and is_small else None
            yield frame
        self._kept = kept


def survey(tables: Sequence[Table], request: Request) -> dict[str, LabelCells]:
    """Find the tables' columns, their roles, and how label cells are spelled, from all the rows of all the files."""
    options, label_cells = request.options, dict[str, LabelCells]()
    stated = options.label_column or options.earlier("label", "labels")
    label_names = set(map(plain_name, [stated, *LABEL_NAMES])) if request.need_labels else set()
    for table in tables:
        # Piped queries are answered as they come, so `chunks_of` takes in the keys that come later.
        is_needed = request.need_labels or (table.has_keys and not table.source.is_pipe)
        frames = table.frames(lambda name: plain_name(name) in label_names, KEPT_BYTES // len(tables) * is_needed)
        for frame in frames if is_needed else islice(frames, 1):
            table.add_names(frame)
            for name in frame.columns:
                if (key := plain_name(name)) in label_names:
                    label_cells.setdefault(key, LabelCells(name, table.source.path, request)).observe(frame, name)
    if request.may_infer_roles and (tables := [table for table in tables if table.names]):
        all_names = _one_spelling_each(chain.from_iterable(table.names for table in tables))
        columns = choose_columns(all_names if len(tables) > 1 else tables[0].names, tables[0].source, request)
        if columns.has_open_roles:
            frames = chain.from_iterable(table.frames() for table in tables)
            request.options = infer_roles(columns.inputs, frames, request.options, str(tables[0].source.path))
        request.note(inputs=not request.options.input_columns and columns.inputs, label=columns.label)
        request.may_infer_roles = False
    return label_cells


def _one_spelling_each(names: Iterable[str]) -> list[str]:
    return [spellings[0] for spellings in by_plain_name(names).values()]


def _row_id(value: object) -> object:
    """An id that any output can hold exactly."""
    return value if value is None or (isinstance(value, int) and -(2**63) <= value < 2**63) else str(value)


class RecordReader:
    """The first input that is not missing tells whether the file holds text, sparse features or dense ones."""

    def __init__(self, columns: Columns, source: Source, request: Request, unit: str = "line") -> None:
        self.columns, self.source, self.request, self.unit = columns, source, request, unit
        self.cells = LabelCells(columns.label or "", source.path, request)
        self.kind: str | None = None
        self.width: int | None = None

    def chunk(self, records: Frame | Sequence[Record]) -> Chunk:
        columns = self.columns
        frame = records if isinstance(records, Frame) else frame_of(records, self.source, self.unit)
        if (row := frame.first_without(columns.inputs)) is not None:
            cause = f"the record has no {listed(list(map(repr, columns.inputs)), ' or ')}"
            raise UserError(f"{frame.locate(row)}: {cause}; add it, with an empty string if there is no text")
        frame = frame.with_columns(columns.used)
        ids = None if columns.id is None else list(map(_row_id, frame.cells(columns.id)))
        return Chunk(self._inputs(frame), self._labels(frame), ids, frame.cells(columns.key) if columns.key else None)

    def _find_kind(self, frame: Frame) -> str | None:
        column = self.columns.inputs[0]
        first = "text" if len(self.columns.inputs) > 1 else next(filter(None, frame.cells(column)), None)
        if isinstance(first, str) and plain_name(column) in VECTOR_NAMES:
            head = first.lstrip()
            return "dense" if head.startswith("[") else "sparse" if head.partition(":")[0].isdigit() else "text"
        if isinstance(first, list) and not isinstance(first[0], str):
            return "dense"
        return "sparse" if isinstance(first, dict) else first and "text"

    def _dense(self, value: object) -> np.ndarray:
        if isinstance(value, str):
            value = list(map(float, value.strip().strip("[]").replace(",", " ").split()))
        row = dense_row(value, self.width)
        self.width = len(row)
        return row

    def _inputs(self, frame: Frame) -> Any:
        options, first = self.request.options, self.columns.inputs[0]
        if options.category_columns or options.number_columns or options.dense_columns:
            return read_columns(frame, options, str(self.source.path))
        self.kind = self.kind or self._find_kind(frame)
        if self.kind == "dense":
            return np.stack(frame.convert(first, self._dense))
        if self.kind == "sparse":
            rows = frame.convert(first, lambda value: sparse_row(value or "", options.index_base or 0))
            return SparseRows(stack_sparse(rows), options.index_base)
        return joined_texts(frame, self.columns.inputs)

    def _label_numbers(self, cell: object) -> list[int]:
        names = self.cells.names(cell)
        if not all(name.isdecimal() and len(name) < 10 and int(name) < MAX_LABELS for name in names):
            raise ValueError(f"expected label numbers from 0 to {MAX_LABELS - 1:,}, but got {cell!r:.60}")
        return list(map(int, names))

    def _labels(self, frame: Frame) -> LabelRows:
        column, marks = self.columns.label, self.columns.marks
        if marks:
            names = self.request.options.label_columns
            return marked_rows(np.array([frame.convert(name, to_mark) for name in marks]).T, names)
        if column is None:
            return no_labels(len(frame))
        if not self.cells.is_settled:
            self.cells.settle_separator(frame.cells(column))
        if plain_name(column) == "target_ind" and not self.cells.width:
            return LabelRows(Ragged.from_lists(frame.convert(column, self._label_numbers)))
        return self.cells.rows(frame, column)


def chunks_of(table: Table, label_cells: dict[str, LabelCells], request: Request) -> Iterator[Chunk]:
    """The rows of a table that has been surveyed."""
    if not table.names:
        return
    reader = RecordReader(choose_columns(table.names, table.source, request), table.source, request)
    if reader.columns.label:
        reader.cells = label_cells[plain_name(reader.columns.label)]
        if not reader.cells.is_settled:
            reader.cells.settle()
    for frame in table.frames(set(reader.columns.used).__contains__):
        if table.has_keys and not request.need_labels and table.add_names(frame):
            reader.columns = choose_columns(table.names, table.source, request)
        yield reader.chunk(frame)
