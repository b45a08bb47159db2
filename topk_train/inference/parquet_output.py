"""Writes predictions and tables as Parquet. It is a module of its own so that other formats do not load Arrow."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from topk_train.inference.prediction import Prediction

# The file's footer grows with each row group, so the small chunks of the input are gathered into groups of this size.
BYTES_PER_ROW_GROUP = 2**24
SIGNATURE_KEY = b"topk_train.columns"


def _signature(schema: pa.Schema) -> bytes:
    """The columns' names. Arrow copies metadata into a derived table, so a constant would also claim a user's file."""
    return ",".join(schema.names).encode()


def _signed(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({SIGNATURE_KEY: _signature(schema)})


def is_our_parquet(path: Path) -> bool:
    """Whether this module wrote the Parquet file."""
    with path.open("rb") as file:
        schema = pq.read_schema(file)
    return (schema.metadata or {}).get(SIGNATURE_KEY) == _signature(schema)


def write_parquet_table(file: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """Write a header and the rows that follow it."""
    table = pa.table({column[0]: column[1:] for column in zip(*rows, strict=True)})
    pq.write_table(table.cast(_signed(table.schema)), file)


class ParquetPredictionWriter:
    """Writes the columns row, id, labels, scores and any of names, probabilities and reasons, in a `with` block.

    Ids are written as text, because a column has one type and an input's ids need not.
    """

    def __init__(self, file: IO[bytes], probabilities: bool, *, names: bool = False, reasons: bool = False) -> None:
        lists = {"labels": pa.string(), **({"names": pa.string()} if names else {}), "scores": pa.float32()}
        if probabilities:
            lists["probabilities"] = pa.float64()
        if reasons:
            lists["reasons"] = pa.string()
        columns = {"row": pa.int64(), "id": pa.string(), **{name: pa.list_(item) for name, item in lists.items()}}
        self._schema = _signed(pa.schema(columns))
        self._writer = pq.ParquetWriter(file, self._schema)
        self._pending: list[pa.RecordBatch] = []

    def write(self, first_row: int, ids: list[Any] | None, predictions: list[Prediction]) -> None:
        """As `PredictionWriter.write`."""
        records = [
            {"row": first_row + place, "id": None if row_id is None else str(row_id), **prediction.to_json()}
            | {"reasons": prediction.reasons_as_text()}
            for place, (row_id, prediction) in enumerate(
                zip(ids or [None] * len(predictions), predictions, strict=True)
            )
        ]
        self._pending.append(pa.RecordBatch.from_pylist(records, self._schema))
        if sum(batch.nbytes for batch in self._pending) >= BYTES_PER_ROW_GROUP:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._writer.write_table(pa.Table.from_batches(self._pending))
            self._pending = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._writer:
            self._flush()
