"""Turns records with named fields, from any format, into chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows, SparseRows, no_labels
from topk_train.data.limits import MAX_LABELS
from topk_train.data.raw_rows import dense_row, sparse_row, stack_sparse
from topk_train.data.reading.formats.columns import VECTOR_NAMES, Columns, plain_name
from topk_train.data.reading.formats.label_cells import LabelCells
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import Request
from topk_train.data.reading.roles import joined_texts, read_columns
from topk_train.data.reading.source import Source
from topk_train.errors import UserError
from topk_train.ragged import Ragged

Record: TypeAlias = tuple[int, Mapping[str, Any]]  # with its line
_BATCH_ROWS = 2048  # The same whatever `chunk_rows` is, so that what the first rows settle does not depend on it.
_BATCH_CHARACTERS = 1 << 24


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


def _row_id(value: object) -> object:
    return value if value is None or isinstance(value, str | int) else str(value)


class RecordReader:
    """The first input that is not missing tells whether the file holds text, sparse features or dense ones."""

    def __init__(
        self, columns: Columns, source: Source, request: Request, unit: str = "line", is_typed: bool = True
    ) -> None:
        self.is_typed = is_typed  # False where every cell is a string.
        self.columns, self.source, self.request, self.unit = columns, source, request, unit
        self.cells = None if columns.label is None else LabelCells(columns.label, source.path, request)
        self.kind: str | None = None
        self.width: int | None = None

    def chunk(self, records: Sequence[Record]) -> Chunk:
        columns = self.columns
        return Chunk(
            self._inputs(records),
            self._labels(records),
            None if columns.id is None else [_row_id(record.get(columns.id)) for _, record in records],
            None if columns.key is None else [record.get(columns.key) for _, record in records],
        )

    def _convert(self, records: Sequence[Record], column: str, convert: Any) -> list[Any]:
        converted = []
        try:
            for _, record in records:
                converted.append(convert(record.get(column)))
        except ValueError as error:
            where = f"{self.unit} {records[len(converted)][0]}"
            raise UserError(f"{self.source.path}, {where}, {column!r}: {error}") from None
        return converted

    def _find_kind(self, records: Sequence[Record]) -> str:
        column = self.columns.inputs[0]
        first = next((value for _, record in records if (value := record.get(column))), "")
        if len(self.columns.inputs) > 1:
            return "text"
        if isinstance(first, str) and plain_name(column) in VECTOR_NAMES:
            head = first.lstrip()
            return "dense" if head.startswith("[") else "sparse" if head.partition(":")[0].isdigit() else "text"
        if isinstance(first, list) and not isinstance(first[0], str):
            return "dense"
        return "sparse" if isinstance(first, dict) else "text"

    def _dense(self, value: object) -> np.ndarray:
        if isinstance(value, str):
            value = list(map(float, value.strip().strip("[]").replace(",", " ").split()))
        row = dense_row(value, self.width)
        self.width = len(row)
        return row

    def _frame(self, records: Sequence[Record]) -> Frame:
        columns, names = self.columns, self.columns.inputs
        if columns.has_open_roles:  # A JSON key may first appear in any record.
            later_keys = set(chain.from_iterable(record for _, record in records)).difference(columns.used)
            names = names + sorted(later_keys)
        cells = {name: [record.get(name) for _, record in records] for name in names}
        where, lines = f"{self.source.path}, {self.unit}", [line for line, _ in records]
        return Frame(cells, len(records), lambda row: f"{where} {lines[row]}", self.is_typed)

    def _inputs(self, records: Sequence[Record]) -> Any:
        options = self.request.options
        if self.columns.has_open_roles:
            return self._frame(records)
        if options.category_columns or options.number_columns or options.dense_columns:
            return read_columns(self._frame(records), options, str(self.source.path))
        self.kind = self.kind or self._find_kind(records)
        first, index_base = self.columns.inputs[0], options.index_base
        if self.kind == "dense":
            return np.stack(self._convert(records, first, self._dense))
        if self.kind == "sparse":
            rows = self._convert(records, first, lambda value: sparse_row(value or "", index_base or 0))
            return SparseRows(stack_sparse(rows), index_base)
        return joined_texts(self._frame(records), self.columns.inputs)

    def _label_numbers(self, cell: object) -> list[int]:
        assert self.cells is not None
        names = self.cells.names(cell)
        if not all(name.isdecimal() and len(name) < 10 and int(name) < MAX_LABELS for name in names):
            raise ValueError(f"expected label numbers from 0 to {MAX_LABELS - 1:,}, but got {cell!r:.60}")
        return list(map(int, names))

    def _labels(self, records: Sequence[Record]) -> LabelRows:
        if self.cells is None:
            return no_labels(len(records))
        column = self.cells.column
        cells: list[Any] = [record.get(column) for _, record in records]
        self.cells.settle_separator(cells)
        if plain_name(column) == "target_ind":
            return LabelRows(Ragged.from_lists(self._convert(records, column, self._label_numbers)))
        return LabelRows.of(
            cells if self.cells.are_clean_lists(cells) else self._convert(records, column, self.cells.names)
        )
