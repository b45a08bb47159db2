"""Tells a file's format from its first bytes and lines."""

import re
from collections.abc import Callable, Sequence

from topk_train.data.reading.formats.json_records import REMARKS, parse_json
from topk_train.data.reading.formats.lines import DEFAULT_PREFIX, PECOS_START
from topk_train.data.reading.formats.sparse_lines import HEADER
from topk_train.data.reading.formats.table import Layout, find_layout
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

_MAGIC = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"PK\x05\x06": "npz"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV (UTF-8)",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"SQLite format": "an SQLite database; export the table as CSV",
    b"version https://git-lfs": "a Git LFS pointer, and not the data; run `git lfs pull`",
    **{bytes([0x80, protocol]): "a pickle, which can run code; save the data as Parquet" for protocol in range(2, 6)},
}
# Loose about values, so that a bad one gets the reader's message and does not turn the file into plain text.
_PAIRS = re.compile(r"\s*([\d,.+-]+\s+)*+(qid:\S+\s+)?(-?\d+:\S+\s*)++(#.*)?")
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
        is_workbook = b"xl/" in source.head or b"spreadsheet" in source.head or source.extension == ".xlsx"
        what = "a spreadsheet; save the sheet as CSV (UTF-8)" if is_workbook else "a zip archive; unpack it"
        raise source.error(None, f"the file is {what}")
    return name


def json_format(source: Source) -> str | None:
    lines = [line.strip() for line in source.first_lines if line.strip() and not line.startswith(REMARKS)]
    if not lines:
        return None
    first, is_named_json = lines[0], source.extension in (".json", ".jsonl", ".ndjson")
    if first.startswith("["):
        if _is_json(first) and not re.match(r'\[\s*[{\["]', first):
            return "jsonl" if _most(lines, _is_json) else None  # A list of numbers a line.
        return "json" if is_named_json or re.match(r'\[\s*(\{\s*"|\[\s*[-\d])', "".join(lines[:3])) else None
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
        return layout.strength == 1 and len(layout.names) > 1 and (request.need_labels or layout.delimiter == "\t")
    return layout.header_line == 1 or request.need_labels or all(map(_PLAIN_HEADER_CELL.fullmatch, layout.names))


def _sparse_format(lines: list[str]) -> str | None:
    lines = [line for line in lines if not line.lstrip().startswith("#")]
    has_header = bool(lines and HEADER.fullmatch(lines[0]))
    rows = [line for line in lines[has_header:] if not _LABELS_ONLY.fullmatch(line)]
    if has_header and (not rows or _most(rows, lambda line: re.search(r"\d:", line))):
        return "xmc"
    return "libsvm" if _most(rows, _PAIRS.fullmatch) else None


def detect_format(source: Source, request: Request) -> str:
    if name := binary_format(source) or json_format(source):
        return name
    lines = [line for line in source.first_lines if line.strip()]
    if _most(lines, lambda line: "\0" in line):
        raise source.error(None, "the file is binary, in no format that topk_train reads; save it as CSV or Parquet")
    layout = find_layout(source, request)
    prefix = re.compile(rf"(?<!\S){re.escape(request.options.label_prefix or DEFAULT_PREFIX)}\S")
    is_prefixed = any(map(prefix.search, lines))
    if _is_table(layout, source, request) and not (is_prefixed and prefix.search(lines[0])):
        return "csv"
    if is_prefixed:
        return "fasttext"
    if name := _sparse_format(lines):
        return name
    if _most(lines, lambda line: (start := PECOS_START.match(line)) and start[1]):
        return "pecos"
    is_tabbed = request.need_labels and _most(lines, lambda line: "\t" in line.strip())
    return "csv" if source.extension in (".csv", ".tsv") or is_tabbed else "text"
