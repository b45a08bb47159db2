"""JSON Lines, or one JSON array of the same records."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, starmap
from typing import Any

import numpy as np
import orjson

from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.data.reading.formats.columns import LABEL_NAMES, header_strength
from topk_train.data.reading.formats.records import Table, frame_of, in_batches
from topk_train.data.reading.frames import Frame, plain_name
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

REMARKS = ("#", "//", "```")  # No line of JSON starts so: these are comments, or a Markdown fence.
_BETWEEN_RECORDS = re.compile(r"(?:[\s,]+|(?:#|//|```).*)*")
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(text: str) -> Any:
    data = text.encode(errors="replace")
    try:
        # orjson is quicker, but it would round a whole number beyond 64 bits.
        return json.loads(text) if b"0" * 19 in data.translate(_AS_ZEROS) else orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(text)  # It also takes the NaN and the half surrogate pairs that Python writes.


def _as_record(value: Any) -> dict[str, Any]:
    """A bare string, list or {id: value} is a row's input."""
    if isinstance(value, dict) and not (value and next(iter(value)).isdigit() and all(map(str.isdigit, value))):
        return value
    return {"input": value}


def _line_records(source: Source, first_line: int, data: bytes) -> Iterator[tuple[int, dict[str, Any], int]]:
    for number, line in enumerate(source.split_block(first_line, data), first_line):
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


def _arrow_frame(source: Source, first_line: int, data: bytes) -> Frame | None:
    """A block in which each line has the keys and types of the first, or else None.

    Arrow's own choice of types would turn long numbers into floats and some strings into times.
    """
    import pyarrow as pa
    import pyarrow.json

    types = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    lines = len(ends := np.flatnonzero((codes := np.frombuffer(data, np.uint8)) == ord("\n")))
    if not data.startswith(b"{") or (codes[ends[:-1] + 1] != ord("{")).any():
        return None
    try:
        schema = {
            key: pa.list_(types[type(value[0]) if value else str]) if type(value) is list else types[type(value)]
            for key, value in _as_record(orjson.loads(data[: data.index(b"\n")])).items()
        }
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(pa.schema(schema), unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # The reader does not check UTF-8.
    except (ValueError, KeyError):
        return None
    is_whole = table.num_rows == lines and schema and not any(column.null_count for column in table.columns)
    return Frame.from_arrow(table, lambda row: f"{source.path}, line {first_line + row}") if is_whole else None


def _document_records(source: Source) -> Iterator[tuple[int, dict[str, Any], int]]:
    """The items of a JSON array, or objects that follow each other over several lines, a piece of text at a time."""
    decoder, text, line, closer = json.JSONDecoder(), "", 1, None
    for data in chain(starmap(source.decode, source.pieces()), [""]):
        text, position, counted = text + data, 0, 0
        while (position := _BETWEEN_RECORDS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, position), position
            if text[position] == ("]" if closer else "["):
                position, closer = position + 1, not closer
                continue
            try:
                value, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                if data and len(text) - position <= MAX_LINE_BYTES:
                    break  # The record may go on in the next piece.
                line += text.count("\n", position, getattr(error, "pos", position))
                cause = f"{getattr(error, 'msg', 'too large')}; a record may have {MAX_LINE_BYTES:,} bytes"
                raise source.error(
                    line, f"not valid JSON ({cause}); mend it there, or write one row a record"
                ) from None
            yield line, _as_record(value), end - position
            position = end
        text, line = text[position:], line + text.count("\n", counted, position)
    if closer:
        raise source.error(line, "the JSON array is not closed; the file may be cut short")


def records(source: Source, is_document: bool) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Each record's line, the record, and its size."""
    blocks = (_line_records(source, *block) for block in source.blocks())
    return _document_records(source) if is_document else chain.from_iterable(blocks)


def _frames(source: Source, is_document: bool) -> Iterator[Frame]:
    if is_document:
        yield from (frame_of(batch, source) for batch in in_batches(_document_records(source)))
    for block in () if is_document else source.blocks():
        if frame := _arrow_frame(source, *block):
            yield frame
        else:
            yield from (frame_of(batch, source) for batch in in_batches(_line_records(source, *block)))


def _all_are(kind: type, values: Iterable[Any]) -> bool:
    return set(map(type, values)) == {kind}


def _rows_in_one_object(source: Source, record: dict[str, Any], request: Request) -> list[dict[str, Any]] | None:
    """The rows of a file that is one object, as pandas writes it in each orient. None if the object is the only row."""
    inputs = {key: value for key, value in record.items() if plain_name(key) not in LABEL_NAMES}
    is_history = "history" in (request.options.text_columns or ())  # A recommender's input is a list of strings.
    items = {key: value.values() if isinstance(value, dict) else value for key, value in inputs.items()}
    nested = [key for key in inputs if isinstance(inputs[key], list | dict) and not (is_history and key == "history")]
    nested = [key for key in nested if any(isinstance(item, str | list | dict) for item in items[key])]
    if not nested or header_strength([key for key in inputs if key not in (*nested, "id")], request):
        return None
    record = record["input"] if list(record) == ["input"] and isinstance(record["input"], dict) else record
    lists = {key: value for key, value in record.items() if isinstance(value, list)}
    if len(tables := [value for value in lists.values() if _all_are(dict, value)]) == 1:
        return tables[0]
    if _all_are(dict, record.values()) and header_strength(list(record), request):
        keys = dict.fromkeys(chain.from_iterable(record.values()))
        return [{name: column.get(key) for name, column in record.items()} for key in keys]
    if _all_are(dict, record.values()):
        return [{"id": key} | row for key, row in record.items()]
    with suppress(ValueError):  # The lists may differ in length.
        if _all_are(str, lists.get("columns", ())) and _all_are(list, lists.get("data", ())):
            return [dict(zip(lists["columns"], row, strict=True)) for row in lists["data"]]
        # Without labels, {"text": ["a", "b"]} may as well be the words of one query.
        if len(lists) == len(record) > len(inputs):
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    fix = 'write a record a line, or an array of records (in pandas, orient="records")'
    raise source.error(1, f"the file is one object, whose {nested[0]!r} seems to hold the rows; {fix}")


def open_table(source: Source, request: Request, is_document: bool = False) -> Table:
    start = list(islice(records(source, is_document), 2))
    if len(start) == 1 and (rows := _rows_in_one_object(source, start[0][1], request)):
        return Table(source, lambda _: iter([frame_of(list(enumerate(rows)), source, "row")]), has_keys=True)
    return Table(source, lambda _: _frames(source, is_document), has_keys=True)
