"""Parquet, read a batch at a time, and only the columns in use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from topk_train.data.reading.formats.records import Table
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import BLOCK_BYTES, Source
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


def _frames(source: Source, wanted: Callable[[str], bool]) -> Iterator[Frame]:
    with open_parquet(source) as file:
        names, first = file.schema_arrow.names, 0
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        rows = min(_BATCH_ROWS, 1 + 2 * BLOCK_BYTES * file.metadata.num_rows // max(1, size))
        for batch in file.iter_batches(rows, columns=list(filter(wanted, names)), use_threads=False):
            batch.validate(full=True)
            frame = Frame.from_arrow(batch, lambda row, first=first: f"{source.path}, row {first + row}")  # type: ignore[misc]
            yield replace(frame, columns=dict.fromkeys(names) | frame.columns)
            first += len(frame)


def open_table(source: Source, request: Request) -> Table:
    return Table(source, partial(_frames, source), may_be_kept=False)
