"""A sheet of an Excel workbook, through openpyxl. Its cells go on as CSV, so that both find their header alike."""

import csv
import io
import logging
import warnings
from dataclasses import replace

from topk_train.data.reading.formats import table
from topk_train.data.reading.formats.records import Table
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

logger = logging.getLogger(__name__)


def open_table(source: Source, request: Request) -> Table:
    import openpyxl

    file, as_csv = source.whole(), source.temporary_file()
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of styles that it does not know.
            opened = source.files.enter_context(file.open("rb")) if hasattr(file, "open") else file
            sheets = openpyxl.load_workbook(opened, read_only=True, data_only=True).worksheets
            sheet, *others = [one for one in sheets if any(map(any, one.values))] or sheets[:1]
            sheet.reset_dimensions()  # Some programs write a wrong size.
            width = max(map(len, sheet.values), default=0)
            for row in sheet.values:
                csv.writer(line := io.StringIO()).writerow([*row, *[None] * (width - len(row))])
                as_csv.write(line.getvalue().encode(errors="replace"))
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise source.error(None, f"cannot read it as xlsx ({error!r:.100}); save the sheet as CSV (UTF-8)") from None
    if others:
        logger.warning("%s: reading the sheet %r, and not %r", source.path, sheet.title, [one.title for one in others])
    as_csv.seek(0)
    text = Source(source.path, as_csv, "utf-8")
    source.files.enter_context(text.files)
    options = replace(request.options, delimiter=",", quoting="csv")
    return table.open_table(text, replace(request, options=options))
