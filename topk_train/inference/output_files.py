"""Writes predictions and per-label results, as JSON Lines or CSV."""

import csv
import gzip
import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import orjson

from topk_train.atomic import atomic_file
from topk_train.errors import UserError
from topk_train.inference.predictor import Prediction
from topk_train.ownership import begins_like

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@](?!\d+(\.\d+)?\Z)|\s*[=@]")

is_output_file = begins_like(r'\{"row":0,.*"scores":|row,id,label_1,|\{\s+"test/top\d+_error":|label,train_rows,true,')
"""Recognises predictions, the results of `evaluate`, and its table of labels."""


@contextmanager
def open_output(path: Path | None) -> Iterator[Any]:
    """Standard output for None. A file appears only once it is complete; a name ending in .gz is compressed."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file to write")
    with ExitStack() as stack:
        is_stream = path.exists() and (not path.is_file() or path.parts[1:2] == ("dev",))  # Never replace these.
        file: Any = stack.enter_context((path if is_stream else stack.enter_context(atomic_file(path))).open("wb"))
        yield stack.enter_context(gzip.GzipFile(path.name, "wb", 6, file)) if path.suffix == ".gz" else file


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> csv_lines([["=1+1", "-5", -5, None]])
    b"'=1+1,-5,-5,\\r\\n"
    """
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode()


class PredictionWriter:
    """One line for each input row. In CSV, each of the `width` places has columns of its own."""

    def __init__(self, file: IO[bytes], as_csv: bool, width: int, probabilities: bool) -> None:
        self._file, self._as_csv = file, as_csv
        fields = ["label", "score", "probability"] if probabilities else ["label", "score"]
        self._columns = [f"{field}_{place}" for place in range(1, width + 1) for field in fields] if as_csv else []
        if as_csv:
            file.write(csv_lines([["row", "id", *self._columns]]))

    def write(self, first_row: int, ids: list[Any] | None, predictions: list[Prediction]) -> None:
        rows = zip(
            range(first_row, first_row + len(predictions)), ids or [None] * len(predictions), predictions, strict=True
        )
        if self._as_csv:
            self._file.write(csv_lines([row, row_id, *self._cells(found)] for row, row_id, found in rows))
            return
        for row, row_id, found in rows:
            head = {"row": row} if row_id is None else {"row": row, "id": row_id}
            self._file.write(orjson.dumps(head | found.to_json(), default=str, option=orjson.OPT_APPEND_NEWLINE))

    def _cells(self, prediction: Prediction) -> list[Any]:
        cells = [cell for place in zip(*prediction.to_json().values(), strict=True) for cell in place]
        return cells + [None] * (len(self._columns) - len(cells))
