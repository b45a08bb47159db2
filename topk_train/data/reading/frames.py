"""`Frame`: a batch of rows by column, which every table becomes, from a file or from memory.

A file's columns are Arrow arrays. Columns from memory, and those that Arrow cannot hold as written, stay as they are,
because `pyarrow.array` imports pandas.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from topk_train.data.limits import MAX_RECORD_KEYS
from topk_train.errors import RowError, UserError


def _libraries(value: object) -> set[str]:
    """The packages that define the class of `value` and its bases."""
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}


def is_series(value: object) -> bool:
    """Whether `value` is one column of pandas, polars or Arrow."""
    return bool(_libraries(value) & {"pandas", "polars", "pyarrow"}) and not hasattr(value, "columns")


def plain_values(column: Any) -> np.ndarray | list[Any]:
    """A column as a NumPy vector if it holds plain numbers, and otherwise as a list with None for a null."""
    if isinstance(column, list | np.ndarray):
        return column
    libraries = _libraries(column)
    if "pandas" in libraries:
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return column.to_numpy()
        return [None if null else value for value, null in zip(column.tolist(), column.isna().tolist(), strict=True)]
    if "polars" in libraries:
        is_numeric = column.dtype.is_integer() or column.dtype.is_float()
        return column.to_numpy() if is_numeric and not column.null_count() else column.to_list()
    values = column.to_pylist(maps_as_pydicts="strict") if "map<" in str(column.type) else column.to_pylist()
    is_numeric = str(column.type).startswith(("int", "float", "double")) and not column.null_count
    return np.array(values) if is_numeric else values  # Arrow's own `to_numpy` imports pandas.


def plain_name(name: str) -> str:
    """A column's name without the case, spacing and marks that people vary."""
    return re.sub(r"[\s_-]+", "_", name.casefold().strip().strip("#*:\ufeff\u200b").strip())


def by_plain_name(names: Iterable[str]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(plain_name(name), []).append(name)
    return spellings


def _by_name(keys: Sequence[Any]) -> dict[str, Any]:
    """Each column's key under its name, which is a string with no space around it, as in a file's header."""
    names = [str(key).strip() for key in keys]
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{count} columns are called {name!r}; rename or remove all but one")
    return dict(zip(names, keys, strict=True))


@dataclass(frozen=True, eq=False)
class Frame:
    """Named columns whose cells have not been converted yet.

    Attributes:
        columns: Each column by its name, as a list, a Series or an Arrow array.
        num_rows: The length of every column.
        locate: Says where a row is, for messages: "row 3", or "train.csv, line 5".
        is_typed: False for CSV, where a number is a string like any other.
        records: The dicts that the columns came from, if they did. The columns' order then means nothing.
    """

    columns: dict[str, Any]
    num_rows: int
    locate: Callable[[int], str] = "row {}".format
    is_typed: bool = True
    records: Sequence[Mapping[Any, Any]] | None = None

    def __len__(self) -> int:
        return self.num_rows

    @classmethod
    def of(cls, table: Any) -> Self | None:
        """A pandas or polars DataFrame or an Arrow table as a `Frame`, without a copy. None for anything else."""
        libraries = _libraries(table)
        if not (libraries & {"pandas", "polars", "pyarrow"} and hasattr(table, "__len__")) or is_series(table):
            return None
        keys = list(table.column_names if "pyarrow" in libraries else table.columns)
        return cls({name: table[key] for name, key in _by_name(keys).items()}, len(table))

    @classmethod
    def from_arrow(cls, batch: Any, locate: Callable[[int], str], is_typed: bool = True) -> Self:
        return cls(dict(zip(batch.schema.names, batch.columns, strict=True)), batch.num_rows, locate, is_typed)

    @classmethod
    def from_records(cls, records: Sequence[Any], locate: Callable[[int], str] = "row {}".format) -> Self:
        """Dicts of column to value as a `Frame`, with its columns sorted. A key that a record lacks is None."""
        for row, record in enumerate(() if set(map(type, records)) == {dict} else records):
            if not isinstance(record, Mapping):
                raise RowError(row, f"expected a record of columns, like the other rows, but got {record!r:.60}")
        keys = sorted(set(chain.from_iterable(records)), key=str)
        if len(keys) > MAX_RECORD_KEYS:
            raise UserError(
                f"{locate(0)}: the records have {len(keys):,} different keys, and the limit is {MAX_RECORD_KEYS:,}; "
                "give so many features as a sparse matrix or an array"
            )
        columns = {str(key): [record.get(key) for record in records] for key in keys}
        return cls(columns, len(records), locate, records=records)

    def with_columns(self, names: Sequence[str]) -> Self:
        """The frame with these keys of records, however each record spells them. One that none has is all None."""
        if self.records is None and self.columns.keys() >= set(names):
            return self
        spellings, columns = by_plain_name(self.columns), {}
        for name in names:
            found = [self.cells(key) for key in spellings.get(plain_name(name), ())] or [[None] * len(self)]
            merged = (next((cell for cell in row if cell is not None), None) for row in zip(*found, strict=True))
            columns[name] = found[0] if len(found) == 1 else list(merged)
        return replace(self, columns=columns)

    def first_without(self, names: Sequence[str]) -> int | None:
        """The first record that has keys but none of `names`. It would get the answer of an empty row."""
        wanted = set(map(plain_name, names))
        if self.records is None:
            return 0 if wanted.isdisjoint(map(plain_name, self.columns)) else None
        for row, record in enumerate(self.records):
            if record and record.keys().isdisjoint(names) and wanted.isdisjoint(plain_name(str(key)) for key in record):
                return row
        return None

    def cells(self, name: str) -> list[Any]:
        """A column as a list of Python values."""
        values = plain_values(self.columns[name])
        return values.tolist() if isinstance(values, np.ndarray) else values

    def to_records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*map(self.cells, self.columns), strict=True)]

    def is_categorical(self, name: str) -> bool:
        """Whether the column's own type says that it holds categories."""
        column = self.columns[name]
        column_type = column.dtype if hasattr(column, "dtype") else getattr(column, "type", "")
        return str(column_type).lower().startswith(("categor", "enum", "dictionary"))

    def error(self, row: int, name: str, cause: object) -> UserError:
        return UserError(f"{self.locate(row)}, {name!r}: {cause}")

    def convert(self, name: str, convert: Callable[[Any], Any]) -> list[Any]:
        """`convert` of each cell of a column. Its `ValueError` becomes a message with the row and the column."""
        converted = []
        try:
            for cell in self.cells(name):
                converted.append(convert(cell))
        except ValueError as error:
            raise self.error(len(converted), name, error) from None
        return converted
