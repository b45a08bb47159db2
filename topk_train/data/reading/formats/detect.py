"""Tells a file's format from its first bytes and lines."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial

from topk_train.data.reading.formats import arff, folder, json_records, parquet, table, xlsx
from topk_train.data.reading.formats.json_records import REMARKS, parse_json
from topk_train.data.reading.formats.lines import DEFAULT_PREFIX, PECOS_START
from topk_train.data.reading.formats.records import Table
from topk_train.data.reading.formats.sparse_lines import HEADER
from topk_train.data.reading.formats.table import Layout, find_layout
from topk_train.data.reading.formats.table_cells import split_line
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

logger = logging.getLogger(__name__)

# How to open each format that has columns.
TABLES: dict[str, Callable[[Source, Request], Table]] = {
    "csv": table.open_table,
    "tsv": table.open_table,
    "jsonl": json_records.open_table,
    "json": partial(json_records.open_table, is_document=True),
    "parquet": parquet.open_table,
    "xlsx": xlsx.open_table,
    "arff": arff.open_table,
    "folder": folder.open_table,
}
_MAGIC = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"PK\x05\x06": "npz"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (xls); save it as xlsx, or the sheet as CSV (UTF-8)",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"SQLite format": "an SQLite database; export the table as CSV",
    b"version https://git-lfs": "a Git LFS pointer, and not the data; run `git lfs pull`",
    **{bytes([0x80, protocol]): "a pickle, which can run code; save the data as Parquet" for protocol in range(2, 6)},
}
# Loose about values, so that a bad one gets the reader's message and does not turn the file into plain text.
_PAIRS = re.compile(r"\s*([\d,.+-]+\s+)*+(qid:\S+\s+)?(-?\d+:\S+\s*)++(#.*)?")
_JSON_ARRAY = re.compile(r'\[\s*(\{\s*"|\[\s*[-\d]|"[^"]*"\s*,\s*")')
_LABELS_ONLY = re.compile(r"[\s\d,.+-]*")
_PLAIN_HEADER_CELL = re.compile(r"[\w.#-]*( [\w.#-]+){0,2}")


def _most(lines: Sequence[str], test: Callable[[str], object]) -> bool:
    return bool(lines) and 2 * sum(bool(test(line)) for line in lines) >= len(lines)


def _is_json(line: str) -> bool:
    try:
        return isinstance(parse_json(line), dict | list | str)
    except (ValueError, RecursionError):
        return False


def binary_format(source: Source) -> str | None:
    for magic, what in _REFUSED.items():
        if source.head.startswith(magic):
            raise source.error(None, f"the file is {what}")
    name = next((name for magic, name in _MAGIC.items() if source.head.startswith(magic)), None)
    if name == "npz" and b".npy" not in source.head[:300]:
        if b"xl/" in source.head or b"[Content_Types].xml" in source.head or source.extension == ".xlsx":
            return "xlsx"
        what = "a spreadsheet; save it as xlsx or CSV" if b"spreadsheet" in source.head else "a zip archive; unpack it"
        raise source.error(None, f"the file is {what}")
    return name


def json_format(source: Source) -> str | None:
    lines = [line.strip() for line in source.first_lines if line.strip() and not line.startswith(REMARKS)]
    if not lines:
        return None
    first, is_named_json = lines[0], source.extension in (".json", ".jsonl", ".ndjson")
    if first.startswith("["):
        if not re.match(r'\[\s*[{\["]', first) and _is_json(first):
            return "jsonl" if _most(lines, _is_json) else None  # A list of numbers a line.
        return "json" if is_named_json or _JSON_ARRAY.match("".join(lines[:3])) else None
    if first == "{" or (first.endswith("},") and _is_json(first[:-1])):
        return "json"
    return "jsonl" if is_named_json or re.match(r'\{\s*"', first) or _most(lines, re.compile(r'\{\s*"').match) else None


def _is_table(layout: Layout, source: Source, request: Request) -> bool:
    options = request.options
    if options.column_names or options.delimiter:
        return True
    if source.extension in (".csv", ".tsv"):
        return layout.strength > 0
    # Elsewhere, a first query such as "title, author and year" must not be taken for a header.
    if len(layout.names) < 2 or layout.strength < 2:
        rows = list(filter(str.strip, source.first_lines))[1:]
        rows_fit = _most(rows, lambda line: len(split_line(line, layout.delimiter)) == len(layout.names))
        is_likely = request.need_labels or layout.delimiter == "\t" or rows_fit
        return layout.strength == 1 and len(layout.names) > 1 and is_likely
    return layout.header_line <= 1 or request.need_labels or all(map(_PLAIN_HEADER_CELL.fullmatch, layout.names))


def _sparse_format(lines: list[str]) -> str | None:
    lines = [line for line in lines if not line.lstrip().startswith("#")]
    has_header = bool(lines and HEADER.fullmatch(lines[0]))
    rows = [line for line in lines[has_header:] if not _LABELS_ONLY.fullmatch(line)]
    if has_header and (not rows or _most(rows, lambda line: re.search(r"\d:", line))):
        return "xmc"
    return "libsvm" if _most(rows, _PAIRS.fullmatch) else None


def detect_format(source: Source, request: Request) -> str:
    if name := (source.path.is_dir() and "folder") or binary_format(source) or json_format(source):
        return name
    lines = [line for line in source.first_lines if line.strip()]
    if _most(lines, lambda line: "\0" in line):
        raise source.error(None, "the file is binary, in no format that topk_train reads; save it as CSV or Parquet")
    if next((line for line in lines if line[0] != "%"), "").lstrip().lower().startswith("@relation"):
        return "arff"
    layout, options = find_layout(source, request), request.options
    prefix = re.compile(rf"(?<!\S){re.escape(options.label_prefix or DEFAULT_PREFIX)}\S")
    is_prefixed = any(map(prefix.search, lines))
    if _is_table(layout, source, request) and not (is_prefixed and prefix.search(lines[0])):
        return "csv"
    if is_prefixed:
        return "fasttext"
    name = _sparse_format(lines)
    if name and options.earlier("takes_text") and not (name == "xmc" and len(lines[0].split()) == 3):
        if _most(lines, lambda line: line.count(":") > 2):
            logger.warning("%s looks like sparse features, but this model takes text and reads it so", source.path)
    elif name:
        return name
    # With a further tab, or for a model that was trained on a table, the numbers may well be the rows' ids.
    may_be_pecos = request.need_labels or not (options.input_columns or options.earlier("inputs"))
    pecos_lines = [line for line in lines if (start := PECOS_START.match(line)) and start[1]]
    if may_be_pecos and 2 * len(pecos_lines) >= len(lines) and _most(pecos_lines, lambda line: line.count("\t") == 1):
        return "pecos"
    return "csv" if source.extension in (".csv", ".tsv") or _most(lines, lambda line: "\t" in line.strip()) else "text"
