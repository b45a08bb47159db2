"""Splits delimited text into rows and cells: by pyarrow where it is tidy, and otherwise by Python's csv module."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any, TypeAlias

from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.source import Source, count_lines

Block: TypeAlias = tuple[int, bytes]  # whole lines, and the number of the first


@dataclass(frozen=True)
class Rows:
    """Some rows as they are written, and the line on which each starts."""

    written: list[bytes]
    lines: list[int]
    quoting: str
    is_padded: bool  # whether spaces stand around a quoted cell, which pyarrow would take for its text


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _row_pattern(delimiter: str, is_padded: bool) -> re.Pattern[bytes]:
    """Captures a row in which each cell that starts with a quote also ends with one; or else passes over all the rest.

    Neither library reports a cell that breaks this rule together with its line.
    """
    whole, first = re.escape(delimiter.encode()), re.escape(delimiter.encode()[:1])
    spaces = b"" if delimiter.isspace() else b" *+"
    padding = spaces if is_padded else b""
    quoted = rb'%s"(?>(?:[^"]++|"")*)"%s' % (padding, padding)
    plain = rb'(?!%s")(?>(?:[^%s\n]++|(?!%s)%s)*)' % (spaces, first, whole, first)
    cell = b"(?>%s|%s)" % (quoted, plain)
    return re.compile(rb'([^"\n]*+\n|%s(?>(?:%s%s)*)\n)|(?s:.+)' % (cell, whole, cell))


class CellSplitter:
    """With `keeps_empty`, a line of empty cells is a row, and so is an empty line of the only column."""

    def __init__(self, source: Source, delimiter: str, names: list[str], keeps_empty: bool) -> None:
        self.source, self.delimiter, self.names, self.keeps_empty = source, delimiter, names, keeps_empty
        self._tidy_row, self._padded_row = _row_pattern(delimiter, False), _row_pattern(delimiter, True)
        first_cell = rf'[ "]*+(?:{re.escape(names[0])}|```|\t*)[ "]*+(?:{re.escape(delimiter)}|\n)'
        self._may_be_skipped = re.compile(first_cell.encode()).match

    def _split(self, data: bytes, quoting: str) -> tuple[list[bytes], bytes, bool]:
        """The whole rows, what is left after them, and whether they are padded."""
        if quoting == "none" or b'"' not in data:
            return io.BytesIO(data).readlines(), b"", False
        rows = self._tidy_row.findall(data)
        if is_padded := not rows[-1] and bool(self._padded_row.findall(data, sum(map(len, rows)))[0]):
            rows = self._padded_row.findall(data)
        return (rows, b"", is_padded) if rows[-1] else (rows[:-1], data[sum(map(len, rows)) :], is_padded)

    def _is_skipped(self, row: bytes) -> bool:
        """A blank row, Markdown's fence or ruler, or the header again, as in files that were joined."""
        cells = split_line(row.decode(errors="replace"), self.delimiter) or [""]
        if not any(cells):
            return not (self.keeps_empty and len(cells) == len(self.names))
        if cells == ["```"] or (self.delimiter == "|" and re.fullmatch(rb"(\| ?:?-+:? ?)+\|\n", row)):
            return True
        return len(self.names) > 1 and [*filter(None, cells)] == [*filter(None, self.names)]

    def rows(self, blocks: Iterable[Block], quoting_of: Callable[[Block], str]) -> Iterator[Rows]:
        """Each block's rows. One that is still open at the block's end goes with the next."""
        rest, line = b"", 0
        for first_line, data in blocks:
            line, data = line or first_line, rest + data.replace(b"\r", b" ")
            rows, rest, is_padded = self._split(data, quoting := quoting_of((line, data)))
            is_one_a_line = b'"' not in data or count_lines(data) == len(rows)
            heights = [1] * len(rows) if is_one_a_line else [row.count(b"\n") for row in rows]
            *lines, line = accumulate(heights, initial=line)
            if any(map(self._may_be_skipped, rows)):
                kept = [not (self._may_be_skipped(row) and self._is_skipped(row)) for row in rows]
                rows, lines = list(compress(rows, kept)), list(compress(lines, kept))
            yield Rows(rows, lines, quoting, is_padded)
            if len(rest) > MAX_LINE_BYTES:
                break
        if rest:
            raise self.source.error(
                line, f"cannot split the row into cells, because of a quote: {rest[:80].decode(errors='ignore')!r}. "
                'Quotes must enclose a whole cell, and a quote inside it is written "". If the quotes are part of the '
                "text, set quoting=none",
            )  # fmt: skip

    def frame(self, rows: Rows, wanted: Callable[[str], bool]) -> Frame:
        """The rows by column. One that is not wanted may be None."""
        is_tidy = rows.written and self.delimiter.isascii() and not rows.is_padded
        columns = (is_tidy and self._arrow_columns(rows, wanted)) or self._python_columns(rows)
        path, lines = self.source.path, rows.lines
        return Frame(dict.fromkeys(self.names) | columns, len(lines), lambda row: f"{path}, line {lines[row]}", False)

    def _arrow_columns(self, rows: Rows, wanted: Callable[[str], bool]) -> dict[str, Any] | None:
        import pyarrow as pa
        import pyarrow.csv

        data = b"".join([b"\n", *rows.written])  # pyarrow would drop a byte-order mark from a first line.
        names, has_quotes = list(filter(wanted, dict.fromkeys(self.names))) or self.names[:1], rows.quoting == "csv"
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(data),
                pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=self.names, skip_rows=1),
                pa.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char=has_quotes and '"', newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
            )  # fmt: skip
        except pa.ArrowInvalid:
            return None
        return dict(zip(names, table.columns, strict=True))

    def _python_columns(self, rows: Rows) -> dict[str, Sequence[str]]:
        """Empty cells after the last named column may be there or not, as spreadsheets differ in this."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        reader = csv.reader(
            map(self.source.decode, rows.lines, rows.written), delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if rows.quoting == "csv" else csv.QUOTE_NONE,
            skipinitialspace=not self.delimiter.isspace(),
        )  # fmt: skip
        table, width = [cells or [""] for cells in reader], len(self.names)
        named = max((place + 1 for place, name in enumerate(self.names) if name), default=0)
        for line, cells in zip(rows.lines, table, strict=True):
            if len(cells) < named or any(map(str.strip, cells[width:])):
                fix = f"quote any cell that holds {self.delimiter!r} or a line break, and give every row every cell"
                raise self.source.error(line, f"the row has {len(cells)} cells, but there are {named} columns; {fix}")
            cells += [""] * (width - len(cells))
        return {name: [cells[place] for cells in table] for place, name in enumerate(self.names)}
