"""Released functions for reading one format, which the package no longer uses. `aliases.py` gives their old paths."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from topk_train.data.chunk import Chunk
from topk_train.data.reading import streams
from topk_train.data.reading.formats import table
from topk_train.data.reading.formats.detect import TABLES
from topk_train.data.reading.formats.records import Record, chunks_of, in_batches, survey
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Source


def _read(name: str, source: Source, request: Request) -> Iterator[Chunk]:
    opened = TABLES[name](source, request)
    return chunks_of(opened, survey([opened], request), request)


READERS = streams.READERS | {name: partial(_read, name) for name in TABLES}
read_csv, read_parquet, read_json_document = READERS["csv"], READERS["parquet"], READERS["json"]


def read_json(source: Source, request: Request, is_document: bool = False) -> Iterator[Chunk]:
    return _read("json" if is_document else "jsonl", source, request)


def csv_records(
    source: Source, layout: table.Layout, keep_empty: bool = False
) -> Iterator[tuple[int, dict[str, str], int]]:
    """Each row's line, its cells by column, and their size."""
    for frame in table.TextTable(source, layout, Request(ReadOptions(), need_labels=not keep_empty)).frames():
        for row, record in enumerate(frame.to_records()):
            yield int(frame.locate(row).rpartition(" ")[2]), record, sum(map(len, record.values()))


def parquet_batches(file: Any, columns: list[str] | None = None) -> Iterator[list[Record]]:
    """The rows as numbered records."""
    parts = (batch.to_pylist(maps_as_pydicts="strict") for batch in file.iter_batches(2048, columns=columns))
    return in_batches((row, record, 0) for row, record in enumerate(chain.from_iterable(parts)))
