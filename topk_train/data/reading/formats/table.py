"""CSV and TSV, as spreadsheets, databases and scripts write them."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from topk_train.data.chunk import Chunk
from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.data.reading.formats.columns import choose_columns, header_strength
from topk_train.data.reading.formats.records import RecordReader, in_batches
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

logger = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 20
_MAX_LINES_IN_TAB_CELL = 1000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int  # 0 when there is no header
    names: list[str]
    strength: int  # see `header_strength`


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def find_layout(source: Source, request: Request) -> Layout:
    """The delimiter and the line that best make a header. Lines above it are a title."""
    options = request.options
    lines = list(enumerate(source.first_lines[:_MAX_TITLE_LINES], 1))
    delimiters = options.delimiter or ("\t" if options.format == "tsv" else DELIMITERS)
    if lines and (
        hint := _EXCEL_HINT.fullmatch(lines[0][1].rstrip(DELIMITERS) if len(lines[0][1]) > 7 else lines[0][1])
    ):
        delimiters, lines = options.delimiter or hint[1], lines[1:]
    lines = [(number, line) for number, line in lines if line.strip(delimiters + ' "')] or [(1, "")]
    if names := options.column_names:
        delimiter = max(delimiters, key=lambda each: sum(len(_cells(line, each)) == len(names) for _, line in lines))
        return Layout(delimiter, 0, names, 3)
    layouts = [
        Layout(delimiter, number, cells, header_strength(cells, request))
        for number, line in lines
        for delimiter in delimiters
        if (cells := _cells(line, delimiter))
    ] or [Layout(delimiters[0], 1, [], 0)]
    # One usual name further down may be a row's label or text, so a header below the first line needs two.
    candidates = [layout for layout in layouts if layout.strength >= 2 or layout.header_line == lines[0][0]]
    return max(candidates, key=lambda layout: (min(layout.strength, 2), -layout.header_line, len(layout.names)))


def _comma_rows(lines: Iterator[tuple[int, str]], layout: Layout, source: Source) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    padding = re.compile(rf'" +(?={re.escape(layout.delimiter)}|$)')
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for _, line in lines:
            taken.append(line + "\n")
            yield taken[-1]

    reader = csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    number = layout.header_line + 1
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            try:  # Space between a closing quote and the delimiter does no harm.
                mended = [padding.sub('"', line) for line in taken]
                cells = next(csv.reader(mended, delimiter=layout.delimiter, skipinitialspace=True, strict=True))
            except csv.Error:
                fix = 'a quoted cell must end with a quote, and a quote inside it is written ""'
                raise source.error(number, f"cannot split the row into cells ({error}); {fix}") from None
        if cells is None:
            return
        yield number, cells
        number += len(taken)
        taken.clear()


def _tab_rows(lines: Iterator[tuple[int, str]], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Some programs quote TSV cells and most do not, so quotes count only where they make a well-formed row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    ahead: deque[tuple[int, str]] = deque()

    def look_ahead(first: str) -> Iterator[str]:
        yield first + "\n"
        yield from (line + "\n" for _, line in list(ahead))
        for item in islice(lines, max(0, _MAX_LINES_IN_TAB_CELL - len(ahead))):
            ahead.append(item)
            yield item[1] + "\n"

    while item := ahead.popleft() if ahead else next(lines, None):
        number, line = item
        cells = line.split("\t")
        if '"' in line:
            reader = csv.reader(look_ahead(line), delimiter="\t", strict=True)
            try:
                quoted = next(reader)
            except csv.Error:
                quoted = []
            if len(quoted) == len(layout.names):
                cells = quoted
                for _ in range(reader.line_num - 1):
                    ahead.popleft()
            else:
                cells = [found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell for cell in cells]
        yield number, cells


def records(source: Source, layout: Layout, keep_empty: bool = False) -> Iterator[tuple[int, dict[str, str], int]]:
    lines = islice(source.lines(), layout.header_line, None)
    rows = _tab_rows(lines, layout) if layout.delimiter == "\t" else _comma_rows(lines, layout, source)
    names = layout.names
    named = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for number, cells in rows:
        size = sum(map(len, cells))
        if not any(map(str.strip, cells)):
            # In a file of queries, a line of empty cells or an empty line of the only column is a query.
            if not (keep_empty and len(cells or [""]) == len(names)):
                continue
            cells = [""] * len(names)
        elif cells[0].strip() == names[0] and list(map(str.strip, cells)) == names:
            continue  # The header again, from files that were joined.
        elif cells == ["```"]:
            continue  # The end of a Markdown fence; its start was skipped as a title.
        if len(cells) < named or any(map(str.strip, cells[len(names) :])):
            fix = f"quote any cell that holds {layout.delimiter!r} or a line break, and give every row every cell"
            raise source.error(number, f"the row has {len(cells)} cells, but there are {named} columns; {fix}")
        yield number, dict(zip(names, cells, strict=False)), size


def read(source: Source, request: Request) -> Iterator[Chunk]:
    layout = find_layout(source, request)
    if not layout.names:
        return
    if layout.strength == 0 and not (request.options.input_columns or request.options.label_column):
        raise source.error(
            layout.header_line,
            f"no usual column name, such as text or labels, is among {', '.join(layout.names):.200}. If that is the "
            "header, set text_columns=NAME and label_column=NAME; if there is no header, name the columns in order, "
            "as in column_names=labels,text"
            + ("" if request.need_labels else "; for one query a line, set format=text"),
        )
    if any(map(str.strip, source.first_lines[: max(0, layout.header_line - 1)])):
        logger.info("%s: the header is on line %d; the lines above it are skipped", source.path, layout.header_line)
    reader = RecordReader(choose_columns(layout.names, source, request), source, request, is_typed=False)
    yield from map(reader.chunk, in_batches(records(source, layout, keep_empty=not request.need_labels)))
