"""CSV and TSV: finds the header, and decides what quotes mean."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from topk_train.data.reading.formats.columns import header_strength
from topk_train.data.reading.formats.records import Table
from topk_train.data.reading.formats.table_cells import Block, CellSplitter, Rows, split_line
from topk_train.data.reading.frames import Frame, plain_name
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
MAX_TITLE_LINES = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int  # 0 when there is no header
    names: list[str]
    strength: int  # see `header_strength`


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
            has_header = [*map(plain_name, split_line(lines[0][1], delimiter))] == [*map(plain_name, names)]
            return Layout(delimiter, lines[0][0] if has_header else int(bool(hint)), names, 3)
    # R's write.table numbers the rows, and gives that column no cell in the header.
    rows = [split_line(line, best.delimiter) for number, line in lines if number > best.header_line]
    numbers = {row[0] for row in rows if len(row) == len(best.names) + 1 and row[0].isdecimal()}
    is_numbered = len(numbers) == len(rows) > 1 and len(best.names) > 1 and any(row[-1] for row in rows)
    return replace(best, names=["", *best.names]) if is_numbered and best.strength > 1 else best


class TextTable:
    """Reads a file's rows. Quotes may enclose cells, as in CSV, or be text, as in much TSV.

    The whole file decides which. Piped queries cannot wait for its end, so there the first block that can tell does.
    """

    def __init__(self, source: Source, layout: Layout, request: Request) -> None:
        self.source, self.layout, self.request = source, layout, request
        self.splitter = CellSplitter(source, layout.delimiter, layout.names, keeps_empty=not request.need_labels)
        self.quoting = None if request.options.quoting == "auto" else request.options.quoting
        self.is_streamed = source.is_pipe and not request.need_labels
        if not (self.quoting or self.is_streamed) and source.holds(b'"'):
            self.quoting = self._find_quoting(self._blocks)

    def _blocks(self) -> Iterator[Block]:
        """The lines below the header."""
        first = self.layout.header_line + 1
        for line, data in self.source.blocks():
            yield max(line, first), data.split(b"\n", max(0, first - line))[-1]

    def _quoting_of(self, block: Block) -> str:
        if self.is_streamed and not self.quoting:
            self.quoting = self._find_quoting(lambda: [block])
        return self.quoting or "csv"

    def frames(self, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[Frame]:
        parts = self.splitter.rows(self._blocks(), self._quoting_of)
        return filter(len, (self.splitter.frame(rows, wanted) for rows in parts))

    def _near_quotes(self, blocks: Iterable[Block], quoting: str) -> Iterator[Rows]:
        """The rows of the blocks that hold a quote. It is an error if they make no table when read this way."""
        for rows in self.splitter.rows(blocks, lambda _: quoting):
            if any(b'"' in row for row in rows.written):
                self.splitter.frame(rows, lambda _: False)
                yield rows

    def _find_quoting(self, blocks: Callable[[], Iterable[Block]]) -> str | None:
        """None if the rows are the same either way, or only differ in the quotes around whole cells."""
        options, delimiter = self.request.options, self.layout.delimiter
        earlier = options.earlier("quoting") if options.earlier("delimiter") == delimiter else None
        try:
            if not sum(1 for _ in self._near_quotes(blocks(), "none")):
                return None
        except UserError:
            return "csv"
        if earlier == "none":
            return earlier
        spanning = None
        try:
            for rows in self._near_quotes(blocks(), "csv"):
                pairs = zip(rows.lines, rows.written, strict=True)
                spanning = spanning or next(((line, row) for line, row in pairs if row.count(b"\n") > 1), None)
        except UserError:
            return "none" if delimiter == "\t" else None  # Broken CSV is refused when it is read.
        if spanning:
            is_likely_csv = earlier or (len(self.layout.names), self.source.extension) == (1, ".csv")
            self._report_spanning(spanning[0], spanning[1].decode(errors="replace")[:-1], stops=not is_likely_csv)
        return None

    def _report_spanning(self, line: int, row: str, stops: bool) -> None:
        if stops:
            lines, delimiter = row.split("\n"), self.layout.delimiter
            raise self.source.error(
                line, "a quote opens here and closes on a later line, yet each line is also a whole row; choose one:\n"
                f"  quoting=csv reads one row: {split_line(row, delimiter)!r:.200}\n"
                f"  quoting=none reads {len(lines)} rows, from: {lines[0].split(delimiter)!r:.200}",
            )  # fmt: skip
        if self.request.is_first(f"quotes in {self.source.path}"):
            fix = "if each line is a row, set quoting=none"
            logger.warning("%s, line %d: the lines inside these quotes are one row; %s", self.source.path, line, fix)


def open_table(source: Source, request: Request) -> Table:
    layout, options = find_layout(source, request), request.options
    if not layout.names:
        return Table(source, lambda _: iter(()))
    if any("\ufffd" in name for name in layout.names):
        source.decode(*next(source.blocks()))  # A wrong encoding is the likelier cause of what follows.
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
    table = TextTable(source, layout, request)
    request.note(delimiter=layout.delimiter, column_names=options.column_names, quoting=table.quoting)
    return Table(source, table.frames)
