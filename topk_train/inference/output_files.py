"""Writes the files of `predict` and `evaluate`, in the format that a file's name promises."""

import csv
import gzip
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import orjson

from topk_train.atomic import atomic_file
from topk_train.errors import UserError
from topk_train.inference.prediction import Prediction
from topk_train.ownership import begins_like

TABLE_FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"}
PREDICTION_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", **TABLE_FORMATS}
CURVE_FORMATS = {".svg": "svg", **TABLE_FORMATS}
RESULT_FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".yaml": "json", ".yml": "json"}
# Other programs would open a file with one of these endings as that format. Any other ending promises nothing.
FORMAT_ENDINGS = {
    *PREDICTION_FORMATS,
    *RESULT_FORMATS,
    *(".xlsx", ".xls", ".ods", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".arff", ".db", ".sqlite", ".duckdb"),
    *(".npy", ".npz", ".pt", ".pth", ".safetensors", ".pkl", ".pickle", ".joblib", ".h5", ".hdf5", ".mat", ".rds"),
    *(".xml", ".html", ".htm", ".toml", ".pdf", ".docx", ".svg", ".png", ".jpg", ".jpeg"),
}
OTHER_COMPRESSIONS = (".zst", ".zstd", ".bz2", ".xz", ".lzma", ".lz4", ".br", ".zip", ".7z", ".rar", ".tar", ".tgz")

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@](?!\d+(\.\d+)?\Z)|\s*[=@]")
_is_our_text = begins_like(
    r'\{"row":0,.*"scores":|row([,\t])id\1label_1\1|\{\s*"test/top\d+_error":|label([,\t])(name\2)?train_rows\2true\2'
    r"|threshold[,\t]precision[,\t]recall[,\t]f1[,\t]labels_per_row"
    r"|<svg [^>]*><title>Precision against recall · topk_train<"
)


def is_output_file(path: Path) -> bool:
    """Whether the file holds our predictions, the results of `evaluate`, its table of labels, or its curve."""
    if not begins_like("PAR1")(path):
        return _is_our_text(path)
    from topk_train.inference.parquet_output import is_our_parquet

    return is_our_parquet(path)


def format_for(path: Path | None, formats: Mapping[str, str], chosen: str | None = None) -> str:
    """The format to write under this name. Raises `UserError` if the name promises one that we would not write.

    Args:
        path: The file, or None for standard output. A final .gz is passed over.
        formats: The formats that can be written, by ending. The first is for a name that promises nothing.
        chosen: A format that the user set, which wins over the name.

    Example:
        >>> format_for(Path("out.TSV.gz"), PREDICTION_FORMATS), format_for(Path("out.txt"), PREDICTION_FORMATS)
        ('tsv', 'jsonl')
    """
    name = "" if path is None else path.name.lower()
    ending = Path(name.removesuffix(".gz")).suffix
    if ending in OTHER_COMPRESSIONS:
        raise UserError(f"cannot write {path}: {ending} is not a compression that we write; end the name in .gz")
    if chosen is None and ending in FORMAT_ENDINGS and ending not in formats:
        raise UserError(f"cannot write {path}: this output has no {ending} form; end the name in {', '.join(formats)}")
    output_format = chosen or formats.get(ending, next(iter(formats.values())))
    if output_format == "parquet" and name.endswith(".gz"):
        raise UserError(f"cannot write {path}: Parquet is compressed already; drop .gz from the name")
    return output_format


@contextmanager
def open_output(path: Path | None) -> Iterator[Any]:
    """A binary file to write, or standard output for None.

    The file appears only once it is complete. It is compressed if its name ends in .gz.
    """
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.is_dir():
        raise UserError(f"{path} is a folder; name a file to write")
    with ExitStack() as stack:
        # A pipe or a device is written to directly, because renaming a draft over it would replace it.
        is_stream = path.exists() and (not path.is_file() or path.parts[1:2] == ("dev",))
        destination = path if is_stream else stack.enter_context(atomic_file(path))
        file: Any = stack.enter_context(destination.open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile(path.name, "wb", compresslevel=6, fileobj=file))
        yield file


def csv_lines(rows: Iterable[Iterable[Any]], delimiter: str = ",") -> bytes:
    """The rows as CSV in UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> csv_lines([["=1+1", "-5", -5, None]])
    b"'=1+1,-5,-5,\\r\\n"
    """
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode()


def write_table(file: IO[bytes], output_format: str, rows: Iterable[Sequence[Any]]) -> None:
    """Write a header and the rows that follow it, as csv, tsv or parquet."""
    if output_format == "parquet":
        from topk_train.inference.parquet_output import write_parquet_table

        write_parquet_table(file, rows)
    else:
        file.write(csv_lines(rows, "\t" if output_format == "tsv" else ","))


class PredictionWriter:
    """Writes one line of text for each input row.

    Args:
        file: Where to write.
        as_csv: Write a table, in which each place has columns of its own, instead of JSON Lines.
        width: The number of places in that table. Shorter answers are padded.
        probabilities: Whether the predictions hold probabilities.
        delimiter: What separates the table's cells.
        names, reasons: Whether the predictions hold those. In a table, a label's reasons are one cell of JSON.
    """

    def __init__(
        self,
        file: IO[bytes],
        as_csv: bool,
        width: int,
        probabilities: bool,
        delimiter: str = ",",
        *,
        names: bool = False,
        reasons: bool = False,
    ) -> None:
        self._file, self._as_csv, self._delimiter = file, as_csv, delimiter
        fields = ["label", *["name"] * names, "score", *["probability"] * probabilities, *["reasons"] * reasons]
        self._has_names = names
        self._columns = [f"{field}_{place}" for place in range(1, width + 1) for field in fields] if as_csv else []
        if as_csv:
            file.write(csv_lines([["row", "id", *self._columns]], delimiter))

    def write(self, first_row: int, ids: list[Any] | None, predictions: list[Prediction]) -> None:
        """Write consecutive rows, numbered from `first_row`, with their ids if the input has any."""
        numbers = range(first_row, first_row + len(predictions))
        rows = zip(numbers, ids or [None] * len(predictions), predictions, strict=True)
        if self._as_csv:
            table = ([number, row_id, *self._cells(prediction)] for number, row_id, prediction in rows)
            self._file.write(csv_lines(table, self._delimiter))
            return
        for number, row_id, prediction in rows:
            head = {"row": number} if row_id is None else {"row": number, "id": row_id}
            self._file.write(orjson.dumps(head | prediction.to_json(), default=str, option=orjson.OPT_APPEND_NEWLINE))

    def _cells(self, prediction: Prediction) -> list[Any]:
        names = prediction.names if self._has_names else None
        columns = prediction.labels, names, prediction.scores, prediction.probabilities, prediction.reasons_as_text()
        lists: list[Any] = [values for values in columns if values]
        cells = [cell for place in zip(*lists, strict=True) for cell in place]
        return cells + [None] * (len(self._columns) - len(cells))


@contextmanager
def open_predictions(
    path: Path | None,
    output_format: str,
    width: int,
    probabilities: bool,
    *,
    names: bool = False,
    reasons: bool = False,
) -> Iterator[Any]:
    """A writer of predictions as jsonl, csv, tsv or parquet. It has the `write` method of `PredictionWriter`."""
    with open_output(path) as file:
        if output_format == "parquet":
            from topk_train.inference.parquet_output import ParquetPredictionWriter

            with ParquetPredictionWriter(file, probabilities, names=names, reasons=reasons) as writer:
                yield writer
        else:
            delimiter = "\t" if output_format == "tsv" else ","
            yield PredictionWriter(
                file, output_format != "jsonl", width, probabilities, delimiter, names=names, reasons=reasons
            )
