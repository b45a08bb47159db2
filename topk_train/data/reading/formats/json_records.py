"""JSON Lines, or one JSON array of the same records."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from topk_train.data.chunk import Chunk
from topk_train.data.reading.formats.columns import Columns, choose_columns, plain_name
from topk_train.data.reading.formats.records import Record, RecordReader, in_batches
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

REMARKS = ("#", "//", "```")  # No line of JSON starts so: these are comments, or a Markdown fence.
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def parse_json(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)  # It also takes the NaN and the half surrogate pairs that Python writes.


def _as_record(value: Any) -> dict[str, Any]:
    """A bare string, list or {id: value} is a row's input."""
    if isinstance(value, dict) and not (value and next(iter(value)).isdigit() and all(map(str.isdigit, value))):
        return value
    return {"input": value}


def _line_records(source: Source) -> Iterator[tuple[int, dict[str, Any], int]]:
    for number, line in source.lines():
        if not line or line.isspace() or line.startswith(REMARKS):
            continue
        try:
            value = parse_json(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise source.error(number, f"not valid JSON ({cause}); each line must be one whole JSON object") from None
        if not isinstance(value, dict | list | str):
            raise source.error(number, f'expected an object such as {{"text": …, "labels": […]}}, but got {line:.40}')
        yield number, _as_record(value), len(line)


def _document_records(source: Source) -> Iterator[tuple[int, dict[str, Any], int]]:
    """The items of a JSON array, or objects that follow each other over several lines. The file is held in memory."""
    text = "\n".join("" if line.startswith(REMARKS) else line for _, line in source.lines()).rstrip()
    position = len(text) - len(text.lstrip())
    end = len(text)
    if text.startswith("[", position):
        if not text.endswith("]"):
            raise source.error(text.count("\n") + 1, "the JSON array is not closed; the file may be cut short")
        position, end = position + 1, end - 1
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (position := _BETWEEN_RECORDS.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise source.error(getattr(error, "lineno", line), f"not valid JSON ({cause}); mend it there") from None
        yield line, _as_record(value), position - counted


def records(source: Source, is_document: bool) -> Iterator[tuple[int, dict[str, Any], int]]:
    return _document_records(source) if is_document else _line_records(source)


def _with_usual_keys(batch: list[Record], columns: Columns, source: Source) -> Iterator[Record]:
    """Finds the keys that a record spells in another case, and refuses a record that has no input at all."""
    used = set(columns.used)
    spelling = {plain_name(name): name for name in used}
    for line, record in batch:
        if not record.keys() >= used:
            record = {spelling.get(plain_name(key), key): value for key, value in record.items()} | dict(record)
            if record.keys().isdisjoint(columns.inputs):
                wanted = " or ".join(map(repr, columns.inputs))
                raise source.error(
                    line, f"the record has no {wanted}; add it, with an empty string if there is no text"
                )
        yield line, record


def read(source: Source, request: Request, is_document: bool = False) -> Iterator[Chunk]:
    reader = None
    for batch in in_batches(records(source, is_document)):
        if reader is None:
            keys = dict.fromkeys(chain.from_iterable(record for _, record in batch))
            first_spellings = {plain_name(key): key for key in reversed(keys)}
            reader = RecordReader(choose_columns(sorted(first_spellings.values()), source, request), source, request)
        yield reader.chunk(list(_with_usual_keys(batch, reader.columns, source)))


def read_document(source: Source, request: Request) -> Iterator[Chunk]:
    return read(source, request, is_document=True)
