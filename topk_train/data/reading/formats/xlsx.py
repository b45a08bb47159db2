"""A sheet of an Excel workbook, through openpyxl. Its cells go on as CSV, so that both find their header alike."""

import csv
import io
import logging
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from topk_train.data.reading.formats import table
from topk_train.data.reading.formats.columns import header_strength
from topk_train.data.reading.formats.records import Table
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

logger = logging.getLogger(__name__)


def _likeness(sheet: Any, request: Request) -> int:
    """How well the best of a sheet's first rows makes a header; -1 if they are empty."""
    sheet.reset_dimensions()  # Some programs write a wrong size.
    rows = filter(any, islice(sheet.values, table.MAX_TITLE_LINES))
    return max((header_strength(list(map(str, row)), request) for row in rows), default=-1)


def open_table(source: Source, request: Request) -> Table:
    import openpyxl

    file, as_csv = source.whole(), source.temporary_file()
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of styles that it does not know.
            opened = source.files.enter_context(file.open("rb")) if isinstance(file, Path) else file
            sheets = openpyxl.load_workbook(opened, read_only=True, data_only=True).worksheets
            sheet = max(sheets, key=lambda one: _likeness(one, request))
            others = [one.title for one in sheets if one is not sheet and _likeness(one, request) >= 0]
            width = max((at + 1 for row in sheet.values for at, cell in enumerate(row) if cell is not None), default=0)
            for row in sheet.values:
                csv.writer(line := io.StringIO()).writerow([*row, *[None] * width][:width] if row else [])
                as_csv.write(line.getvalue().encode(errors="replace"))
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise source.error(None, f"cannot read it as xlsx ({error!r:.100}); save the sheet as CSV (UTF-8)") from None
    if others:
        logger.warning("%s: reading the sheet %r, and not %r", source.path, sheet.title, others)
    as_csv.seek(0)
    source.files.enter_context((text := Source(source.path, as_csv, "utf-8")).files)
    return table.open_table(text, replace(request, options=replace(request.options, delimiter=",", quoting="csv")))
