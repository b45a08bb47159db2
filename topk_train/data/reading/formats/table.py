"""CSV and TSV, which pyarrow splits into cells. What is ours is finding the header, and what quotes mean."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, compress

from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.data.reading.formats.columns import header_strength
from topk_train.data.reading.formats.records import Table, read_table
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Source, line_ends
from topk_train.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
MAX_TITLE_LINES = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
# A row in which a cell that starts with a quote also ends with one; or else, all the rest. D is the delimiter.
_ROW = rb'(?>(?:[^"\n]++|(?<![^D\n])"(?>(?:[^"]++|"")*)"(?=[D\n])|(?<=[^D\n])(?<!D )")*)\n|(?s:.+)'


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int  # 0 when there is no header
    names: list[str]
    strength: int  # see `header_strength`


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def find_layout(source: Source, request: Request) -> Layout:
    """The delimiter and the line that best make a header. Lines above it are a title."""
    options = request.options
    lines = list(enumerate(source.first_lines[:MAX_TITLE_LINES], 1))
    hint = _EXCEL_HINT.fullmatch(lines[0][1])
    delimiters = options.delimiter or (hint[1] if hint else "\t" if options.format == "tsv" else DELIMITERS)
    lines = [(number, line) for number, line in lines[bool(hint) :] if line.strip(delimiters + ' "')] or [(1, "")]
    layouts = [
        Layout(delimiter, number, cells, header_strength(cells, request))
        for number, line in lines
        for delimiter in delimiters
        for cells in [split_line(line, delimiter)]
    ]
    # One known name further down may be a row's label or text, so a header below the first line needs two.
    candidates = [layout for layout in layouts if layout.strength >= 2 or layout.header_line == lines[0][0]]
    best = max(candidates, key=lambda layout: (min(layout.strength, 2), -layout.header_line, len(layout.names)))
    if names := options.column_names or (not best.strength and options.earlier("column_names")):
        misfits = {one: sum(len(split_line(line, one)) != len(names) for _, line in lines) for one in delimiters}
        delimiter = min(misfits, key=misfits.__getitem__)
        is_as_in_training = delimiter == options.earlier("delimiter") and 4 * misfits[delimiter] < len(lines)
        if options.column_names or is_as_in_training:
            return Layout(delimiter, int(bool(hint)), names, 3)
    return best


def _rows(source: Source, layout: Layout, quoting: str) -> Iterator[tuple[list[int], list[bytes]]]:
    """The rows below the header as they are written, and their lines, a block at a time."""
    row = re.compile(_ROW.replace(b"D", re.escape(layout.delimiter.encode())))
    rest, line = b"", layout.header_line + 1
    for first_line, data in source.blocks():
        data = rest + data.split(b"\n", max(0, layout.header_line + 1 - first_line))[-1].replace(b"\r", b" ")
        if quoting == "none" or b'"' not in data:
            rows, rest = io.BytesIO(data).readlines(), b""
        else:
            *rows, rest = row.findall(data + b"\0")  # The last byte makes a rest, even after a whole row.
            rest = rest[:-1]
        is_one_a_line = len(line_ends(data)) == len(rows)
        *lines, line = accumulate((1 if is_one_a_line else row.count(b"\n") for row in rows), initial=line)
        yield lines, rows
        if len(rest) > MAX_LINE_BYTES:
            break
    if rest:
        raise source.error(
            line, f"cannot split the row into cells, because of a quote: {rest[:80].decode(errors='ignore')!r}. Quotes "
            'must enclose a whole cell, with no space around them, and a quote inside it is written "". If the quotes '
            "are part of the text, set quoting=none",
        )  # fmt: skip


def _parse(source: Source, layout: Layout, quoting: str, lines: list[int], rows: list[bytes], queries: bool) -> Frame:
    """Rows as a frame, without those that are blank or repeat the header, as in files that were joined."""
    import pyarrow as pa
    import pyarrow.csv

    delimiter, names = layout.delimiter, layout.names
    blank, header = f'{delimiter} \t"\n'.encode(), source.first_lines[layout.header_line - 1].encode(errors="replace")
    skipped = [b"```\n", header + b"\n"] if layout.header_line and len(names) > 1 else [b"```\n"]
    # In a file of queries, a line of empty cells or an empty line of the only column is a query.
    kept = [
        row not in skipped and (bool(row.lstrip(blank)) or (queries and row.count(blank[:1]) == len(names) - 1))
        for row in rows
    ]
    if not all(kept):
        lines, rows = list(compress(lines, kept)), list(compress(rows, kept))
    if not rows:
        return Frame({}, 0)
    data, faulty = b"".join([b"\n", *rows]), []  # pyarrow would drop a byte-order mark from a first line.
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names, skip_rows=1),
            pa.csv.ParseOptions(
                delimiter=delimiter, quote_char=quoting == "csv" and '"', newlines_in_values=quoting == "csv",
                ignore_empty_lines=False, invalid_row_handler=lambda row: faulty.append(row) or "error",  # type: ignore[func-returns-value]
            ),
            pa.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )  # fmt: skip
    except pa.ArrowInvalid:
        cause = f"the row has {faulty[0].actual_columns} cells, but there are {len(names)} columns"
        fix = f"quote any cell that holds {delimiter!r} or a line break, and give every row every cell"
        raise source.error(lines[faulty[0].number - 2], f"{cause}; {fix}") from None
    return Frame.from_arrow(table, lambda row: f"{source.path}, line {lines[row]}", is_typed=False)


def _rows_near_quotes(source: Source, layout: Layout, quoting: str) -> int | None:
    """How many rows the blocks that hold a quote make when they are read this way, or None if they make no table."""
    try:
        blocks = (block for block in _rows(source, layout, quoting) if b'"' in b"".join(block[1]))
        return sum(len(_parse(source, layout, quoting, *block, False)) for block in blocks)
    except UserError:
        return None


def _find_quoting(source: Source, layout: Layout, options: ReadOptions) -> str | None:
    """Whether quotes enclose cells, as in CSV, or are text, as in much TSV. None if no row depends on it."""
    earlier = options.earlier("quoting") if options.earlier("delimiter") == layout.delimiter else None
    if not (plain_rows := source.holds(b'"') and _rows_near_quotes(source, layout, "none")):
        return "csv" if plain_rows is None else None
    if earlier == "none" or _rows_near_quotes(source, layout, "csv") is None:
        return "none" if earlier == "none" or layout.delimiter == "\t" else "csv"  # Broken CSV is then refused.
    rows = chain.from_iterable(zip(*block, strict=True) for block in _rows(source, layout, "csv"))
    line, row = next(((line, row) for line, row in rows if row.count(b"\n") > 1), (0, b""))
    if line and (earlier or (len(layout.names), source.extension) == (1, ".csv")):
        fix = "if each line is a row, set quoting=none"
        logger.warning("%s, line %d: the lines inside these quotes are one row; %s", source.path, line, fix)
    elif line:
        text = row.decode().removesuffix("\n")
        raise source.error(
            line, "a quote opens here and closes on a later line, yet each line is also a whole row; choose one:\n"
            f"  quoting=csv reads one row: {split_line(text, layout.delimiter)!r:.200}\n  quoting=none reads "
            f"{len(text.splitlines())} rows, from: {text.splitlines()[0].split(layout.delimiter)!r:.200}",
        )  # fmt: skip
    return None


def _frames(source: Source, layout: Layout, quoting: str | None, queries: bool) -> Iterator[Frame]:
    blocks = _rows(source, layout, quoting := quoting or "csv")
    return filter(len, (_parse(source, layout, quoting, *block, queries) for block in blocks))


def open_table(source: Source, request: Request) -> Table:
    layout, options = find_layout(source, request), request.options
    if not layout.names:
        return Table(source, lambda _: iter(()))
    if layout.strength == 0 and not (options.input_columns or options.label_column or options.label_columns):
        example = "id,labels,text" if len(layout.names) > 2 else "labels,text" if request.need_labels else "id,text"
        raise source.error(
            layout.header_line,
            f"no usual column name, such as text or labels, is among {', '.join(layout.names)!r:.200}. If that is the "
            "header, set text_columns=NAME and label_column=NAME; if there is no header, name the columns in order, "
            f"as in column_names={example}"
            + ("" if request.need_labels else "; for one query a line, set format=text"),
        )
    for name, times in Counter(layout.names).items():
        if times > 1 and name and (header_strength([name], request) or options.other_columns == "infer"):
            raise source.error(layout.header_line, f"{times} columns are called {name!r}; rename or remove all but one")
    if any(map(str.strip, source.first_lines[: max(0, layout.header_line - 1)])):
        logger.info("%s: the header is on line %d; the lines above it are skipped", source.path, layout.header_line)
    quoting = _find_quoting(source, layout, options) if options.quoting == "auto" else options.quoting
    request.note(delimiter=layout.delimiter, column_names=options.column_names, quoting=quoting)
    return Table(source, lambda _: _frames(source, layout, quoting, queries=not request.need_labels))


def records(source: Source, layout: Layout, keep_empty: bool = False) -> Iterator[tuple[int, dict[str, str], int]]:
    """Each row's line, its cells by column, and their size."""
    for frame in _frames(source, layout, _find_quoting(source, layout, ReadOptions()), keep_empty):
        for row, record in enumerate(frame.to_records()):
            yield int(frame.locate(row).rpartition(" ")[2]), record, sum(map(len, record.values()))


read = partial(read_table, open_table)
