"""Parquet, read a batch at a time, and only the columns in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from topk_train.data.chunk import Chunk
from topk_train.data.reading.formats.columns import choose_columns
from topk_train.data.reading.formats.records import Record, RecordReader
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.errors import UserError

_BATCH_ROWS = 2048


@contextmanager
def open_parquet(source: Source) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source.whole(), buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise source.error(None, f"cannot read it as Parquet ({error}); write or copy it again") from None


def batches(file: Any, columns: list[str] | None = None) -> Iterator[list[Record]]:
    first_row = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
        yield list(enumerate(batch.to_pylist(maps_as_pydicts="strict"), first_row))
        first_row += batch.num_rows


def read(source: Source, request: Request) -> Iterator[Chunk]:
    with open_parquet(source) as file:
        columns = choose_columns(file.schema_arrow.names, source, request)
        yield from map(RecordReader(columns, source, request, unit="row").chunk, batches(file, columns.used))
